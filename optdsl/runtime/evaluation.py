"""Computes the weights that a rule's `evaluate` statement defines, and the inverse of that."""

__lazy_modules__ = ["optdsl.compiler.inverse"]

import copy
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array
from optdsl.compiler.inverse import invert_evaluation
from optdsl.compiler.rule_features import has_evaluate_statement
from optdsl.diagnostics.errors import Error
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.parameters import ProgramOverride
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.state.tree import OptimizerState, copy_dicts, escape_name, unescape_name
from optdsl.runtime.validation import describe_parameter
from optdsl.trees.flattened_tree import FlattenedTree, flatten_parameters
from optdsl.trees.tree_spec import Tree, get_weights, unflatten_tree

_INVERSES = WeakKeyDictionary[Specialization, ProgramOverride]()


def compute_evaluation_parameters(
    engine: Engine, model: Tree, state: OptimizerState, is_inverse: bool = False
) -> tuple[Tree, bool]:
    """Return the weights, and whether `mx.compile` has inlined the hyperparameters."""
    all_leaves = flatten_parameters(get_weights(model))
    names, state_keys = all_leaves.spec.names, engine.list_state_keys(state)
    _check_names(engine, names, state_keys)
    trained = all_leaves.select_leaves(
        [index for index, name in enumerate(names) if escape_name(name) in state_keys]
    )
    # A compiled evaluation does not output the state, so it must not rearrange it.
    state = OptimizerState(state.rule, copy_dicts(state.tree))
    is_compiled = False
    if trained.parameters and engine.specialize_tree(trained, state).list_active_parameters(True):
        override = _get_inverse(engine.specialize_tree(trained, state)) if is_inverse else None
        weights = list(trained.parameters)
        is_traced = engine.run_step(trained, state, {}, Donation(), True, override)
        if is_inverse and not is_traced:
            _check_inverse(engine, trained, weights)
        is_compiled = is_traced and trained.adapter.is_compile_trace(trained.parameters)
    originals = dict(zip(names, all_leaves.parameters, strict=True))
    results = dict(zip(trained.spec.names, trained.parameters, strict=True))
    canonical_names, leaves = engine.options.canonical_names, []
    for name, parameter in zip(names, all_leaves.parameters, strict=True):
        canonical_name = canonical_names.get(name, name)
        result = results.get(canonical_name, parameter)
        # A later update writes NumPy parameters in place. MLX's copy shares the buffer.
        is_unchanged = result is parameter or result is originals.get(canonical_name)
        leaves.append(_copy_leaf(result) if is_unchanged else result)
    return unflatten_tree(all_leaves.spec, leaves), is_compiled


def _copy_leaf(leaf: Array) -> Array:
    return adapter.copy_array(leaf) if (adapter := get_adapter(leaf)) else copy.copy(leaf)


def _get_inverse(specialization: Specialization) -> ProgramOverride:
    if specialization not in _INVERSES:
        parameters = specialization.list_active_parameters(is_evaluation=True)
        programs = {p.spec.name: invert_evaluation(p.get_program(True)) for p in parameters}
        _INVERSES[specialization] = ProgramOverride(programs)
    return _INVERSES[specialization]


def _check_inverse(engine: Engine, results: FlattenedTree, weights: Sequence[Array]) -> None:
    """An invertible expression can have a coefficient that is 0, or a range that lacks a value."""
    isfinite = results.adapter.module.isfinite
    for name, result, weight in zip(results.spec.names, results.parameters, weights, strict=True):
        if (isfinite(weight) & ~isfinite(result)).any():
            raise Error(
                f"the evaluation weights of `{engine.hyperparameters.name}` do not determine its"
                f" training weights: with the current state, those of {describe_parameter(name)}"
                " are not finite"
            )


def _check_names(engine: Engine, names: Sequence[str], state_keys: Collection[str]) -> None:
    """Raise if the model's weights appear to have been trained under other names.

    A weight without state may be frozen, and the caller may omit trained weights. So a mismatch is
    either that no name has state, or that a name differs from an omitted one only by a prefix.
    """
    keys = set(map(escape_name, names))
    keys -= {escape_name(name) for tie in engine.options.tied for name in tie[1:]}
    stateless_keys, omitted_keys = keys - set(state_keys), set(state_keys) - keys
    if not (stateless_keys and omitted_keys):
        return
    pairs = [
        *_find_suffix_pairs(stateless_keys, omitted_keys),
        *(pair[::-1] for pair in _find_suffix_pairs(omitted_keys, stateless_keys)),
    ]
    if not pairs and keys == stateless_keys:
        pairs = [(min(stateless_keys), min(omitted_keys))]
    if pairs and has_evaluate_statement(engine.hyperparameters.definitions.values()):
        name, trained_name = map(unescape_name, min(pairs))
        raise Error(
            f"`model` has the weight `{name}`, which has no state, and lacks the trained weight"
            f" `{trained_name}`; pass the tree that `update` received, and index the result"
        )


def _find_suffix_pairs(suffixes: set[str], keys: set[str]) -> list[tuple[str, str]]:
    """Return each element of `suffixes` with each key whose last path components it equals."""
    return [
        (key[index:], key)
        for key in keys
        for index, character in enumerate(key)
        if character == "/" and key[index:] in suffixes
    ]
