"""The array that `Optimizer.step` returns. PyTorch's optimizers have a method of that name."""

import functools
from typing import Any, NoReturn

import numpy as np

from optdsl.arrays.numpy_adapter import is_torch_tensor
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error


def _reject_call(*_arguments: object, **_keywords: object) -> NoReturn:
    raise Error(
        "`step` is the number of completed updates, not a method; an optdsl optimizer takes a step"
        " with `update(model, gradients)`"
    )


class _NumpyStepCount(np.ndarray):
    """Its representation, its pickle and the results of its operations are plain NumPy's."""

    __call__ = _reject_call

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


@functools.cache
def _create_mlx_subclass(array_type: type) -> type:
    def reduce_array(array: Array, protocol: int) -> Any:
        return array_type, (array.tolist(),)

    return type("array", (array_type,), {"__call__": _reject_call, "__reduce_ex__": reduce_array})


def wrap_step_count(step: Array | int) -> Array:
    """Return `step` as an int32 array that raises an explanatory error if it is called."""
    if isinstance(step, int | np.ndarray) or is_torch_tensor(step):
        return np.array(int(step), np.int32).view(_NumpyStepCount)
    array_type: type = type(step)
    return _create_mlx_subclass(array_type)(step)
