"""Detects corrupt entries of a state dict.

The entry `checksums` has two CRC-32 values for each other entry: one of its name, dtype and shape,
and one of its data. The last element is the CRC-32 of all those values.
"""

import zlib
from collections.abc import Mapping

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, get_dtype_name
from optdsl.diagnostics.errors import Error

CHECKSUMS = "checksums"
_DTYPE = np.dtype("<u4")
_EDIT_HINT = "if you have edited the entries, pass them to `load_state_dict` with verify=False"


def compute_checksums(entries: Mapping[str, Array]) -> np.ndarray:
    pairs = np.array([_compute_pair(name, entries[name]) for name in sorted(entries)], _DTYPE)
    return np.array([*pairs.flat, zlib.crc32(pairs.tobytes())], _DTYPE)


def verify_checksums(entries: Mapping[str, Array], checksums: Array, is_strict: bool) -> None:
    """Raise if the data of an entry differs from the data that was saved.

    Unless `is_strict`, an entry with a new name, dtype or shape counts as edited, not as corrupt.
    """
    if not get_adapter(checksums):
        raise Error(f"the state is missing the array `{CHECKSUMS}`; {_EDIT_HINT}")
    table = NUMPY.convert_array(checksums)
    is_table = table.dtype == _DTYPE and table.ndim == 1 and table.size % 2 == 1
    if not is_table or zlib.crc32(table[:-1].tobytes()) != table[-1]:
        raise Error(f"state entry `{CHECKSUMS}` is corrupt; {_EDIT_HINT}")
    saved_pairs = set(map(tuple, table[:-1].reshape(-1, 2).tolist()))
    saved_checksums = dict(table[:-1].reshape(-1, 2).tolist())
    for name, array in entries.items():
        descriptor, checksum = _compute_pair(name, array)
        if descriptor not in saved_checksums:
            if is_strict:
                raise Error(
                    f"state entry `{name}` has no checksum for dtype {get_dtype_name(array)} and"
                    f" shape {array.shape}, so it is corrupt; {_EDIT_HINT}"
                )
        elif (descriptor, checksum) not in saved_pairs:
            raise Error(
                f"state entry `{name}` is corrupt: its checksum is {checksum:08x}; expected"
                f" {saved_checksums[descriptor]:08x}; {_EDIT_HINT}"
            )


def _compute_pair(name: str, array: Array) -> tuple[int, int]:
    descriptor = f"{name} {get_dtype_name(array)} {list(array.shape)}"
    data = np.ascontiguousarray((get_adapter(array) or NUMPY).view_as_numpy(array))
    return (
        zlib.crc32(descriptor.encode(errors="surrogatepass")),
        # The buffer protocol has no bfloat16.
        zlib.crc32(data.reshape(-1).view(np.uint8).data),
    )
