"""Allocates a state before the first update, which may see the modules that `init` does not."""

from optdsl.diagnostics.errors import RuleError
from optdsl.runtime.engine import Engine
from optdsl.runtime.state.tree import OptimizerState, escape_name
from optdsl.trees.flattened_tree import FlattenedTree


def allocate_tree_state(engine: Engine, flattened: FlattenedTree, state: OptimizerState) -> None:
    if flattened.parameters:
        parameters = engine.specialize_tree(flattened, state).parameters
        engine.allocate_state(parameters, state, flattened.adapter)


def initialize_state(engine: Engine, flattened: FlattenedTree, state: OptimizerState) -> None:
    """Like `allocate_tree_state`, but facts that come from no module remain provisional.

    `init(model.trainable_parameters())` followed by `update(model, ...)` is MLX's idiom.
    """
    resolver = engine.resolver
    if not (flattened.parameters and resolver.read_facts):
        allocate_tree_state(engine, flattened, state)
        return
    old_keys = set(engine.list_state_keys(state))
    if resolver.infer_facts(flattened).has_modules:
        allocate_tree_state(engine, flattened, state)
        state.provisional_keys -= set(map(escape_name, flattened.spec.names))
        return
    try:
        allocate_tree_state(engine, flattened, state)
    except RuleError:
        # The update allocates the rest, or raises if it has no module either.
        specs = engine.describe_tree(flattened, state)
        indices = [index for index, spec in enumerate(specs) if spec.batch_axes is not None]
        if len(indices) == len(specs):
            raise
        allocate_tree_state(engine, flattened.select_leaves(indices), state)
    state.provisional_keys |= set(engine.list_state_keys(state)) - old_keys
