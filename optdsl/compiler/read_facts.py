"""Which facts about a parameter a rule can read, in dead branches too, without lowering it."""

import functools
from collections.abc import Iterable
from typing import Literal

from optdsl.frontend.semantic.modules import Definition, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk

type Fact = Literal["batch_axes", "role", "layer"]

_BATCH_READERS = (
    *("batch_axes", "is_matrix", "matrix_axes", "in_axis", "out_axis"),
    *("fan_in", "fan_out", "fan_in_axes", "fan_out_axes"),
    *("as_matrix", "rows", "cols", "as_matrices", "from_matrices"),
)
_FACTS_BY_NAME: dict[str, tuple[Fact, ...]] = {
    **dict.fromkeys(_BATCH_READERS, ("batch_axes",)),
    "role": ("role",),
    # The role gives the index of a parameter outside the layers.
    **dict.fromkeys(("layer_index", "layer_count"), ("layer", "role")),
}


def list_read_facts(definitions: Iterable[Definition]) -> frozenset[Fact]:
    return frozenset[Fact]().union(*map(_list_read_facts, definitions))


@functools.lru_cache(maxsize=256)
def _list_read_facts(root: Definition) -> frozenset[Fact]:
    names = {
        node.function.text if isinstance(node, syntax.Call) else node.text
        for definition in collect_reachable_definitions([root])
        for node in walk.iter_nodes(definition.declaration)
        if isinstance(node, syntax.Name | syntax.Call)
    }
    return frozenset(fact for name in names for fact in _FACTS_BY_NAME.get(name, ()))
