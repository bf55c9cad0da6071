"""The entry `facts` of a state: what its parameters were taken for, and which states it omits.

A later step may see plain arrays where the first one saw modules, or the reverse. Like a pack's
key, the record is JSON text in a key of the tree, because values cannot be read during a trace.
"""

__lazy_modules__ = ["json"]

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.compiler import ROLES, Role
from optdsl.diagnostics.errors import Error
from optdsl.runtime.state.layout import SCALARS

FACTS = "facts"


class FactRecord(NamedTuple):
    batch_axes: Mapping[str, int] = {}
    """By parameter key, unless it is 0."""
    roles: Mapping[str, Role] = {}
    """By parameter key, unless it is `get_default_role`."""
    layer_count: int = 0
    omitted: tuple[str, ...] = ()
    """The labels of states that a parameter lacks for as long as their coefficients are 0."""
    unrecorded: tuple[str, ...] = ()
    """The facts that only an added wrapper reads, until an update has inferred them."""
    ignores_layout: bool = False
    """Whether the run started in format 1, whose library rules assumed the layout `mlx`."""

    def format_text(self) -> str:
        """Return the JSON text, which is empty if every member is."""
        members = {name: value for name, value in self._asdict().items() if value}
        return json.dumps(members, separators=(",", ":"), sort_keys=True) if members else ""


def get_default_role(name: str) -> Role:
    """Return the role of a parameter that has state, but no entry in `FactRecord.roles`."""
    return "embedding" if "embed" in name else "head" if "lm_head" in name else "hidden"


def get_fact_text(tree: Mapping[str, Any]) -> str:
    return str(next(iter(tree.get(FACTS, ())), ""))


@functools.lru_cache(maxsize=64)
def parse_fact_record(text: str) -> FactRecord:
    if not text:
        return FactRecord()
    try:
        record = FactRecord(**json.loads(text))
        counts = [*record.batch_axes.values(), record.layer_count]
        if (
            all(type(count) is int and 0 <= count < 2**31 for count in counts)
            and all(role in ROLES for role in record.roles.values())
            and all(
                isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
                for names in (record.omitted, record.unrecorded)
            )
            and isinstance(record.ignores_layout, bool)
        ):
            return record._replace(
                omitted=tuple(record.omitted), unrecorded=tuple(record.unrecorded)
            )
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise Error(
        f"the state's `{FACTS}` is {text!r:.200};"
        f" expected a JSON object of {', '.join(FactRecord._fields)}"
    )


def check_fact_entry(tree: Mapping[str, Any]) -> None:
    """Raise unless the externally supplied `tree` has a valid entry `facts`, or none."""
    entry = tree.get(FACTS, {"": np.zeros(0)})
    if not (isinstance(entry, dict) and len(entry) == 1 and all(map(get_adapter, entry.values()))):
        raise Error(f"the state's `{FACTS}` must be a dict of one array")
    parse_fact_record(get_fact_text(tree))


def set_fact_text(tree: dict[str, Any], text: str, adapter: ArrayAdapter) -> None:
    tree.pop(FACTS, None)
    if text:
        tree[FACTS] = {text: adapter.convert_array(np.zeros(0, np.uint8))}
    if SCALARS in tree:
        tree[SCALARS] = tree.pop(SCALARS)  # `allocate_entries` says why it must be last.


def flatten_fact_entry(tree: Mapping[str, Any]) -> dict[str, Array]:
    """Return the item of a state dict, which has the text as an array's value."""
    text = get_fact_text(tree)
    return {FACTS: np.frombuffer(text.encode(), np.uint8)} if text else {}


def unflatten_fact_entry(state_dict: Mapping[str, Array]) -> dict[str, Any]:
    if FACTS not in state_dict:
        return {}
    data = NUMPY.convert_array(state_dict[FACTS]).tobytes()
    return {FACTS: {data.decode(errors="replace"): np.zeros(0, np.uint8)}}
