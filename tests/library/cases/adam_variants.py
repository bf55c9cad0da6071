"""Variants of Adam that need only one tensor at a time."""

import functools

from tests.library.declarations import RuleTraits, make_cases
from tests.library.peers import optax_peer, pytorch_optimizer_peer
from tests.library.problem import DecayingSchedule
from tests.library.references import adam_variants as adjusted

make_small_cases = functools.partial(make_cases, parameter_names=("vector", "tall"))
PEER = pytorch_optimizer_peer()
COMMON = {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.1}
ADAM = COMMON | {"eps": 1e-2}
L2, DECOUPLED = {"weight_decouple": False}, {"weight_decouple": True}
AMSGRAD = {"ams_bound": True}
SCHEDULED = {"lr": DecayingSchedule(0.1)}
SINGLE_BETA = {"lr": 0.05, "beta": 0.8, "weight_decay": 0.2, "eps": 1e-2}

CASES = [
    *make_small_cases("acprop", adjusted.ACPROP, ADAM | {"eps_root": 1e-2}),
    *make_small_cases(
        "adabound",
        PEER,
        ADAM | AMSGRAD | L2 | {"final_lr": 0.05, "gamma": 0.2},
        ADAM | SCHEDULED | {"final_lr": 0.5, "gamma": 0.2},
    ),
    *make_small_cases(
        "adagc",
        PEER,
        ADAM
        | {"weight_decay": 0.2, "beta": 0.7, "lambda_abs": 2, "lambda_rel": 1.2}
        | {"warmup_steps": 4},
        {"lr": 0.05, "warmup_steps": 0},
    ),
    *make_small_cases(
        "adamc",
        adjusted.ADAMC,
        ADAM | SCHEDULED,
        ADAM | SCHEDULED | AMSGRAD | {"max_lr": 0.2},
        COMMON | SCHEDULED | {"normalized": False},
    ),
    *make_small_cases(
        "adamg", PEER, ADAM | DECOUPLED | {"lr": 0.4, "beta3": 0.7, "p": 0.3, "q": 0.4}
    ),
    *make_small_cases(
        "adamod", PEER, ADAM | L2 | {"beta3": 0.8}, COMMON | SCHEDULED | {"beta3": 0.8}
    ),
    *make_small_cases("adanorm", PEER, ADAM | AMSGRAD | L2 | {"r": 0.7}),
    *make_small_cases("adapnm", PEER, ADAM | L2 | {"beta3": 0.5, "ams_bound": False}, ADAM),
    *make_small_cases("adasmooth", PEER, ADAM),
    *make_small_cases("adatam", adjusted.ADATAM, ADAM | L2 | {"lr": 0.02, "decay_rate": 0.6}),
    *make_small_cases("aida", PEER, ADAM | DECOUPLED | {"k": 3, "xi": 1e-2}),
    *make_small_cases("ano", PEER, ADAM | L2, {"lr": 0.05, "logarithmic_schedule": True}),
    *make_small_cases(
        "apollodqn",
        PEER,
        {"lr": 2e-3, "init_lr": 1e-3, "warmup_steps": 5, "beta": 0.8, "weight_decay": 0.1},
        *(
            SINGLE_BETA
            | {"lr": 0.2, "warmup_steps": 3, "rebound": "belief", "weight_decay_type": decay_type}
            for decay_type in ("decoupled", "stable")
        ),
    ),
    *make_small_cases(
        "bcos",
        adjusted.BCOS,
        SINGLE_BETA | L2 | {"simple_cond": True, "beta2": 0.7},
        {"lr": 0.05, "simple_cond": True},
        {"lr": 0.05, "mode": "g"},
        {"lr": 0.05, "mode": "m", "beta2": 0.7},
    ),
    *make_small_cases("dualadam", PEER, ADAM | DECOUPLED | {"switch_rate": 0.125}),
    *make_small_cases("exadam", PEER, ADAM | L2),
    *make_small_cases(
        "fadam", PEER, ADAM | {"weight_decay": 0.2, "clip": 0.7, "p": 0.4, "eps_2": 0.02}
    ),
    *make_small_cases("focus", adjusted.FOCUS, COMMON | {"gamma": 0.3}),
    *make_small_cases("grams", PEER, ADAM),
    *make_small_cases(
        "grokfastadamw",
        adjusted.GROKFAST,
        COMMON | {"eps": 0.5, "grokfast_alpha": 0.7, "grokfast_lamb": 1, "grokfast_after_step": 3},
        {"lr": 0.05, "normalize_lr": False},
    ),
    *make_small_cases("msvag", PEER, {"lr": 0.1, "beta": 0.7}),
    *make_small_cases(
        "optimistic_adam",
        optax_peer("optimistic_adam_v2", fixed={"lr": 1e-3}),
        {"lr": 0.05, "alpha": 0.8, "beta": 0.5, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2}
        | {"eps_root": 1e-2, "nesterov": False},
    ),
    *make_small_cases(
        "padam", adjusted.PADAM, ADAM | DECOUPLED | {"partial": 0.125, "ams_bound": False}
    ),
    *make_small_cases(
        "ranger",
        adjusted.RANGER,
        ADAM | L2 | {"alpha": 0.7, "k": 3, "gc_conv_only": True},
        COMMON | {"use_gc": False},
        parameter_names=("vector", "tall", "kernel"),
    ),
    *make_small_cases(
        "signlaprop", adjusted.make_heavyball_peer("SignLaProp"), COMMON | {"eps": 0.3}
    ),
    *make_small_cases(
        "simplifiedademamix",
        adjusted.SIMPLIFIED_ADEMAMIX,
        ADAM | {"lr": 0.01, "alpha": 2, "beta1_warmup": 10, "min_beta1": 0.5},
    ),
    *make_small_cases(
        "stablespam",
        PEER,
        ADAM
        | {"gamma1": 0.6, "gamma2": 0.8, "theta": 0.7, "update_proj_gap": 6}
        | {"t_max": 12, "eta_min": 0.3},
    ),
    *make_small_cases(
        "unscaledadamw", adjusted.make_heavyball_peer("UnscaledAdamW"), COMMON | {"eps": 0.3}
    ),
    *make_small_cases(
        "vsgd",
        PEER,
        L2
        | {"lr": 0.05, "ghattg": 5, "ps": 1e-3, "tau1": 0.6, "tau2": 0.7}
        | {"weight_decay": 0.1, "eps": 1e-2},
    ),
]

