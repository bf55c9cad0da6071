"""Maps standard optimizers and their arguments to the equivalents in MLX, PyTorch and optax."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.experiments.timing.harness import SkipCandidate
from optdsl.frontend.semantic.modules import find_library_definition
from optdsl.runtime.settings.hyperparameters import Hyperparameters

type Arguments = dict[str, Any]

_TUPLE_ARGUMENTS = {
    "betas": ("beta1", "beta2", "beta3"),
    "betas_1d": ("beta1_1d", "beta2_1d"),
    "nus": ("nu1", "nu2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "eps": ("eps1", "eps2"),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
}
_OPTAX_ARGUMENT_NAMES = {"lr": "learning_rate", "beta1": "b1", "beta2": "b2", "beta3": "b3"}


def pack_tuple_arguments(arguments: Mapping[str, Any]) -> Arguments:
    """Replace `beta1` and `beta2` by `betas`, and so on, as PyTorch's optimizers expect."""
    packed = dict(arguments)
    for tuple_name, names in _TUPLE_ARGUMENTS.items():
        if any(name in packed for name in names):
            has_two_betas = tuple_name == "betas" and "beta3" not in packed
            packed[tuple_name] = tuple(map(packed.pop, names[:2] if has_two_betas else names))
    return packed


def convert_optax_arguments(arguments: Mapping[str, Any]) -> Arguments:
    return {_OPTAX_ARGUMENT_NAMES.get(name, name): value for name, value in arguments.items()}


def _convert_mlx_arguments(arguments: Arguments) -> Arguments:
    return pack_tuple_arguments(
        {"learning_rate" if name == "lr" else name: value for name, value in arguments.items()}
    )


def _convert_mlx_adafactor_arguments(arguments: Arguments) -> Arguments:
    arguments["eps1"] **= 2
    arguments |= {"clip_threshold": arguments.pop("d"), "decay_rate": arguments.pop("beta2_decay")}
    return _convert_mlx_arguments(arguments)


def _convert_torch_muon_arguments(arguments: Arguments) -> Arguments:
    """`ns_coeffs` replaces `ns_a`, `ns_b` and `ns_c`. PyTorch has one row for all steps."""
    table = arguments.pop("ns_coeffs")
    if isinstance(table, str) or len(table) != 1:
        raise SkipCandidate("its Muon needs `ns_coeffs` with one row")
    return pack_tuple_arguments(arguments) | {"ns_coefficients": table[0]}


def _convert_optax_adafactor_arguments(arguments: Arguments) -> Arguments:
    converted = {
        "clipping_threshold": arguments.pop("d"),
        "decay_rate": -arguments.pop("beta2_decay"),
        "eps": arguments.pop("eps1") ** 2,
        "min_dim_size_to_factor": 1,
    }
    return convert_optax_arguments(converted | arguments)


def _convert_optax_rmsprop_arguments(arguments: Arguments) -> Arguments:
    converted = {"decay": arguments.pop("alpha"), "eps_in_sqrt": False}
    return convert_optax_arguments(converted | arguments)


@dataclass(frozen=True)
class BaselineOptimizer:
    """Another library's equivalent of a standard optimizer."""

    name: str
    convert_arguments: Callable[[Arguments], Arguments]
    required_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that must have these values. Any other that the baseline lacks must be falsy."""
    computes_in_bfloat16: bool = False
    """Whether it does so for any dtype of the weights."""
    has_naive_sum: bool = False
    """Whether its update depends on a naive float32 sum over a whole tensor."""

    def build_keywords(self, constructor: Callable[..., Any], arguments: Arguments) -> Arguments:
        """Raises `SkipCandidate` if `constructor` cannot express `arguments`."""
        required = self.required_arguments
        for name, expected in required.items():
            if arguments[name] != expected:
                raise SkipCandidate(
                    f"its {self.name} needs {name}={str(expected).lower()},"
                    f" not {str(arguments[name]).lower()}"
                )
        parameters = inspect.signature(constructor).parameters
        keywords = {name: value for name, value in required.items() if name in parameters}
        remaining = {name: value for name, value in arguments.items() if name not in required}
        for name, value in self.convert_arguments(remaining).items():
            if name in parameters:
                # In optax, None disables a term, whereas 0 still computes it and multiplies by 0.
                if value or parameters[name].default is not None:
                    keywords[name] = int(value) if name == "ns_steps" else value
            elif value:
                raise SkipCandidate(f"its {self.name} has no `{name}` argument")
        return keywords


def _define_optimizers(
    names: str,
    convert_arguments: Callable[[Arguments], Arguments],
    required_arguments: Mapping[str, Any] | None = None,
    **flags: bool,
) -> dict[str, BaselineOptimizer]:
    """An entry for each of the space-separated `names`, keyed by optdsl's name for it."""
    return {
        name.lower(): BaselineOptimizer(name, convert_arguments, required_arguments or {}, **flags)
        for name in names.split()
    }


