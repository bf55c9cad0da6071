"""`FusedOptimizer`, which replaces the per-parameter loop of an MLX optimizer by a rule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import mlx.optimizers as mlx_optimizers
from mlx.utils import tree_map, tree_map_with_path

from optdsl import compiler
from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import Rule, Rules
from optdsl.diagnostics.errors import Error, warn_once
from optdsl.mlx.optimizers.rule_runner import Leaf, RuleRunner
from optdsl.trees.tree_spec import Tree


class FusedOptimizer(mlx_optimizers.Optimizer):
    """The base of the classes that replace MLX's. It precedes MLX's class among their bases."""

    _mlx_class: ClassVar[type]
    _rule_name: ClassVar[str]

    def update(self, model: Any, gradients: Tree) -> None:
        """Apply the gradients to the parameters of `model`."""
        is_customized = not self._inherits_method("apply_gradients", FusedOptimizer)
        if is_customized or self._find_overridden_method():
            super().update(model, gradients)
        else:
            model.update(self._run_step(gradients, model, model.update))

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """Return the updated parameters, in a tree with the structure of `gradients`."""
        if self._find_overridden_method():
            return super().apply_gradients(gradients, parameters)
        return self._run_step(gradients, parameters, None)

    def get_rule_call(self) -> tuple[Rule, dict[str, Any]]:
        """Return the rule with this optimizer's formula, and its current arguments."""
        if name := self._find_overridden_method():
            raise Error(f"`{type(self).__name__}` overrides `{name}`, so no rule has its formula")
        rate = self._schedulers.get("learning_rate") or self._get_rate()
        return _load_rules()[self._rule_name], {"lr": rate, **self._get_arguments()}

    def create_optimizer(self, **options: Any) -> Optimizer:
        """Return a new `optdsl.Optimizer` with this formula, these arguments and `options`."""
        rule, arguments = self.get_rule_call()
        optimizer: Optimizer = rule(**arguments, **options)
        return optimizer

    @property
    def last_backend(self) -> str | None:
        """The backend that ran the latest fused update."""
        return self._runner.last_backend

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    @functools.cached_property
    def _runner(self) -> RuleRunner:
        return RuleRunner(_load_rules()[self._rule_name].definition)

    def _get_arguments(self) -> dict[str, Any]:
        """Return the rule's arguments other than `lr`."""
        raise NotImplementedError

    def _get_rate(self) -> Any:
        return self.learning_rate

    def _read_attributes(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _find_overridden_method(self) -> str | None:
        """Return a method of MLX's formula that a subclass or an attribute has replaced."""
        names = _list_formula_methods(self._mlx_class)
        return next((x for x in names if not self._inherits_method(x, self._mlx_class)), None)

    def _inherits_method(self, name: str, base: type) -> bool:
        return getattr(getattr(self, name), "__func__", None) is getattr(base, name)

    def _run_step(
        self, gradients: Tree, parameters: Tree, update_model: Callable[[Tree], object] | None
    ) -> Tree:
        """With `update_model`, an eager step can reuse the buffers of the old parameters."""
        if not self._initialized:
            self.init(gradients)
        completed_steps = self.step
        for name, scheduler in self._schedulers.items():
            self.state[name] = scheduler(completed_steps)
        self.state["step"] = completed_steps + 1
        leaves: list[Leaf] = []

        def append_leaf(*fields: Any) -> int:
            leaves.append(Leaf(*fields))
            return len(leaves) - 1

        indices = tree_map_with_path(append_leaf, gradients, parameters, self.state)
        if not leaves:
            return indices

        def build_tree(arrays: Sequence[mx.array]) -> Tree:
            return tree_map(arrays.__getitem__, indices)

        try:
            step = self._runner.prepare_step(leaves, self._get_arguments(), self._get_rate())
        except Error as error:
            # MLX accepts more than a rule does, such as complex weights, or raises its own error.
            results = [self.apply_single(x.gradient, x.parameter, x.entry) for x in leaves]
            name = type(self).__name__
            warn_once(f"mlx.{name}", f"`{name}` runs MLX's unfused update, because {error}")
            return build_tree(results)
        leaves.clear()  # A buffer that it refers to cannot be reused.
        assign_to_model = update_model and (lambda arrays: update_model(build_tree(arrays)))
        return build_tree(self._runner.run_step(step, completed_steps, assign_to_model))


@functools.cache
def _list_formula_methods(mlx_class: type) -> list[str]:
    """Return `init_single`, `apply_single` and the helpers that they call."""
    names = [name for name in dir(mlx_class) if not hasattr(mlx_optimizers.Optimizer, name)]
    helpers = [name for name in names if inspect.isfunction(getattr(mlx_class, name))]
    return ["init_single", "apply_single", *helpers]


@functools.cache
def _load_rules() -> Rules:
    return Rules(compiler.load_file(Path(__file__).with_name("rules.opt")))
