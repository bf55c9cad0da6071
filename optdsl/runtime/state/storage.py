"""Allocates tensor states, and converts them from one `state_dtype` to another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.backends.registry import load_codec
from optdsl.ir.storage_format import Storage, StorageFormat
from optdsl.runtime.state.descriptors import (
    BlockLayout,
    create_empty_array,
    find_descriptor,
    is_descriptor,
    is_quantized,
    read_block_layouts,
    write_descriptors,
)

STATELESS = "no-state"
"""The label of an empty array that keeps a parameter without tensor states in a flattened tree."""


@dataclass(frozen=True)
class StateSpec:
    """A state or counter that a parameter requires."""

    label: str
    shape: tuple[int, ...] | None
    """`None` for a counter or a scalar state."""
    dtype: Storage
    initial_value: float


def list_state_labels(entry: Mapping[str, Array]) -> list[str]:
    return [label for label in entry if label != STATELESS and not is_descriptor(label)]


def get_state_shapes(entry: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    """Return the logical shape of each tensor state of a parameter, even if it is quantized."""
    shapes = {label: tuple(entry[label].shape) for label in list_state_labels(entry)}
    for label, (storage_format, shape) in read_block_layouts(entry).items():
        if shapes.get(label) == storage_format.get_array_shape(shape):
            shapes[label] = shape
    return shapes


def has_storage(entry: Mapping[str, Array], spec: StateSpec, adapter: ArrayAdapter) -> bool:
    """Return whether the state of `spec` in `entry` is stored as `spec` requires."""
    if is_quantized(entry[spec.label]):
        return find_descriptor(entry, spec.label)[0] == spec.dtype
    return bool(entry[spec.label].dtype == adapter.get_dtype(spec.dtype.array_dtype))


def allocate_state(
    entry: dict[str, Array],
    specs: Sequence[StateSpec],
    adapter: ArrayAdapter,
    is_pack: bool = False,
) -> bool:
    """Create or convert the tensor states in `entry`, and return whether it changed."""
    previous, layouts = dict(entry), dict[str, BlockLayout]()
    for spec in specs:
        if spec.shape is None:
            continue
        if spec.label not in entry:
            entry[spec.label] = _create_initial_array(spec, spec.shape, adapter)
        elif not has_storage(entry, spec, adapter):
            entry[spec.label] = _convert_storage(entry, spec, spec.shape, adapter)
        if isinstance(spec.dtype, StorageFormat):
            layouts[spec.label] = BlockLayout(spec.dtype, spec.shape)
    write_descriptors(entry, layouts, adapter, is_pack)
    if not entry:
        entry[STATELESS] = create_empty_array((0,), adapter)
    return entry.keys() != previous.keys() or any(entry[key] is not previous[key] for key in entry)


def _create_initial_array(spec: StateSpec, shape: tuple[int, ...], adapter: ArrayAdapter) -> Array:
    if not isinstance(spec.dtype, StorageFormat):
        return adapter.module.full(shape, spec.initial_value, adapter.get_dtype(spec.dtype))
    # Repeating one encoded block avoids allocating the state in float32.
    codec = load_codec(spec.dtype, "numpy")
    block = codec.encode(np.full(spec.dtype.block_size, spec.initial_value))
    block = adapter.convert_array(block)
    return adapter.module.full(spec.dtype.get_array_shape(shape), block, block.dtype)


def _convert_storage(
    entry: Mapping[str, Array], spec: StateSpec, shape: tuple[int, ...], adapter: ArrayAdapter
) -> Array:
    array, dtype = entry[spec.label], spec.dtype
    # The codec uses the array's own library, because NumPy cannot read a traced array.
    if is_quantized(array):
        storage_format, _ = find_descriptor(entry, spec.label)
        array = load_codec(storage_format, adapter.name).decode(array, shape)
    if isinstance(dtype, StorageFormat):
        return load_codec(dtype, adapter.name).encode(array)
    return adapter.copy_array(array, adapter.get_dtype(dtype))
