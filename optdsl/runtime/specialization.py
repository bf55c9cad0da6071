"""What the engine caches for one tree signature, and when a new argument value invalidates it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from optdsl.arrays.protocol import Array
from optdsl.compiler import CheckedRule, ParameterSpec, list_state_nodes, specialize_rule
from optdsl.compiler.specialize import list_coefficient_keys, list_unread_states
from optdsl.diagnostics.errors import Error
from optdsl.ir.ops import BindingTime
from optdsl.runtime.executable import Executable, ExecutionMode
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import HyperparameterValue

_SEED_CACHE_SIZE = 16


@dataclass(eq=False)
class Specialization:
    """A rule as it applies to all trees with certain paths, shapes and dtypes."""

    signature: object
    """The paths, array types, shapes and dtypes that a tree must have."""
    specs: list[ParameterSpec]
    """One for each leaf."""
    parameters: list[SpecializedParameter]
    """One for each leaf that has elements."""
    depends_on_state: bool = False
    """Another state or module could give other facts, or omit other states."""
    is_checked: bool = False
    """The step checks were requested, whether or not these parameters need any."""
    source_key: object = None
    """The `FactResolver.get_source_key` for which `parameters` were last found valid."""
    executables: dict[ExecutionMode, Executable] = field(default_factory=dict)
    writable_arrays: Sequence[Array] = ()
    """The NumPy parameters that last passed `check_writable`."""
    _executables_by_seed: dict[int | None, dict[ExecutionMode, Executable]] = field(
        default_factory=dict
    )

    def switch_seed(self, old_seed: int | None, new_seed: int) -> None:
        """An executable holds its random keys, and functional states may alternate their seeds."""
        cache = self._executables_by_seed
        cache[old_seed], self.executables = self.executables, cache.pop(new_seed, {})
        if len(cache) > _SEED_CACHE_SIZE:
            del cache[next(iter(cache))]

    @cached_property
    def distinct_parameters(self) -> list[SpecializedParameter]:
        """One parameter for each combination of lowered rule, argument values, shape and layer."""
        return list(
            {
                (p.lowered, p.globs, p.spec.shape, p.spec.layer_index): p for p in self.parameters
            }.values()
        )

    @property
    def has_step_checks(self) -> bool:
        return any(isinstance(parameter.lowered, CheckedRule) for parameter in self.parameters[:1])

    def list_active_parameters(self, is_evaluation: bool) -> list[SpecializedParameter]:
        """An evaluation omits the parameters for which the rule has no `evaluate`."""
        return [p for p in self.parameters if p.lowered.evaluation_program or not is_evaluation]


def needs_recompilation(
    parameters: Sequence[SpecializedParameter], old: Hyperparameters, new: Hyperparameters, key: str
) -> bool:
    """Return whether the new value of the argument `key` needs other programs for `parameters`.

    Raises if the rule rejects the value, or if it would change which states exist.
    """
    is_default_changed = old.values.get(key) is not new.values.get(key)
    changed_globs = {
        glob
        for glob, overrides in new.groups.items()
        if (
            overrides[key] is not old.groups[glob].get(key)
            if key in overrides
            else is_default_changed
        )
    }
    has_parameters = bool(parameters)
    if not is_default_changed:
        parameters = [p for p in parameters if not changed_globs.isdisjoint(p.globs)]
    changes = [
        (old.get_values(globs).get(key), new.get_values(globs).get(key))
        for globs in {parameter.globs for parameter in parameters}
    ]
    if all(before == after for before, after in changes):
        if old != new:
            # No parameter seen so far gets the value, so none would show that it is invalid.
            glob_sets = [(glob,) for glob in new.groups if glob in changed_globs]
            new.check_requirements([(), *glob_sets] if is_default_changed else glob_sets)
        if not has_parameters:
            return True
    has_same_kinds = all(_classify_value(a) == _classify_value(b) for a, b in changes)
    if has_same_kinds and _check_guards(parameters, new, key):
        return any(
            list_unread_states(rule, old.get_numeric_values(globs))
            != list_unread_states(rule, new.get_numeric_values(globs))
            for rule, globs in {(p.complete_rule or p.lowered, p.globs) for p in parameters}
            if key in list_coefficient_keys(rule)
        )
    for parameter in parameters:
        resolved = new.resolve_group(parameter.globs)
        lowered = specialize_rule(resolved.invocation, resolved.numeric_values, parameter.spec)
        old_states, new_states = (
            {(node.key, node.type) for node in list_state_nodes(rule)}
            for rule in (parameter.complete_rule or parameter.lowered, lowered)
        )
        if old_states != new_states:
            label = min(node_key.partition(":")[2] for node_key, _ in old_states ^ new_states)
            raise Error(
                f"`{key}` cannot become {new.get_values(parameter.globs)[key]!r} during a run,"
                f" because that changes which states exist (`{label}`); create a new optimizer"
            )
    return True


def _classify_value(value: HyperparameterValue | None) -> object:
    """Return what generated code depends on: a string, a list, or else whether it is a schedule."""
    return value if value is None or isinstance(value, str | tuple) else callable(value)


def _check_guards(
    parameters: Sequence[SpecializedParameter], hyperparameters: Hyperparameters, key: str
) -> bool:
    """Return whether every specialization guard that reads the argument `key` still holds."""
    checked = set()
    for parameter in parameters:
        lowered, shape = parameter.lowered, parameter.spec.shape
        if guards := lowered.guards_by_argument.get(key):
            reads_shape = any(guard.binding_time is BindingTime.ATTRIBUTE for guard in guards)
            attributes = (shape, parameter.spec.layer_index) if reads_shape else ()
            variant = (lowered, parameter.globs, attributes)
            values = hyperparameters.get_numeric_values(parameter.globs)
            values = parameter.spec.add_layer_values(values)
            if variant not in checked and not lowered.check_guards(guards, values, shape):
                return False
            checked.add(variant)
    return True
