"""Checks the arrays of a step, and describes each parameter to the compiler."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array, ArrayAdapter, get_dtype_name
from optdsl.compiler import ParameterSpec
from optdsl.diagnostics.errors import Error
from optdsl.ir.types import FLOAT_DTYPES, DType
from optdsl.runtime.settings.options import Options
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import CONTAINER_TYPES, Tree, flatten_tree

MAX_ELEMENT_COUNT = 2**31 - 1
"""MLX's shapes, Metal's grids and the random number counters have 32 bits."""

_ARRAY_DESCRIPTIONS = {"numpy": "a NumPy array", "mlx": "an MLX array", "torch": "a PyTorch tensor"}


def describe_parameter(name: str) -> str:
    """Return the phrase for a parameter in a message. A bare array has an empty name."""
    return f"parameter `{name}`" if name else "the parameter"


def validate_float_array(
    array: Array, expected_adapter: ArrayAdapter | None, description: str
) -> DType:
    """Return the dtype of a floating-point array. Raises for anything else."""
    adapter = get_adapter(array)
    if adapter is None:
        raise Error(f"{description} is a {type(array).__name__}, not a NumPy or MLX array")
    if expected_adapter and adapter is not expected_adapter:
        raise Error(
            f"{description} is {_ARRAY_DESCRIPTIONS[adapter.name]},"
            f" but the first parameter is {_ARRAY_DESCRIPTIONS[expected_adapter.name]}"
        )
    if (name := get_dtype_name(array)) not in FLOAT_DTYPES:
        hint = ". Store a complex value as a pair of real numbers" * ("complex" in name)
        raise Error(
            f"{description} has dtype {name}; it must be one of {', '.join(FLOAT_DTYPES)}{hint}"
        )
    return FLOAT_DTYPES[name]


def validate_matching_array(
    array: Array, parameter: Array, expected_adapter: ArrayAdapter | None, description: str
) -> DType:
    """Return the dtype of a floating-point array that must have the shape of `parameter`."""
    dtype = validate_float_array(array, expected_adapter, description)
    if array.shape != parameter.shape:
        raise Error(
            f"{description} has shape {array.shape}, but the parameter has shape {parameter.shape}"
        )
    return dtype


def get_input_dtype(inputs: Mapping[str, Tree]) -> DType | None:
    """Return the 16-bit dtype that all arrays of the tensor inputs share, if there is one."""
    trees = {name: value for name, value in inputs.items() if isinstance(value, CONTAINER_TYPES)}
    leaves = flatten_tree(trees)[1] if trees else []
    if len({getattr(leaf, "dtype", None) for leaf in leaves}) != 1 or not get_adapter(leaves[0]):
        return None
    dtype = FLOAT_DTYPES.get(get_dtype_name(leaves[0]))
    return dtype if dtype and dtype.itemsize == 2 else None


def build_parameter_specs(
    flattened: FlattenedTree,
    options: Options,
    input_dtype: DType | None = None,
    given_inputs: frozenset[str] = frozenset(),
) -> list[ParameterSpec]:
    flattened.spec.check_distinct_names()
    names, parameters = flattened.spec.names, flattened.parameters
    adapter = get_adapter(parameters[0])
    dtypes = [
        validate_float_array(parameter, adapter, describe_parameter(name))
        for name, parameter in zip(names, parameters, strict=True)
    ]
    scalar_dtype = DType.FLOAT64 if DType.FLOAT64 in dtypes else DType.FLOAT32
    specs = []
    for name, parameter, gradient, dtype in zip(
        names, parameters, flattened.gradients, dtypes, strict=True
    ):
        description = describe_parameter(name)
        gradient_dtype = validate_matching_array(
            gradient, parameter, adapter, f"the gradient of {description}"
        )
        if (element_count := math.prod(parameter.shape)) > MAX_ELEMENT_COUNT:
            raise Error(
                f"{description} has {element_count} elements; expected fewer than 2^31."
                " Split it into smaller arrays"
            )
        specs.append(
            ParameterSpec(
                name,
                tuple(parameter.shape),
                dtype,
                gradient_dtype,
                options.layout,
                scalar_dtype,
                options.state_storage,
                input_dtype,
                given_inputs=given_inputs,
                has_metrics=options.metrics,
            )
        )
    return specs


def check_dense(flattened: FlattenedTree) -> None:
    """Raise for a sparse PyTorch tensor, which has the type, shape and dtype of a dense one."""
    for prefix, tensors in (("", flattened.parameters), ("the gradient of ", flattened.gradients)):
        for name, tensor in zip(flattened.spec.names, tensors, strict=True):
            if (layout := str(tensor.layout)) != "torch.strided":
                raise Error(
                    f"{prefix}{describe_parameter(name)} has the layout {layout}; expected a dense"
                    " tensor. Pass sparse=False to its module, or convert it with `to_dense()`"
                )


def check_writable(names: Sequence[str], parameters: Sequence[np.ndarray]) -> None:
    """NumPy parameters are written in place, so each must be writable and overlap no other."""
    for name, parameter in zip(names, parameters, strict=True):
        description = describe_parameter(name)
        if not isinstance(parameter, np.ndarray) or not parameter.flags.writeable:
            problem = "read-only" if isinstance(parameter, np.ndarray) else "a NumPy scalar"
            raise Error(
                f"{description} is {problem}; use `apply_gradients`, which makes new arrays"
            )
        if _has_overlapping_elements(parameter):
            raise Error(f"{description} is a broadcast or a window, whose elements share memory")
    byte_ranges = sorted(
        (np.lib.array_utils.byte_bounds(parameter), index)
        for index, parameter in enumerate(parameters)
        if parameter.size
    )
    open_ranges: list[tuple[int, int]] = []
    for (start, end), index in byte_ranges:
        open_ranges = [(other_end, other) for other_end, other in open_ranges if other_end > start]
        for _, other in open_ranges:
            if np.shares_memory(parameters[index], parameters[other]):
                raise _make_sharing_error(names[min(index, other)], names[max(index, other)])
        open_ranges.append((end, index))


def check_distinct_addresses(names: Sequence[str], tensors: Sequence[Array]) -> None:
    """CUDA tensors have no NumPy view. One launch would write equal addresses concurrently."""
    owners: dict[int, str] = {}
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.numel() and (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise _make_sharing_error(owner, name)


def _make_sharing_error(first_name: str, second_name: str) -> Error:
    return Error(
        f"parameters `{first_name}` and `{second_name}` share memory;"
        f" if they are one weight, pass tied=[{(first_name, second_name)!r}]"
    )


def _has_overlapping_elements(array: np.ndarray) -> bool:
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return array.size > 0
        extent += stride * (length - 1)
    return False
