"""The settings that a run adds to its constructor's: the seed and the assigned arguments.

A state holds them as JSON text in a key of its tree. Unlike an array's value, a key can be read
during a trace, and replacing it changes no input of a compiled step.
"""

# An optimizer without such settings does not need it.
__lazy_modules__ = ["json", "optdsl.runtime.facts.migrations"]

import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from optdsl.api.argument_encoding import MissingSchedule, decode_value, encode_value
from optdsl.diagnostics.errors import Error
from optdsl.lru import LruList
from optdsl.runtime.engine import Engine
from optdsl.runtime.facts.migrations import migrate_state
from optdsl.runtime.parameters import collect_state_specs
from optdsl.runtime.seeds import choose_seed
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import HyperparameterValue
from optdsl.runtime.state.tree import OptimizerState, StateMismatchError

type Target = tuple[str | None, str]
"""The glob of a group, or None for all parameters, and the key of an argument."""


class Settings(NamedTuple):
    seed: int | None
    assignments: dict[Target, str]
    """The JSON text of `[glob, key, value]` for each assigned argument."""

    def format_text(self) -> str:
        members = [] if self.seed is None else [f'"seed":{self.seed}']
        if self.assignments:
            members.append(f'"arguments":[{",".join(self.assignments.values())}]')
        return f"{{{','.join(members)}}}" if members else ""


def parse_settings(text: str) -> Settings:
    if not text:
        return Settings(None, {})
    try:
        data = {"seed": None, "arguments": [], **json.loads(text)}
        assignments = {
            (glob, key): _format_assignment((glob, key), value)
            for glob, key, value in data["arguments"]
        }
        if len(data) == 2 and isinstance(data["seed"], int | None):
            return Settings(data["seed"], assignments)
    except (ValueError, TypeError, RecursionError):
        pass
    raise Error(
        f"the state's `rule` has the settings {text!r:.200};"
        " expected a JSON object of `seed` and `arguments`"
    )


class InitialArgument(NamedTuple):
    """An argument as it was before the run, or a loaded state, changed it."""

    value: HyperparameterValue | None
    """None if the default applied."""
    assignment: str | None
    """None unless it was assigned."""


