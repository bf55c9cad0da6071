"""Block codecs, which store a tensor in fewer bits than any array dtype has."""

import math
from dataclasses import dataclass

from optdsl.ir.types import DType


@dataclass(frozen=True)
class StorageFormat:
    """Stores `block_size` consecutive elements in each row of a uint8 array."""

    name: str
    block_size: int
    block_bytes: int
    family: str
    """The `state_dtype` that selects this format, possibly among several."""

    array_dtype = DType.UINT8
    itemsize = 1

    def __str__(self) -> str:
        return self.name

    @property
    def encoder(self) -> str:
        """The prelude function that converts a tensor to blocks."""
        return f"encode_{self.name}"

    @property
    def decoder(self) -> str:
        """The prelude function that converts blocks and a shape to a float32 tensor."""
        return f"decode_{self.name}"

    def get_array_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the array that stores a tensor of `shape`."""
        return -(-math.prod(shape) // self.block_size), self.block_bytes

    def count_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.get_array_shape(shape))


INT8 = StorageFormat("int8", 128, 130, family="int8")
"""One byte for each element, then a 16-bit scale. docs/formats/int8.md specifies it."""

# Four bits for each element, then two 16-bit words. docs/formats/int4.md specifies them. A block
# does not record which of the three formats it has. Each stores zero exactly.
INT4_SIGNED = StorageFormat("int4_signed", 128, 68, family="int4")
"""For values of either sign. Rounding preserves the mean."""
INT4_UNSIGNED = StorageFormat("int4_unsigned", 128, 68, family="int4")
"""For values that are never negative. Rounding preserves the mean, and may yield zero."""
INT4_POSITIVE = StorageFormat("int4_positive", 128, 68, family="int4")
"""For divisors that are never negative. A nonzero value never becomes zero."""

STORAGE_FORMATS = {
    storage.name: storage for storage in (INT8, INT4_SIGNED, INT4_UNSIGNED, INT4_POSITIVE)
}

type Storage = DType | StorageFormat
"""How a value is represented in memory. Arithmetic always uses `Program.compute_dtype`."""


def get_rounding_family(target: Storage) -> str:
    """Return the suffix of the prelude function that rounds stochastically to `target`."""
    return target.family if isinstance(target, StorageFormat) else str(target)


def get_rounding_generator(target: Storage) -> str:
    """Return the prelude function that supplies the random bits for rounding to `target`."""
    return "generate_dither" if get_rounding_family(target) == "int4" else "generate_rounding_bits"
