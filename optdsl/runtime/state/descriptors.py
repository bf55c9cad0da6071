"""Records the format and the shape of quantized states, which their uint8 arrays do not show.

A descriptor is an empty array beside the state, because array values cannot be read during a
trace. Its label names the format, and its axes after the first are the state's.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from optdsl.arrays.protocol import Array, ArrayAdapter, get_dtype_name
from optdsl.ir.storage_format import INT8, STORAGE_FORMATS, StorageFormat

DEFAULT_DESCRIPTOR = "coded-shape"
"""The label of the descriptor of all 8-bit states that do not have their own."""
_PREFIX = "(blocks-"


class BlockLayout(NamedTuple):
    storage_format: StorageFormat
    shape: tuple[int, ...]
    """Empty in a pack, whose key has the shapes."""


def create_empty_array(shape: tuple[int, ...], adapter: ArrayAdapter) -> Array:
    return adapter.convert_array(np.zeros(shape, np.float32))


def is_quantized(array: Array) -> bool:
    return get_dtype_name(array) == StorageFormat.array_dtype


def is_descriptor(label: str) -> bool:
    return label == DEFAULT_DESCRIPTOR or str(label).startswith(_PREFIX)


def split_descriptor_label(label: str) -> tuple[str, str]:
    """Return the prefix that names a descriptor's format, which may be empty, and the rest."""
    length = label.find("/") + 1 if label.startswith(_PREFIX) else 0
    return label[:length], label[length:]


def find_descriptor(entry: Mapping[str, Array], label: str) -> tuple[StorageFormat, str]:
    """Return the format of the quantized state `label`, and the label of its descriptor."""
    for storage_format in STORAGE_FORMATS.values():
        if (descriptor := _format_label(storage_format, label)) in entry:
            return storage_format, descriptor
    return INT8, DEFAULT_DESCRIPTOR


def read_block_layouts(entry: Mapping[str, Array]) -> dict[str, BlockLayout]:
    """Return the layout of each quantized state of a parameter or a pack, by label."""
    layouts = {}
    for label, array in entry.items():
        if is_quantized(array):
            storage_format, descriptor = find_descriptor(entry, label)
            shape = tuple(entry[descriptor].shape[1:]) if descriptor in entry else ()
            layouts[label] = BlockLayout(storage_format, shape)
    return layouts


def write_descriptors(
    entry: dict[str, Array],
    layouts: Mapping[str, BlockLayout],
    adapter: ArrayAdapter,
    is_pack: bool = False,
) -> None:
    """Replace the descriptors in `entry` by those of `layouts`, reusing equal arrays."""
    previous = {label: entry.pop(label) for label in list(filter(is_descriptor, entry))}
    shapes: dict[str, tuple[int, ...]] = {}
    for label, (storage_format, state_shape) in sorted(layouts.items()):
        shape: tuple[int, ...] = (0,) if is_pack else (0, *state_shape)
        if storage_format != INT8 or shapes.setdefault(DEFAULT_DESCRIPTOR, shape) != shape:
            shapes[_format_label(storage_format, label)] = shape
    if is_pack:
        shapes.pop(DEFAULT_DESCRIPTOR, None)
    for label, shape in shapes.items():
        is_unchanged = label in previous and tuple(previous[label].shape) == shape
        entry[label] = previous[label] if is_unchanged else create_empty_array(shape, adapter)


def list_unused_descriptors(entry: Mapping[str, Array]) -> list[str]:
    """Return the descriptors that name an unknown format, or no quantized state of `entry`."""
    used = {find_descriptor(entry, label)[1] for label in read_block_layouts(entry)}
    return sorted(set(filter(is_descriptor, entry)) - used - {DEFAULT_DESCRIPTOR})


def _format_label(storage_format: StorageFormat, label: str) -> str:
    return f"{_PREFIX}{storage_format})/{label}"
