"""Which states and settings of MLX's and PyTorch's optimizers are those of our rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

type SourceSettings = Mapping[str, Any]
type Conversion = Callable[[np.ndarray, Mapping[str, np.ndarray], SourceSettings], np.ndarray]
"""Takes the source's array, all arrays of that parameter, and the source's settings."""


@dataclass(frozen=True, eq=False)
class StateMapping:
    classes: tuple[str, ...]
    """The source's classes."""
    rules: tuple[str, ...]
    states: Mapping[str, str]
    """The source's key for each state, by the last component of its label."""
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    non_negative_keys: tuple[str, ...] = ()
    """A saved MLX state does not name its class, but these tell squares from momentum."""
    redundant_keys: tuple[str, ...] = ()
    """The source's arrays that the rule can compute from the others."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The source's name of each argument that it names differently. `betas.0` is an item."""
    argument_prefix: str = ""
    """That of the rule's arguments for these parameters."""
    caveats: Mapping[str, Callable[[SourceSettings], object]] = field(default_factory=dict)
    """Differences between the formulas, each with the settings under which it matters."""


FIXED_ARGUMENTS = ("dampening", "maximize")
"""They give the scale or the sign of a state, so a difference is an error."""
_BETAS = {"beta1": "betas.0", "beta2": "betas.1"}


def _list_adam_mappings(base: StateMapping) -> list[StateMapping]:
    def has_decay(settings: SourceSettings, is_decoupled: bool) -> bool:
        is_same_kind = settings.get("decoupled_weight_decay") == is_decoupled
        return is_same_kind and bool(settings.get("weight_decay"))

    coupled = {"its weight decay is added to the gradient": lambda x: has_decay(x, False)}
    decoupled = {"its weight decay is decoupled": lambda x: has_decay(x, True)}
    return [
        replace(base, rules=("adam",), caveats=decoupled),
        replace(base, rules=("adamw", "mlx_adam"), caveats=coupled),
        replace(base, rules=("muon_adamw",), caveats=coupled, argument_prefix="adam_"),
    ]


_MLX_MOMENTS = StateMapping(
    ("Adam", "AdamW"), (), {"m": "m", "v": "v"}, non_negative_keys=("v",), settings=_BETAS
)
_MLX_FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col")
_MLX_MAPPINGS = [
    StateMapping(("SGD",), ("sgd", "mlx_sgd"), {"velocity": "v", "v": "v"}),
    StateMapping(("RMSprop",), ("rmsprop", "mlx_rmsprop"), {"v": "v"}, non_negative_keys=("v",)),
    StateMapping(
        ("Adagrad",),
        ("adagrad", "mlx_adagrad"),
        {"squares": "v", "v": "v"},
        non_negative_keys=("v",),
    ),
    StateMapping(("AdaDelta",), ("adadelta", "mlx_adadelta"), {"u": "u", "v": "v"}),
    *_list_adam_mappings(_MLX_MOMENTS),
    replace(_MLX_MOMENTS, classes=("Adamax",), rules=("mlx_adamax",)),
    replace(
        _MLX_MOMENTS,
        classes=("Adamax",),
        rules=("adamax",),
        states={"m": "m", "u": "v"},
        conversions={"u": lambda v, _, settings: v + settings.get("eps", 1e-8)},
    ),
    StateMapping(("Lion",), ("lion", "mlx_lion"), {"m": "m"}, settings=_BETAS),
    StateMapping(
        ("Adafactor",),
        ("adafactor",),
        {"row": "exp_avg_sq_row", "column": "exp_avg_sq_col", "v": "exp_avg_sq"},
        {"row": lambda x, *_: x[..., None], "column": lambda x, *_: x[..., None, :]},
        redundant_keys=_MLX_FACTORS,
        settings={"beta2_decay": "decay_rate", "d": "clip_threshold", "eps2": "eps.1"},
        caveats={
            "it has scale_parameter=False": lambda x: not x.get("scale_parameter", True),
            "it multiplies its weight decay by the relative step": lambda x: x.get("weight_decay"),
        },
    ),
    StateMapping(
        ("Adafactor",),
        ("mlx_adafactor",),
        {key: key for key in (*_MLX_FACTORS, "exp_avg_sq", "exp_avg")},
        settings={"eps1": "eps.0", "eps2": "eps.1"},
    ),
    StateMapping(("Muon",), ("mlx_muon",), {"v": "v"}),
    StateMapping(
        ("Muon",),
        ("muon", "muon_adamw"),
        {"m": "v"},
        caveats={"its weight decay is added to the gradient": lambda x: x.get("weight_decay")},
    ),
]

_TORCH_MOMENTS = StateMapping(
    ("Adam",),
    (),
    {
        "m": "exp_avg",
        "v": "exp_avg_sq",
        "v_max": "max_exp_avg_sq",
        "u": "exp_inf",
        "mu_product": "mu_product",
    },
    settings=_BETAS,
)
_TORCH_MAPPINGS = [
    StateMapping(("SGD",), ("sgd",), {"velocity": "momentum_buffer"}),
    *_list_adam_mappings(_TORCH_MOMENTS),
    *(
        replace(_TORCH_MOMENTS, classes=(name,), rules=(name.lower(),))
        for name in ("Adamax", "NAdam", "RAdam", "SparseAdam")
    ),
    StateMapping(("Adagrad",), ("adagrad",), {"squares": "sum"}),
    StateMapping(("Adadelta",), ("adadelta",), {"u": "acc_delta", "v": "square_avg"}),
    StateMapping(
        ("RMSprop",),
        ("rmsprop",),
        {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"},
        {"v": lambda v, arrays, _: np.maximum(v - arrays.get("grad_avg", 0) ** 2, 0)},
    ),
    StateMapping(
        ("Rprop",),
        ("rprop",),
        {"gain": "step_size", "direction": "prev"},
        {"gain": lambda x, _, settings: x / settings["lr"], "direction": lambda x, *_: np.sign(x)},
        settings={
            "eta_minus": "etas.0",
            "eta_plus": "etas.1",
            "step_size_min": "step_sizes.0",
            "step_size_max": "step_sizes.1",
        },
    ),
    StateMapping(("ASGD",), ("asgd",), {"average": "ax"}, redundant_keys=("eta", "mu")),
    StateMapping(
        ("Adafactor",),
        ("adafactor",),
        {"row": "row_var", "column": "col_var", "v": "variance"},
        redundant_keys=("row_var", "col_var"),
        settings={"eps1": "eps.0", "eps2": "eps.1"},
    ),
    StateMapping(
        ("Muon",),
        ("muon", "muon_adamw"),
        {"m": "momentum_buffer"},
        settings={f"ns_{name}": f"ns_coefficients.{index}" for index, name in enumerate("abc")},
    ),
]
MAPPINGS = {"MLX": _MLX_MAPPINGS, "PyTorch": _TORCH_MAPPINGS}

TORCH_CLASSES = {
    "exp_inf": "Adamax",
    "amsgrad": "Adam",
    "momentum_decay": "NAdam",
    "decoupled_weight_decay": "RAdam",
    "dampening": "SGD",
    "ns_coefficients": "Muon",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "acc_delta": "Adadelta",
    "lambd": "ASGD",
    "etas": "Rprop",
    "beta2_decay": "Adafactor",
    "max_iter": "LBFGS",
    "weight_decay": "unknown",
    "betas": "SparseAdam",
}
"""A state dict does not name its class. The first of these settings or states that it has does."""
