"""The arguments that other libraries name or order differently from the standard rules."""

RENAMED_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "betas": ("beta1", "beta2"),
    **{f"{stem}{index}": (f"beta{index}",) for stem in "bβ" for index in "123"},
    **dict.fromkeys(("learning_rate", "max_learning_rate"), ("lr",)),
    "epsilon": ("eps",),
    "wd": ("weight_decay",),
    "lambda": ("lambd",),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "min_step_size": ("step_size_min",),
    "max_step_size": ("step_size_max",),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
    **dict.fromkeys(("decay_steps", "total_steps", "transition_steps", "T_max"), ("steps",)),
    "dim": ("axis",),
}
"""A row applies to any rule or function that has all of the arguments on the right."""

_BACKEND_HINT = "remove it: the option `backend` chooses how a rule runs"
_GAIN_HINT = "for PyTorch's negative slope `a`, pass `gain=sqrt(2 / (1 + a**2))`"
_SCHEDULE_START_HINTS = dict.fromkeys(("init", "init_value"), "use `start`")

RULE_ARGUMENT_HINTS: dict[str, dict[str, str]] = {
    "adam": {"decoupled_weight_decay": "`adamw` has decoupled weight decay"},
    "adafactor": {
        **dict.fromkeys(("clip_threshold", "clipping_threshold"), "use `d`"),
        "decay_rate": "use `beta2_decay`, which is negative",
        "eps": "use `eps1` and `eps2`; `eps1` is the square root of MLX's `eps[0]`",
    },
    "rmsprop": {"decay": "use `alpha`"},
    "step_decay": {**_SCHEDULE_START_HINTS, "decay_rate": "use `gamma`"},
    "exponential": {**_SCHEDULE_START_HINTS, "decay_rate": "use `gamma`"},
    "linear": _SCHEDULE_START_HINTS,
    "polynomial": _SCHEDULE_START_HINTS,
    "cosine": {"init": "use `peak`", **dict.fromkeys(("end", "eta_min"), "use `floor`")},
    "random_uniform": {"low": "use `a`", "high": "use `b`"},
    "kaiming_normal": {"a": _GAIN_HINT},
    "kaiming_uniform": {"a": _GAIN_HINT},
}
"""By standard rule, the hints for arguments that have this meaning only in that rule."""

UNSUPPORTED_ARGUMENT_HINTS = {
    **dict.fromkeys(("foreach", "fused", "capturable"), _BACKEND_HINT),
    **dict.fromkeys(("keepdim", "keepdims"), "remove it: a reduced axis is kept, with length 1"),
}

AMBIGUOUS_POSITIONS: dict[str, tuple[int, str]] = {
    "sgd": (2, "MLX's `SGD` has `weight_decay`"),
    "muon": (1, "MLX's `Muon` has `momentum`"),
    "adagrad": (1, "MLX's `Adagrad` has `eps`"),
    "adadelta": (4, "PyTorch's `Adadelta` has `foreach`"),
    "asgd": (5, "PyTorch's `ASGD` has `foreach`"),
    "rmsprop": (6, "PyTorch's `RMSprop` has `capturable`"),
    "lbfgs": (1, "PyTorch's `LBFGS` has `max_iter`"),
    "kaiming_normal": (0, "PyTorch's `kaiming_normal_` has the negative slope `a`"),
    "kaiming_uniform": (0, "PyTorch's `kaiming_uniform_` has the negative slope `a`"),
}
"""By standard rule, the first index at which its namesake takes another argument, with values that
are valid for both. Neither a type check nor a `require` can tell those calls apart."""
