"""Reads and reorders the lazy graph of a training step, with prelude/mlx_release.cpp."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from optdsl.arrays.mlx_gradients import list_arrays
from optdsl.arrays.protocol import Array
from optdsl.backends.native.primitive import load_primitive
from optdsl.backends.native.toolchain import bind_with_gil

_ADDRESS, _OBJECT, _INTEGER = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64


@dataclass(frozen=True)
class BackwardPass:
    parameters: list[Array]
    """Their values before the update."""
    gradients: list[Array]
    losses: list[Array]
    """The arrays that the loss function has returned."""

    def measure_depths(self) -> list[int]:
        """Return a number for each parameter that is larger the later it can be updated."""
        depths = (_INTEGER * len(self.parameters))()
        self._call_function("od_measure_depths", [_ADDRESS], depths)
        return list(depths)

    def order_updates(self, segments: Sequence[int], results: object) -> None:
        """Put each segment's part of the tree `results` before the next segment's gradients."""
        indices = (_INTEGER * len(segments))(*segments)
        types, arrays = [_ADDRESS, _OBJECT, _INTEGER], list_arrays(results)
        self._call_function("od_order_updates", types, indices, arrays, len(arrays))

    def _call_function(self, name: str, types: Sequence[object], *arguments: object) -> None:
        function = bind_with_gil(
            load_primitive(), name, _OBJECT, _OBJECT, _INTEGER, _OBJECT, _INTEGER, *types
        )
        count, loss_count = len(self.parameters), len(self.losses)
        function(self.parameters, self.gradients, count, self.losses, loss_count, *arguments)
