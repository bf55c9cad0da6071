"""The types of IR values. Shapes are symbolic, so one program handles many parameter sizes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum


class DType(StrEnum):
    """The element type of an array."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT32 = "int32"
    UINT8 = "uint8"

    @property
    def itemsize(self) -> int:
        return 1 if self is DType.UINT8 else int(self[-2:]) // 8

    @property
    def array_dtype(self) -> "DType":
        """The dtype itself. This and the methods below match `StorageFormat`."""
        return self

    @property
    def block_size(self) -> int:
        return 1

    def get_array_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def count_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self.itemsize


FLOAT_DTYPES = {str(dtype): dtype for dtype in DType if "float" in dtype}


@dataclass(frozen=True)
class Extent:
    """A symbolic axis length: `factor` times the lengths of the parameter's `axes`, over `divisor`.

    Specialization guards ensure that the division is exact, and that only `ONE` has length 1.
    """

    factor: int = 1
    axes: tuple[int, ...] = ()
    divisor: int = 1

    def compute_length(self, parameter_shape: Sequence[int]) -> int:
        return self.factor * math.prod(parameter_shape[axis] for axis in self.axes) // self.divisor

    def format_expression(self, axis_template: str = "d{}") -> str:
        terms = [str(self.factor)] if self.factor != 1 or not self.axes else []
        product = " * ".join(terms + [axis_template.format(axis) for axis in self.axes])
        return product if self.divisor == 1 else f"{product} // {self.divisor}"


ONE = Extent()
type Shape = tuple[Extent, ...]


@dataclass(frozen=True)
class Type:
    """A scalar (`shape` is None) or a tensor, with real or boolean elements."""

    shape: Shape | None = None
    is_boolean: bool = False

    def __str__(self) -> str:
        element_type = "bool" if self.is_boolean else "real"
        if self.shape is None:
            return element_type
        return f"{element_type}[{', '.join(extent.format_expression() for extent in self.shape)}]"


def make_symbolic_shape(parameter_shape: Sequence[int]) -> Shape:
    """Return a parameter's symbolic shape. Axes of length 1 are literal, because they broadcast."""
    return tuple(
        ONE if length == 1 else Extent(axes=(axis,)) for axis, length in enumerate(parameter_shape)
    )


def resolve_shape(shape: Shape, parameter_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(extent.compute_length(parameter_shape) for extent in shape)


def get_row_extent(shape: Shape) -> Extent:
    """Return the extent of the last axis whose length is not 1."""
    return next((extent for extent in reversed(shape) if extent != ONE), ONE)


def multiply_extents(extents: Iterable[Extent]) -> Extent:
    factor, axes, divisor = 1, list[int](), 1
    for extent in extents:
        factor *= extent.factor
        axes += extent.axes
        divisor *= extent.divisor
    common = math.gcd(factor, divisor)
    return Extent(factor // common, tuple(sorted(axes)), divisor // common)


def divide_extents(dividend: Extent, divisor: Extent) -> Extent | None:
    """Return the quotient, or None if it is not a monomial. It need not be an integer."""
    axes = Counter(dividend.axes)
    axes.subtract(divisor.axes)
    if divisor.factor <= 0 or min(axes.values(), default=0) < 0:
        return None
    remainder = Extent(dividend.factor, tuple(axes.elements()), dividend.divisor)
    return multiply_extents([remainder, Extent(divisor.divisor, (), divisor.factor)])


def broadcast_shapes(shapes: Iterable[Shape | None]) -> Shape | None:
    """Return the shape that `shapes` broadcast to. They must be compatible."""
    tensor_shapes = [shape for shape in shapes if shape is not None]
    if not tensor_shapes:
        return None
    if tensor_shapes.count(tensor_shapes[0]) == len(tensor_shapes):
        return tensor_shapes[0]
    axes = zip(*(shape for shape in tensor_shapes if shape), strict=True)
    return tuple(next((extent for extent in axis if extent != ONE), ONE) for axis in axes)


def has_full_shape(shape: Shape | None, full_shape: Shape | None) -> bool:
    """Return whether `shape`, which is compatible with `full_shape`, needs no broadcast to it."""
    if shape is None or full_shape is None:
        return shape is full_shape
    return [extent == ONE for extent in shape] == [extent == ONE for extent in full_shape]
