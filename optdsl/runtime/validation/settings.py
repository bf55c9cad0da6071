"""Rejects an argument value that no update will read.

A default applies to parameters that the optimizer may see later, so it is checked for any
parameter, unless groups override it for the whole model. A group is checked for the parameters of
the model that it matches, frozen ones included.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import get_dtype_name
from optdsl.compiler import ParameterSpec, analyze_argument
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.types import FLOAT_DTYPES
from optdsl.runtime.facts.resolver import FactResolver
from optdsl.runtime.settings.hyperparameters import Globs, Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import flatten_parameters
from optdsl.trees.tree_spec import Tree, flatten_tree


class GroupMember(NamedTuple):
    spec: ParameterSpec
    globs: Globs


class ModelParameters(NamedTuple):
    """The floating-point parameters of a model, including those without gradients."""

    names: list[str]
    members_by_glob: dict[str, list[GroupMember]]
    live_settings: set[tuple[str, str | None]]
    """The keys and globs that every update may read, so that assigning them needs no analysis."""


def check_globs(
    model: Tree,
    hyperparameters: Hyperparameters,
    options: Options,
    state: OptimizerState | None = None,
) -> ModelParameters:
    """Raise for a glob or an override of `param_groups` that applies to no parameter of `model`."""
    try:
        tree_spec, leaves = flatten_tree(model)
    except Error:
        if hyperparameters.groups:
            raise
        return ModelParameters([], {}, set())  # A step visits only the paths that have gradients.
    canonical_names = options.canonical_names
    names = [canonical_names.get(name, name) for name in tree_spec.names]
    arrays = {
        name: leaf
        for name, leaf in zip(names, leaves, strict=True)
        if get_adapter(leaf) and 0 not in leaf.shape and get_dtype_name(leaf) in FLOAT_DTYPES
    }
    members: dict[str, list[GroupMember]] = {glob: [] for glob in hyperparameters.groups}
    if not members:
        return ModelParameters(list(arrays), members, set())
    resolver, flattened = FactResolver(hyperparameters, options), flatten_parameters(model)
    specs = [
        ParameterSpec(name, tuple(x.shape), layout=options.layout) for name, x in arrays.items()
    ]
    specs = resolver.assign_groups(specs, list(arrays.values()), hyperparameters)
    state_keys = state.layout.locations if state else ()
    for spec in resolver.describe_parameters(specs, hyperparameters, flattened, state, state_keys):
        globs = hyperparameters.match_globs(spec.name, spec.predicate_groups)
        for glob in globs:
            members[glob].append(GroupMember(spec, globs))
    other_names = (name for name in names if name not in arrays)
    matched_globs = {glob for name in other_names for glob in hyperparameters.match_globs(name)}
    for glob, overrides in hyperparameters.groups.items():
        if not (members[glob] or glob in matched_globs or glob in hyperparameters.predicates):
            raise _make_glob_error(glob, tree_spec.names, canonical_names)
        for key in overrides:
            _check_group(hyperparameters, glob, key, members[glob])
    return ModelParameters(list(arrays), members, set())


def _make_glob_error(glob: str, names: Sequence[str], canonical_names: Mapping[str, str]) -> Error:
    prefix = f"the glob `{glob}` of `param_groups` matches"
    if alias := next(
        (name for name in canonical_names if name in names and fnmatchcase(name, glob)), None
    ):
        canonical_name = canonical_names[alias]
        return Error(
            f"{prefix} `{alias}`, which is tied and has the canonical name `{canonical_name}`"
        )
    return make_unknown_name_error(f"{prefix} no parameter", glob, names)


def _check_group(
    hyperparameters: Hyperparameters, glob: str, key: str, members: Sequence[GroupMember]
) -> bool:
    """Return whether a member reads the override of `key` in the group `glob`.

    Raises if none does, unless the override is redundant.
    """
    value, error_message = hyperparameters.groups[glob][key], None
    for spec, globs in members:
        source_glob = hyperparameters.find_overriding_glob(key, globs)
        if source_glob == glob:
            resolved = hyperparameters.resolve_group(globs)
            usage = analyze_argument(resolved.invocation, resolved.numeric_values, key, spec)
            if usage.is_read:
                return True
            effective_key = usage.equivalent_key
            reason = f"`{hyperparameters.name}` does not read it for `{spec.name}`"
            reason += " or any other parameter of the group"
            if effective_key:
                reason += f"; set `{hyperparameters.get_short_name(effective_key)}` instead"
        elif fnmatchcase(source_glob or "", glob):
            # A general group before its exceptions may be meant for absent parameters.
            return False
        else:
            effective_key = key
            reason = f"the later group `{source_glob}` overrides it; put `{glob}` after that group"
        # A value is redundant, not ignored, if the parameter gets it anyway.
        effective_values = hyperparameters.get_values(globs if effective_key else ())
        if value == effective_values.get(effective_key or key):
            return False
        if source_glob == glob or not error_message:
            error_message = f"{_describe_setting(hyperparameters, key, glob)}: {reason}"
    if error_message and not hyperparameters.is_declared_unused(key):
        raise Error(error_message)
    return False


def check_assignment(
    old: Hyperparameters,
    new: Hyperparameters,
    key: str,
    glob: str | None,
    model: ModelParameters | None,
    is_initialized: Callable[[Sequence[str]], bool],
) -> None:
    """Raise if no later update will read the new value of `key`, for the group `glob` or for all.

    `model` is None before the first step, which checks the groups itself. `is_initialized` tells
    whether the named parameters have had their first update.
    """
    old_values, new_values = (h.values if glob is None else h.groups[glob] for h in (old, new))
    if old_values.get(key) == new_values[key]:
        return
    globs = () if glob is None else (glob,)
    members = model.members_by_glob[glob] if model and glob is not None else []
    if glob is None:
        _check_default(new, key, model)
    # The result is cached only for a group that no other group overrides for its first parameter.
    is_cacheable = not members or new.find_overriding_glob(key, members[0].globs) == glob
    if model and is_cacheable and (key, glob) in model.live_settings:
        return
    is_read = glob is None or _check_group(new, glob, key, members)
    if old.get_values(globs).get(key) == new_values[key] or new.is_declared_unused(key):
        return
    resolved = new.resolve_group(globs)
    arguments = (resolved.invocation, resolved.numeric_values, key)
    if analyze_argument(*arguments, after_first_step=True).is_read:
        if model and is_read and is_cacheable:
            model.live_settings.add((key, glob))
        return
    if not analyze_argument(*arguments).is_read:
        raise Error(f"{_describe_setting(new, key, glob)}: `{new.name}` never reads it")
    names = [member.spec.name for member in members] or (model.names if model else ())
    if is_initialized(names):
        raise Error(
            f"{_describe_setting(new, key, glob)}: `{new.name}` reads it only at a parameter's"
            " first update, which has already run; create a new optimizer, or reset `state` first"
        )


def _check_default(
    hyperparameters: Hyperparameters, key: str, model: ModelParameters | None
) -> None:
    """Raise if groups override the default of `key`, with other values, for every parameter."""
    groups = hyperparameters.groups
    if not any(key in overrides for overrides in groups.values()):
        return
    glob_sets: Iterable[Globs]
    if key in groups.get("*", ()):
        glob_sets = [("*",)]
    elif model and model.names:
        members = (member for group in model.members_by_glob.values() for member in group)
        globs_by_name = {member.spec.name: member.globs for member in members}
        glob_sets = (globs_by_name.get(name, ()) for name in model.names)
    else:
        return
    overriding_globs: dict[str, None] = {}
    for globs in glob_sets:
        glob = hyperparameters.find_overriding_glob(key, globs)
        if glob is None or groups[glob][key] == hyperparameters.values[key]:
            return
        overriding_globs[glob] = None
    first_glob, *other_globs = overriding_globs
    others = f" or one of {len(other_globs)} more" if other_globs else ""
    raise Error(
        f"{_describe_setting(hyperparameters, key, None)}: the group `{first_glob}`{others}"
        f' overrides it for every parameter; set param_groups["{first_glob}"]'
        f'["{hyperparameters.get_short_name(key)}"] instead'
    )


def _describe_setting(hyperparameters: Hyperparameters, key: str, glob: str | None) -> str:
    values = hyperparameters.values if glob is None else hyperparameters.groups[glob]
    group = "" if glob is None else f" in the group `{glob}` of `param_groups`"
    return f"`{hyperparameters.get_short_name(key)}` = {values[key]!r}{group} has no effect"
