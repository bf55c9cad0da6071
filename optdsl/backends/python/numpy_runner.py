"""The `numpy` backend's runner."""

from collections.abc import Mapping, Sequence

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands
from optdsl.backends.python.dialects import NUMPY
from optdsl.backends.python.runner import ArrayRunner
from optdsl.ir.nodes import Node


class NumpyRunner(ArrayRunner):
    name, dialect, library = "numpy", NUMPY, np

    def split_scalars(
        self, node: Node, value: Array, indices: list[int], operands: Operands
    ) -> Sequence[Array]:
        # `np.broadcast_to` would take a third of a small model's step.
        items = np.asarray(value).ravel().tolist()
        return items * len(indices) if len(items) == 1 else [items[index] for index in indices]

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        with np.errstate(all="ignore"):
            return super().precompute_constants(arguments)

    def run_update(self, operands: Operands) -> None:
        # Infinities and NaNs are valid intermediate values, which a select may discard.
        with np.errstate(all="ignore"):
            scalars = self.run_prologues(operands)
            self.store_results(
                operands, self.run_tensor_updates(operands.tensors, scalars, operands.process_group)
            )
        # NumPy operations on 0-dimensional arrays return scalars.
        operands.has_foreign_arrays = True