L2_PENALTY = {"infinite_weight_with_decay": "Its decay is an L2 penalty by default."}
TRAITS = {
    **dict.fromkeys(
        ["adasmooth", "apollodqn", "dualadam", "padam"], RuleTraits(exemptions=L2_PENALTY)
    ),
    "adamg": RuleTraits(convergence_arguments={"p": 2, "beta1": 0.7}, exemptions=L2_PENALTY),
    # Centralized gradients cannot change the mean of a row.
    "ranger": RuleTraits(convergence_arguments={"lr": 0.5, "beta1": 0.7, "use_gc": False}),
    "simplifiedademamix": RuleTraits(convergence_arguments={"lr": 0.02, "beta1": 0.8}),
    "vsgd": RuleTraits(convergence_arguments={"lr": 0.03, "ghattg": 3}),
    "optimistic_adam": RuleTraits(unbounded_arguments=("beta",)),
    "aida": RuleTraits(constant_arguments=("k",), exemptions=L2_PENALTY),
    "ano": RuleTraits(exemptions={"zero_assignment": "A `beta2` below 0.5 can make `v` negative."}),
    "fadam": RuleTraits(exemptions={"infinite_weight_with_decay": "It clips the decay's RMS."}),
    "focus": RuleTraits(
        exemptions={"infinite_weight_with_decay": "It decays by the weights' average."}
    ),
}
