"""The optdsl optimizer inside `optdsl.torch.Optimizer`, whose groups are PyTorch's."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from optdsl.api.optimizer import Optimizer
from optdsl.api.run_settings import Settings
from optdsl.arrays.protocol import Array
from optdsl.compiler.rule_features import calls_random_builtin
from optdsl.diagnostics.errors import OptdslWarning
from optdsl.lru import LruList
from optdsl.runtime.engine import Engine
from optdsl.runtime.facts.inference import InferredFacts
from optdsl.runtime.settings.group_keys import GroupPredicate
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.settings.values import validate_value
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.stepper import Closure
from optdsl.runtime.validation import check_globs
from optdsl.trees.tree_spec import Tree


@dataclass(frozen=True)
class NamedGroup:
    """One of PyTorch's parameter groups. It is the predicate that selects its parameters."""

    names: Collection[str]
    options: Mapping[str, Any]

    def __call__(self, name: str, parameter: Array) -> bool:
        return name in self.names


class CoreOptimizer(Optimizer):
    """PyTorch saves the values of its groups, so the state does not record them as assignments.

    A scheduler sets an argument in every group, so one that a group never reads is not an error.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, options: Options, seed: int | None
    ) -> None:
        super().__init__(hyperparameters, options, Settings(seed, {}))
        self._settings.is_seed_provisional = False
        self._rule_hyperparameters = hyperparameters

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def run_state(self) -> OptimizerState:
        return self._state

    @property
    def rule_hyperparameters(self) -> Hyperparameters:
        """As the user passed them, without PyTorch's groups."""
        return self._rule_hyperparameters

    def run_step(
        self, model: Tree, gradients: Tree, inputs: Mapping[str, Any], closure: Closure
    ) -> None:
        """`update` without its checks of wrappers and of the state tree, which are private."""
        self._stepper.update_model(model, gradients, inputs, closure, None)

    def reset_state(self) -> None:
        self.state = {}

    def set_groups(
        self, groups: Sequence[NamedGroup], model: Mapping[str, Array], facts: InferredFacts | None
    ) -> None:
        """Replace the groups by ones that set no argument. The rule's own take precedence."""
        engine, rule = self._engine, self._rule_hyperparameters
        by_glob = {_format_glob(index): group for index, group in enumerate(groups)}
        options = {glob: group.options for glob, group in by_glob.items() if group.options}
        hyperparameters = replace(
            rule,
            groups={**{glob: {} for glob in by_glob}, **rule.groups},
            predicates={**{g: GroupPredicate(x) for g, x in by_glob.items()}, **rule.predicates},
            group_options={**options, **rule.group_options},
        )
        with engine.lock:
            engine.model = engine.model or check_globs(model, rule, self.options, self._state)
            engine.resolver.module_facts = facts
            engine.specializations = LruList(engine.specializations.capacity)
            engine.set_hyperparameters(hyperparameters, self._state, recompiles=False)

    def set_group_values(self, changes: Mapping[str, Mapping[int, Any]]) -> None:
        """Set arguments by key and group index, or none if any raises. None is the default."""
        engine = self._engine
        with engine.lock:
            old = engine.hyperparameters
            groups = {glob: dict(values) for glob, values in old.groups.items()}
            for key, values in changes.items():
                for index, value in values.items():
                    overrides = groups[_format_glob(index)]
                    if overrides.pop(key, None) is not None:
                        self._warn_about_precedence(key)
                    if value is not None:
                        overrides[key] = validate_value(old.signature[key], value)
            new = old.replace_tables(old.values, groups)
            if any(engine.specializations):
                # The call also validates, so every key needs one.
                recompiles = True in [engine.needs_recompilation(new, key) for key in changes]
            else:
                new.check_requirements((glob,) for glob in new.groups)
                recompiles = False
            engine.set_hyperparameters(new, self._state, recompiles)

    def _warn_about_precedence(self, key: str) -> None:
        rule = self._rule_hyperparameters
        if glob := rule.find_overriding_glob(key, tuple(rule.groups)):
            warnings.warn(
                f"a change of `{rule.get_short_name(key)}` in `optimizer.param_groups` does not"
                f" apply to the rule's own group `{glob}`, which sets it; pass those parameters"
                " as a PyTorch parameter group",
                OptdslWarning,
                stacklevel=1,
            )


def draw_seed(hyperparameters: Hyperparameters, options: Options) -> int | None:
    """A rule that samples follows `torch.manual_seed`. Any other leaves the generator as it is."""
    if not calls_random_builtin(hyperparameters.definitions.values()):
        return None
    if options.seed is not None:
        return options.seed
    # Replicas must draw the same numbers, and their generators may have different seeds.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return 0 if is_distributed else int(torch.randint(2**62, (), device="cpu"))


def _format_glob(index: int) -> str:
    return f"param_groups[{index}]"