class RunSettings:
    """Keeps an engine's seed and hyperparameters consistent with those that its state records."""

    def __init__(self, engine: Engine, state: OptimizerState, settings: Settings | None) -> None:
        self._engine, self._state = engine, state
        self.options = engine.options
        """As the user passed them. Those of the engine also have the chosen seed."""
        self.initial_arguments: dict[Target, InitialArgument] = {}
        """What loading restores for each argument that the loaded state does not assign."""
        seed, assignments = settings or (choose_seed(engine.hyperparameters, self.options), {})
        self._set_current(Settings(seed, dict(assignments)))
        # Drawing a sharded run's seed is a collective call, and reading `state` must not be one.
        self.is_seed_provisional = seed is not None and not engine.sharding
        """The seed of the constructor only applies if the run starts inside a transformation."""

    def finalize_seed(self) -> None:
        """Draw the run's seed, before the first use of the state."""
        if self.is_seed_provisional:
            self.is_seed_provisional = False
            self._set_current(self._draw_settings())

    def create_functional_state(self) -> OptimizerState:
        state = OptimizerState(self._state.rule)
        state.set_settings(self._draw_settings().format_text())
        return state

    def assign_value(
        self, target: Target, hyperparameters: Hyperparameters, recompiles: bool
    ) -> None:
        """Use `hyperparameters`, which have a new value for `target`, and record that value."""
        value, assignments = get_target_value(hyperparameters, target), self.current.assignments
        # Reading `step` waits for the pending updates, so only the first assignment does it.
        has_changed = target in self.initial_arguments and self._state.has_parameters
        if has_changed or int(self._state.tree.get("step", 0)):
            self._record_initial_argument(target)
        else:
            self.initial_arguments.pop(target, None)
        if value is None:
            assignments.pop(target, None)
        else:
            assignments[target] = _format_assignment(target, encode_value(value))
        self._engine.set_hyperparameters(hyperparameters, self._state, recompiles)
        self._state.set_settings(self.current.format_text())

    def export_initial_arguments(self) -> dict[Target, InitialArgument]:
        """Return them without the code of replaced functions, which may not be picklable."""
        return {
            target: InitialArgument(
                decode_value(encode_value(value), target[1]) if callable(value) else value, text
            )
            for target, (value, text) in self.initial_arguments.items()
        }

    def reset_run(self) -> None:
        """Start a new run, which has a new seed and may have other parameters."""
        engine = self._engine
        # A compiled step may start the run, without an earlier call of `finalize_seed`.
        settings, self.is_seed_provisional = self._draw_settings(), False
        self._state.copy_from(OptimizerState(self._state.rule))
        engine.specializations = LruList(engine.specializations.capacity)
        engine.model = None
        engine.set_hyperparameters(engine.hyperparameters, self._state, recompiles=True)
        self.initial_arguments.clear()
        self._set_current(settings)

    def validate_loaded_state(self, loaded: OptimizerState) -> Hyperparameters:
        """Return the hyperparameters after loading. Raises if `loaded` does not fit this run."""
        engine = self._engine
        assignments = parse_settings(loaded.settings).assignments
        hyperparameters, keys = self._apply_assignments(assignments, self.initial_arguments)
        for key in keys:
            engine.capture.check_can_change(key, self._state)
        if keys:
            hyperparameters.validate_values()
        for specialization in engine.specializations:
            # `explain` and the functional API also specialize the rule, perhaps for other models.
            if self._has_state_for(collect_state_specs(parameters := specialization.parameters)):
                if keys or specialization.depends_on_state:
                    resolver, state_keys = engine.resolver, loaded.layout.locations
                    specs = resolver.describe_parameters(
                        specialization.specs, hyperparameters, None, loaded, state_keys
                    )
                    parameters, _ = resolver.specialize_parameters(
                        specs, hyperparameters, loaded, state_keys
                    )
                try:
                    loaded.check_specs(collect_state_specs(parameters))
                except StateMismatchError:
                    migrate_state(loaded, parameters)
                    loaded.check_specs(collect_state_specs(parameters))
        return hyperparameters

    def load_state(self, loaded: OptimizerState, hyperparameters: Hyperparameters) -> None:
        """Continue the run of `loaded`. `hyperparameters` is from `validate_loaded_state`."""
        saved = parse_settings(loaded.settings)
        self._state.copy_from(loaded)
        self.is_seed_provisional = False
        self._adopt_settings(saved, hyperparameters, recompiles=True)

    @contextmanager
    def use_functional_state(self, state: OptimizerState) -> Iterator[None]:
        """Run the block with the settings of `state`, except for arguments that are assigned here.

        An optimizer that has no run of its own keeps them. `state` records those that were used.
        """
        if not state.tree:
            state.set_settings(self._draw_settings().format_text())
        if state.settings == self._state.settings:
            yield
            return
        engine, saved, own = self._engine, parse_settings(state.settings), self.current
        has_own_run = self._state.has_parameters
        adopted = {} if has_own_run else self.initial_arguments
        assignments = {
            target: text
            for target, text in saved.assignments.items()
            if target in adopted or target not in own.assignments
        }
        original = engine.hyperparameters
        hyperparameters, keys = self._apply_assignments(assignments, adopted)
        recompiles = self._needs_recompilation(hyperparameters, keys)
        if not has_own_run:
            self._adopt_settings(Settings(saved.seed, assignments), hyperparameters, recompiles)
            state.set_settings(self._state.settings)
            yield
            return
        seed = self._select_seed(saved)
        state.set_settings(Settings(seed, saved.assignments | own.assignments).format_text())
        try:
            self._set_engine_seed(seed)
            if keys:
                engine.set_hyperparameters(hyperparameters, self._state, recompiles)
            yield
        finally:
            if keys:
                engine.set_hyperparameters(original, self._state, recompiles)
            self._set_engine_seed(own.seed)

    def _draw_settings(self) -> Settings:
        seed, assignments = self.current
        if seed is not None:
            seed = choose_seed(self._engine.hyperparameters, self.options, fallback=seed)
        return Settings(seed, assignments)

    def _record_initial_argument(self, target: Target) -> None:
        value = get_target_value(self._engine.hyperparameters, target)
        initial = InitialArgument(value, self.current.assignments.get(target))
        self.initial_arguments.setdefault(target, initial)

    def _adopt_settings(
        self, saved: Settings, hyperparameters: Hyperparameters, recompiles: bool
    ) -> None:
        for target in saved.assignments:
            self._record_initial_argument(target)
        initial = {target: text for target, (_, text) in self.initial_arguments.items()}
        texts = self.current.assignments | initial | saved.assignments
        assignments = {target: text for target, text in texts.items() if text}
        if hyperparameters is not self._engine.hyperparameters:
            self._engine.set_hyperparameters(hyperparameters, self._state, recompiles)
        self._set_current(Settings(self._select_seed(saved), assignments))

    def _set_current(self, settings: Settings) -> None:
        self.current = settings
        self._set_engine_seed(settings.seed)
        self._state.set_settings(settings.format_text())

    def _set_engine_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._engine.set_seed(seed, self._state)

    def _select_seed(self, saved: Settings) -> int | None:
        """The `seed` option takes precedence. A state without a seed was sampled with seed 0."""
        is_drawn = self.current.seed is not None and self.options.seed is None
        return (saved.seed or 0) if is_drawn else self.current.seed

    def _apply_assignments(
        self, assignments: Mapping[Target, str], initial: Mapping[Target, InitialArgument]
    ) -> tuple[Hyperparameters, list[str]]:
        """Return the hyperparameters after `initial` and `assignments`, and the changed keys."""
        hyperparameters, keys = self._engine.hyperparameters, []
        values = {target: argument.value for target, argument in initial.items()}
        values |= {target: self._resolve_value(target, t) for target, t in assignments.items()}
        for (glob, key), value in values.items():
            if value != get_target_value(hyperparameters, (glob, key)):
                hyperparameters = hyperparameters.restore_value(key, value, glob)
                keys.append(key)
        return hyperparameters, keys

    def _resolve_value(self, target: Target, text: str) -> HyperparameterValue | None:
        """Decode a saved assignment. For a schedule, prefer an equal one of this optimizer."""
        hyperparameters, (glob, key) = self._engine.hyperparameters, target
        if glob is not None and glob not in hyperparameters.groups:
            raise Error(
                f"the saved run assigned `{key}` in the group `{glob}`;"
                f" expected one of the `param_groups` {list(hyperparameters.groups)}"
            )
        current = get_target_value(hyperparameters, target)
        if text == self.current.assignments.get(target):
            return current
        if isinstance(value := _decode_assignment(text), MissingSchedule):
            candidates = [current, self.initial_arguments.get(target, [None])[0]]
            return next(filter(value.matches_schedule, candidates), value)
        return value

    def _needs_recompilation(self, hyperparameters: Hyperparameters, keys: list[str]) -> bool:
        try:
            return any(self._engine.needs_recompilation(hyperparameters, key) for key in keys)
        except Error:
            # The state of another run may have other entries than this one.
            hyperparameters.validate_values()
            return True

    def _has_state_for(self, specs: Mapping[str, Any]) -> bool:
        try:
            self._state.check_specs(specs)
        except Error:
            return False
        return specs.keys() <= set(self._engine.list_state_keys(self._state))


def get_target_value(
    hyperparameters: Hyperparameters, target: Target
) -> HyperparameterValue | None:
    glob, key = target
    return (hyperparameters.values if glob is None else hyperparameters.groups[glob]).get(key)


@functools.lru_cache(maxsize=64)
def _decode_assignment(text: str) -> HyperparameterValue:
    """The functional API may decode at each step, and a schedule is compiled when it is created."""
    _, key, data = json.loads(text)
    return decode_value(data, key)


def _format_assignment(target: Target, data: Any) -> str:
    return json.dumps([*target, data])
