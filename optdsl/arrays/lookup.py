"""Finds the adapter of an array library."""

import functools
import sys

from optdsl.arrays.numpy_adapter import NUMPY, is_torch_tensor
from optdsl.arrays.protocol import ArrayAdapter, ArrayLibrary
from optdsl.diagnostics.errors import UnavailableError

LIBRARY_NAMES: dict[ArrayLibrary, str] = {"numpy": "NumPy", "mlx": "MLX", "torch": "PyTorch"}


@functools.cache
def load_adapter(name: ArrayLibrary) -> ArrayAdapter:
    if name == "numpy":
        return NUMPY
    try:
        if name == "torch":
            from optdsl.arrays.torch_adapter import TorchAdapter

            return TorchAdapter()
        from optdsl.arrays.mlx_adapter import MlxAdapter
    except ImportError as error:
        message = f"this needs {LIBRARY_NAMES[name]}, which cannot be imported: {error}"
        raise UnavailableError(message) from error
    return MlxAdapter()


def get_adapter(array: object) -> ArrayAdapter | None:
    """Return the adapter for the library of `array`, or `None` if it is not an array."""
    if isinstance(array, NUMPY.types):
        return NUMPY
    # No MLX array can exist before MLX is imported, so this does not import it.
    mlx = sys.modules.get("mlx.core")
    if mlx and isinstance(array, mlx.array):
        return load_adapter("mlx")
    return load_adapter("torch") if is_torch_tensor(array) else None
