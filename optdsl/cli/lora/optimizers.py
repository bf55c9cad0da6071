"""Builds the optimizer of a run: one of mlx-lm's five, or any rule."""

import inspect
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import Rule, std
from optdsl.cli import output
from optdsl.cli.lora.arguments import DEFAULTS, MLX_OPTIMIZER_NAMES
from optdsl.cli.options import OptionAssignment
from optdsl.cli.rule_call import parse_rule_call
from optdsl.cli.value_parser import parse_assignments, parse_value
from optdsl.compiler import list_declared_inputs, list_defaulted_inputs
from optdsl.compiler.rule_features import evaluates_model
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.integrations.lora.model import flatten_weights
from optdsl.integrations.lora.step import INPUT_NAMES
from optdsl.integrations.lora.upstream import lm_tuner, mx
from optdsl.mlx import optimizers as mlx_optimizers
from optdsl.runtime.settings.options import list_option_names
from optdsl.runtime.settings.values import normalize_argument_name

_SCHEDULE_KEYS = ("name", "arguments", "warmup", "warmup_init")


class OptimizerFactory:
    """Reads the rule once. It is instantiated before the model loads, and again for its dtypes."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self._settings, self._call = settings, None
        self._name = settings.optimizer.strip().lower()
        if self._name not in MLX_OPTIMIZER_NAMES:
            self._call = parse_rule_call(settings.optimizer, None)
            self._name, kind = self._call.rule.name, self._call.rule.kind
            if kind != "optimizer":
                raise Error(f"`optimizer` is the {kind} `{self._name}`; expected an optimizer")
        self._arguments = self._collect_arguments()

    def create_optimizer(self, model: Any = None) -> Optimizer:
        """Without `model`, the result only serves to validate the settings and a saved state."""
        options: dict[str, Any] = {"seed": self._settings.seed}
        optimizer = self._instantiate_rule(options)
        self._check_rule(optimizer)
        if model is None:
            return optimizer
        weights = flatten_weights(model.trainable_parameters()).values()
        # MLX's state has the dtype of the weights.
        if optimizer.options.state_dtype == "float32" and any(x.itemsize == 2 for x in weights):
            options["state_dtype"] = "bfloat16"
        if self._settings.shard_state:
            options["shard"] = mx.distributed.init()
        return self._instantiate_rule(options)

    def _collect_arguments(self) -> dict[str, Any]:
        """Return the learning rate, `optimizer_config` and `set`. Later ones take precedence."""
        settings, arguments = self._settings, dict[str, Any]()
        for name, config in settings.optimizer_config.items():
            if not isinstance(config, dict | None):
                raise Error(
                    f"`optimizer_config.{name}` is {config!r:.100}; expected a mapping of arguments"
                    f" under each optimizer's name, as in {self._name}: {{{name}: ...}}"
                )
            # A file for mlx-lm may configure all of its optimizers, and select one.
            is_alternative = name in MLX_OPTIMIZER_NAMES and not self._call
            if config and name != self._name and not is_alternative:
                output.print_warning(
                    f"`optimizer_config.{name}` has no effect: the optimizer is `{self._name}`, so"
                    f" its arguments belong in `optimizer_config.{self._name}`"
                )
        # MLX's optimizers resolve calls in the standard library.
        rule = self._call.rule if self._call else std.sgd
        for values in (settings.optimizer_config.get(self._name) or {}, settings.set):
            arguments |= _parse_arguments(values, rule)
        if settings.lr_schedule or settings.learning_rate is not None:
            if "lr" in arguments:
                output.print_warning("`lr` overrides `learning_rate` and `lr_schedule`")
            elif settings.lr_schedule:
                arguments["lr"] = _build_schedule(settings.lr_schedule)
            else:
                arguments["lr"] = settings.learning_rate
        is_mlx_adafactor = self._name == "adafactor" and not self._call
        if is_mlx_adafactor and "lr" in arguments and arguments.get("relative_step", True):
            output.print_warning(
                "MLX's `Adafactor` ignores the learning rate unless `relative_step` is false; pass"
                " --set relative_step=false"
            )
        for name in sorted(arguments.keys() & self._call.explicit_names) if self._call else ():
            output.print_warning(
                f"`{name}` in the call `{settings.optimizer}` overrides the other settings of it"
            )
        return arguments

    def _instantiate_rule(self, options: Mapping[str, Any]) -> Optimizer:
        arguments = {**options, **self._arguments}
        if self._call:
            optimizer: Optimizer = self._call.build_instance(**arguments)
            return optimizer
        return _create_mlx_optimizer(self._name, {"lr": DEFAULTS["learning_rate"]} | arguments)

    def _check_rule(self, optimizer: Optimizer) -> None:
        name = optimizer.hyperparameters.name
        definitions = list(optimizer.hyperparameters.definitions.values())
        required_inputs = list_declared_inputs(definitions) - list_defaulted_inputs(definitions)
        for input_name in sorted(required_inputs - set(INPUT_NAMES)):
            raise Error(
                f"`{name}` needs the input `{input_name}`, but `optdsl lora` supplies only"
                " `loss`, `hessian` and a closure"
            )
        if self._settings.max_grad_norm and evaluates_model(definitions):
            raise Error(
                f"`max_grad_norm` would not clip the gradients that `{name}` evaluates itself; put"
                " `clipped` around the rule that should clip, as in sam(clipped(adamw()))"
            )


def _parse_arguments(values: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """A string is parsed as a value of `--set` is, also inside a mapping."""

    def parse_nested(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: parse_nested(item) for key, item in value.items()}
        is_text = isinstance(value, str) and value
        return parse_value(value, rule.definition.module) if is_text else value

    arguments: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, str) and value:
            arguments |= parse_assignments(rule, [OptionAssignment(name, value)])
        else:
            arguments[normalize_argument_name(name)] = parse_nested(value)
    return arguments


def _build_schedule(config: dict[str, Any]) -> Any:
    for key in config.keys() - set(_SCHEDULE_KEYS):
        raise make_unknown_name_error(f"`lr_schedule` has no key `{key}`", key, _SCHEDULE_KEYS)
    functions = dict(inspect.getmembers(lm_tuner.opt.schedulers, inspect.isfunction))
    if not isinstance(name := config.get("name"), str) or name not in functions:
        raise make_unknown_name_error(f"`lr_schedule.name` cannot be {name!r}", name, functions)
    try:
        schedule = lm_tuner.build_schedule(config)
        if not math.isfinite(initial_value := float(schedule(mx.array(0)))):
            raise ValueError(f"its first value is {initial_value}")
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        parameters = ", ".join(inspect.signature(functions[name]).parameters)
        raise Error(
            f"`lr_schedule` is {config}; expected `arguments: [{parameters}]` and an integer"
            f" `warmup`: {error}"
        ) from None
    return schedule


def _create_mlx_optimizer(name: str, arguments: dict[str, Any]) -> Optimizer:
    """`arguments` are those of MLX's class, and optdsl's options."""
    classes = {key.lower(): value for key, value in vars(mlx_optimizers).items()}
    parameters = inspect.signature(optimizer_class := classes[name]).parameters
    option_names = list_option_names("optimizer")
    options = {key: arguments.pop(key) for key in option_names if key in arguments}
    arguments["learning_rate"] = arguments.pop("lr")
    for key in sorted(arguments.keys() - parameters.keys()):
        message = f"MLX's `{optimizer_class.__name__}` has no argument `{key}`"
        raise make_unknown_name_error(message, key, [*parameters, *option_names])
    try:
        optimizer: Optimizer = optimizer_class(**arguments).create_optimizer(**options)
    except (LookupError, TypeError, ValueError) as error:
        raise Error(f"MLX's `{optimizer_class.__name__}` rejects {arguments}: {error}") from None
    return optimizer