_BIAS_CORRECTED = {"bias_correction": True}
_MUON_ARGUMENTS = {"blocks": 1, "ns_dtype": "float32"}
_MLX_MUON_ARGUMENTS = {
    **_MUON_ARGUMENTS,
    "ns_coeffs": ((3.4445, -4.775, 2.0315),),
    "weight_decay": 0,
    "ns_a": 3.4445,
    "ns_b": -4.775,
    "ns_c": 2.0315,
    "eps": 1e-7,
    "adjust_lr_fn": "original",
}

# docs/migrating.md explains the arguments that MLX requires.
MLX_OPTIMIZERS = {
    **_define_optimizers("RMSprop Adagrad AdaDelta Lion Adam AdamW", _convert_mlx_arguments),
    **_define_optimizers("SGD", _convert_mlx_arguments, {"dampening": 0}),
    **_define_optimizers("Adamax", _convert_mlx_arguments, {"bias_correction": False}),
    **_define_optimizers(
        "Adafactor",
        _convert_mlx_adafactor_arguments,
        {"lr": 0.01, "weight_decay": 0},
        has_naive_sum=True,
    ),
    **_define_optimizers("Muon", _convert_mlx_arguments, _MLX_MUON_ARGUMENTS),
}
TORCH_OPTIMIZERS = {
    **_define_optimizers(
        "SGD RMSprop Adagrad Adadelta NAdam RAdam Rprop ASGD Adafactor", pack_tuple_arguments
    ),
    **_define_optimizers("Adam AdamW Adamax", pack_tuple_arguments, _BIAS_CORRECTED),
    **_define_optimizers(
        "Muon", _convert_torch_muon_arguments, _MUON_ARGUMENTS, computes_in_bfloat16=True
    ),
}
OPTAX_OPTIMIZERS = {
    **_define_optimizers(
        "sgd adagrad adadelta radam lion lamb lars adabelief novograd sm3 fromage sign_sgd signum",
        convert_optax_arguments,
    ),
    **_define_optimizers("adam adamw adamax", convert_optax_arguments, _BIAS_CORRECTED),
    **_define_optimizers("rmsprop", _convert_optax_rmsprop_arguments),
    **_define_optimizers("adafactor", _convert_optax_adafactor_arguments, {"eps2": 1e-3}),
    **_define_optimizers("yogi", convert_optax_arguments, {"initial_accumulator_value": 1e-6}),
}


def get_standard_name(hyperparameters: Hyperparameters) -> str | None:
    """The rule's name if it is from the standard library. A user's rule may reuse such a name."""
    definition = hyperparameters.definitions[""]
    name = definition.declaration.name.text
    return name if definition is find_library_definition(name) else None


def read_arguments(optimizer: Optimizer) -> Arguments:
    """The rule's arguments, if baselines can express them. A baseline keeps its own state dtype."""
    hyperparameters, is_tied = optimizer.hyperparameters, optimizer.options.tied
    arguments = {name: hyperparameters.get_value(name) for name in hyperparameters.signature}
    for name, value in arguments.items():
        if callable(value):
            raise SkipCandidate(f"`{name}` is a schedule, and baselines are given constants only")
    if hyperparameters.groups or is_tied:
        raise SkipCandidate(f"`{'tied' if is_tied else 'param_groups'}` is not passed to baselines")
    return arguments
