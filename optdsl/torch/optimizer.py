"""`Optimizer`: an optimizer rule as a `torch.optim.Optimizer`."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from optdsl.api import optimizer as api
from optdsl.api.rules import Rule
from optdsl.compiler import Layout
from optdsl.compiler.rule_features import has_evaluate_statement
from optdsl.diagnostics.errors import Error
from optdsl.inspection.explain import Explanation
from optdsl.torch.binding import Binding
from optdsl.torch.checkpoints import HEADER_KEY, export_entry
from optdsl.torch.core import draw_seed
from optdsl.torch.files import load_state_file, save_state_file
from optdsl.torch.groups import Group
from optdsl.torch.modules import describe_module
from optdsl.torch.state_views import StateView

_GET_GRADIENT = attrgetter("grad")
_TRAINING_WEIGHTS = "(training-weights)"
"""Their label in a state dict. Hugging Face's `Trainer` saves one after `eval`."""


class Optimizer(torch.optim.Optimizer):
    """Updates `params`, a module or what PyTorch's optimizers take, with the optimizer `rule`.

    `module` gives the names, roles and batch axes when `params` is not the module itself.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        rule: api.Optimizer,
        *,
        module: nn.Module | None = None,
    ) -> None:
        _check_rule(rule)
        if isinstance(params, nn.Module):
            module, params = params if module is None else module, params.parameters()
        hyperparameters, options = rule.hyperparameters, rule.options
        options = replace(options, layout="torch") if options.layout == "mlx" else options
        description = None if module is None else describe_module(module)
        seed = draw_seed(hyperparameters, options)
        self._binding = Binding(hyperparameters, options, seed, description, {})
        self._is_evaluating = False
        self._training_weights: dict[str, Tensor] = {}
        """Those that `eval` has replaced."""
        self._is_constructed = False
        super().__init__(params, self._binding.schema.create_defaults())
        self._is_constructed = True
        self._synchronize_binding()

    def __getstate__(self) -> dict[str, Any]:
        binding = self._synchronize_binding()
        names = ("defaults", "param_groups", "_binding", "_is_evaluating", "_training_weights")
        return {name: getattr(self, name) for name in names} | {"state": binding.export_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {**state, "_binding": copy.copy(state["_binding"]), "_is_constructed": True}
        exported = attributes.pop("state")
        super().__setstate__(attributes)
        self._synchronize_binding().import_state(*exported)

    @property  # type: ignore[override]
    def state(self) -> StateView:
        """Each parameter's states by label. Assigning an empty mapping resets them."""
        return self._binding.state

    @state.setter
    def state(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        if states:
            self._binding.state.update(states)
        elif self._is_constructed:
            self._binding.state.clear()

    @property
    def metrics(self) -> dict[str, dict[str, Tensor]]:
        """For each `metric` of the rule, its latest value by parameter name."""
        metrics = self._binding.core.metrics
        return {key: {name: x.clone() for name, x in row.items()} for key, row in metrics.items()}

    @property
    def last_backend(self) -> str | None:
        """The backend that ran the latest step."""
        return self._binding.core.last_backend

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_constructed:
            # Otherwise the new parameters would count as replacements of those of a removed group.
            self._synchronize_binding()
        if isinstance(param_group, dict):
            self._binding.schema.normalize_group(param_group)
        super().add_param_group(param_group)
        if self._is_constructed:
            try:
                self._synchronize_binding()
            except Error:
                self.param_groups.pop()
                raise

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Update the parameters that have a gradient, and return the loss of `closure`.

        `inputs` are the rule's. That loss is the default of an input named `loss`.
        """
        # PyTorch's wrappers take as long as the update of a small model.
        is_observed = (
            torch.compiler.is_compiling()
            or torch.autograd.profiler._is_profiler_enabled
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        arguments = () if closure is None else (closure,)
        return (self._run_observed_step if is_observed else self._run_step)(*arguments, **inputs)

    step.hooked = True  # type: ignore[attr-defined]

    def _run_step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        if self._is_evaluating:
            raise Error("the model has the evaluation weights; call `optimizer.train()` first")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Error(
                "`step` cannot be captured in a CUDA graph, whose replays would not advance the"
                " counters; capture only the forward and backward passes"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        binding = self._synchronize_binding()
        core, model = binding.core, binding.model
        if loss is not None and "loss" in core.engine.declared_inputs:
            inputs.setdefault("loss", loss)
        gradients = _collect_gradients(model)
        core.run_step(model, gradients, inputs, partial(self._evaluate_model, closure))
        # The kernels write through pointers, which autograd does not notice.
        pairs = zip(model.values(), gradients.values(), strict=True)
        torch.autograd.graph.increment_version([x for x, grad in pairs if grad is not None])
        return loss

    _run_observed_step = _disable_dynamo(torch.optim.Optimizer.profile_hook_step(_run_step))

    def eval(self) -> None:
        """Put the weights of the rule's `evaluate` statement, if it has one, into the model."""
        binding = self._synchronize_binding()
        definitions = binding.core.hyperparameters.definitions.values()
        if has_evaluate_statement(definitions) and not self._is_evaluating:
            trained = {binding.names[x]: x for x in binding.state}
            weights = binding.core.evaluation_parameters(trained)
            self._training_weights = {name: x.detach().clone() for name, x in trained.items()}
            self._write_weights(weights)
            self._is_evaluating = True

    def train(self) -> None:
        """Undo `eval`. If a loaded state lacks the training weights, this computes them."""
        if self._is_evaluating:
            binding = self._synchronize_binding()
            trained = {binding.names[x]: x for x in binding.state}
            self._write_weights(self._training_weights or binding.core.training_parameters(trained))
            self._is_evaluating, self._training_weights = False, {}

    def explain(self) -> Explanation:
        """Return the stages, launches, memory traffic and state of a step."""
        binding = self._synchronize_binding()
        return binding.core.explain({n: x for n, x in binding.model.items() if x.requires_grad})

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, the tensors are the live ones. It has no other objects than plain data."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        binding = self._synchronize_binding()
        header, states = binding.export_state(self._is_evaluating)
        for name, weight in self._training_weights.items():
            states.setdefault(name, {})[_TRAINING_WEIGHTS] = weight
        indices = {name: index for index, name in enumerate(binding.list_names())}
        groups = [
            binding.schema.export_group(group)
            | {"params": [indices[binding.names[x]] for x in group["params"]]}
            for group in self.param_groups
        ]
        groups[0][HEADER_KEY] = header
        entries = {indices[name]: export_entry(state) for name, state in states.items()}
        result: dict[str, Any] = {"state": entries, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = result if (replaced := post_hook(self, result)) is None else replaced
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a result of `state_dict`, or of that of PyTorch's optimizer for the same algorithm.

        The tensors keep their dtypes. After an error, nothing has changed.
        """
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = state_dict if (x := pre_hook(self, state_dict)) is None else x
        saved_groups = _get_saved_groups(state_dict, self.param_groups)
        binding = copy.copy(self._synchronize_binding())
        groups = list(map(binding.schema.merge_group, self.param_groups, saved_groups))
        binding.synchronize_groups(groups)
        indices = (index for group in saved_groups for index in group["params"])
        names = dict(zip(indices, binding.list_names(), strict=True))
        for index in state_dict["state"].keys() - names.keys():
            raise Error(f"the state dict has a state for {index!r}, which none of its groups lists")
        states = {names[index]: dict(state) for index, state in state_dict["state"].items()}
        weights = {
            name: state.pop(_TRAINING_WEIGHTS).clone()
            for name, state in states.items()
            if _TRAINING_WEIGHTS in state
        }
        states = {name: state for name, state in states.items() if state}
        is_evaluating = False
        if HEADER_KEY in saved_groups[0]:
            is_evaluating = binding.import_state(saved_groups[0][HEADER_KEY], states)
        elif states:
            binding.core.import_state(state_dict, binding.model, names=binding.list_names())
        self._binding, self.param_groups = binding, groups
        self._is_evaluating, self._training_weights = is_evaluating, weights
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def save_state(self, path: str | os.PathLike[str], *, layout: Layout = "torch") -> None:
        """Write the file of `optdsl.Optimizer.save_state`, for a model that has `layout`."""
        save_state_file(self._synchronize_binding(), self.param_groups, path, layout)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Load a file that `save_state` has written in PyTorch or in MLX, by parameter name."""
        binding = copy.copy(self._synchronize_binding())
        changes = load_state_file(binding, self.param_groups, path)
        for group in self.param_groups:
            binding.schema.write_values(group, changes)
        self._binding, self._training_weights = binding, {}

    def _synchronize_binding(self) -> Binding:
        self._binding.synchronize_groups(self.param_groups)
        return self._binding

    def _evaluate_model(self, closure: Callable[[], Any] | None) -> tuple[Any, dict[str, Any]]:
        if closure is None:
            raise Error(
                f"`{self._binding.core.hyperparameters.name}` evaluates the model; call"
                " `step(closure)`, where `closure()` runs the backward pass and returns the loss"
            )
        self.zero_grad()
        # Inside `torch.autocast`, the model would use its cached casts of the previous weights.
        torch.clear_autocast_cache()
        with torch.enable_grad():
            return closure(), _collect_gradients(self._binding.model)

    def _write_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._binding.model[name].detach().copy_(weight)


def _collect_gradients(model: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    return dict(zip(model, map(_GET_GRADIENT, model.values()), strict=True))


def _check_rule(rule: object) -> None:
    if isinstance(rule, Rule) and rule.kind == "optimizer":
        raise Error(f"`rule` is the rule `{rule.name}`; call it, as in {rule.name}(lr=1e-3)")
    if not isinstance(rule, api.Optimizer):
        raise Error(
            f"`rule` has type {type(rule).__name__}; expected an optdsl optimizer, such as"
            " std.adamw(lr=1e-3)"
        )
    if rule.step > 0:
        raise Error("`rule` has already run; pass a new one, and load the state with `load_state`")
    if rule.options.shard is not None:
        raise Error("`rule` has the option `shard`, which is for MLX; use FSDP2 in PyTorch")


def _get_saved_groups(state_dict: Mapping[str, Any], groups: list[Group]) -> list[Group]:
    if missing_keys := sorted({"state", "param_groups"} - state_dict.keys()):
        raise Error(f"the state dict has no `{missing_keys[0]}`; expected a result of `state_dict`")
    saved_groups: list[Group] = state_dict["param_groups"]
    actual, expected = ([len(group["params"]) for group in x] for x in (saved_groups, groups))
    if actual != expected:
        raise Error(f"the state dict's parameter groups have sizes {actual}; expected {expected}")
    return saved_groups
