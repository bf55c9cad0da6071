"""Variants of SGD, of Adagrad and of RMSprop."""

from types import SimpleNamespace

from tests.library.cases.adam_variants import (
    DECOUPLED,
    L2,
    L2_PENALTY,
    PEER,
    SCHEDULED,
    make_small_cases,
)
from tests.library.declarations import RuleTraits, make_cases
from tests.library.peers import optax_peer, pytorch_optimizer_peer, timm_peer
from tests.library.problem import ComparisonCase
from tests.library.references import sgd_and_factored as adjusted

DECAY = {"lr": 0.05, "weight_decay": 0.1}
MOMENTUM = DECAY | {"momentum": 0.7}
NESTEROV, DAMPED = {"nesterov": True}, {"dampening": 0.3}
COMPRESSION = {"compression_decay": 0.8, "compression_top_k": 2, "compression_chunk": 4}
DEMO_PEER = pytorch_optimizer_peer(fixed={"process_group": SimpleNamespace(size=lambda: 1)})
SEEDED = {"seed": 0}
NOISE = {"zero_fixed_point": "It adds noise."}

CASES = [
    *make_small_cases(
        "a2grad", PEER, {"beta": 0.5, "lips": 4, "rho": 0.8, "variant": "exp"}, {"variant": "inc"}
    ),
    *make_small_cases("accsgd", PEER, DECAY | {"kappa": 20, "xi": 3, "constant": 0.6}),
    *make_small_cases("aggmo", PEER, DECAY | DECOUPLED | {"betas": (0.5, 0.8)}),
    # A block of odd length has zeros in its basis, where the step is a rounding error's sign.
    *make_cases("demo", DEMO_PEER, DECAY | COMPRESSION, shapes={"weight": (8, 10)}),
    ComparisonCase("demo", COMPRESSION, DEMO_PEER, shapes={"bias": (8,)}),
    *make_small_cases(
        "dpsgd",
        adjusted.DPSGD,
        {"lr": 0.1, "l2_norm_clip": 3, "noise_multiplier": 0.2, "batch_size": 3, "momentum": 0.7}
        | NESTEROV,
        options=SEEDED,
    ),
    *make_small_cases(
        "ftrl",
        adjusted.FTRL,
        {"lr": 0.2, "lr_power": -0.4, "beta": 0.5, "lambda_1": 1.5, "lambda_2": 0.3},
    ),
    *make_small_cases(
        "gravity", adjusted.GRAVITY, {"lr": 0.1, "alpha": 0.05, "beta": 0.7}, options=SEEDED
    ),
    *make_small_cases(
        "kate",
        pytorch_optimizer_peer(fixed={"eps": 1e-4}),
        DECAY | L2 | {"delta": 0.3, "eps": 0.01},
    ),
    *make_small_cases(
        "larc",
        timm_peer(fixed={"trust_clip": True, "always_adapt": True}),
        MOMENTUM | DAMPED | {"trust_coeff": 0.05, "eps": 0.1},
        MOMENTUM | NESTEROV | {"trust_coeff": 0.1},
    ),
    *make_small_cases("nero", PEER, {"lr": 0.05, "beta": 0.8, "eps": 0.01}, {"constraints": False}),
    *make_small_cases(
        "noisy_sgd", adjusted.NOISY_SGD, {"lr": 0.1, "eta": 0.3, "gamma": 0.8}, options=SEEDED
    ),
    *make_small_cases(
        "optimistic_gd",
        optax_peer("optimistic_gradient_descent", fixed={"lr": 1e-3}),
        {"lr": 0.1, "alpha": 0.7, "beta": 0.4},
    ),
    *make_small_cases(
        "pid", PEER, MOMENTUM | DAMPED | DECOUPLED | {"derivative": 2, "integral": 0.5}
    ),
    *make_small_cases("pnm", PEER, DECAY | L2 | {"beta1": 0.8, "beta2": 0.6}),
    *make_small_cases("qhm", PEER, MOMENTUM | DECOUPLED | {"nu": 0.6}),
    *make_small_cases(
        "rmsproptf",
        timm_peer(),
        MOMENTUM | SCHEDULED | {"alpha": 0.8, "eps": 0.01, "centered": True},
        MOMENTUM | SCHEDULED | {"decoupled_decay": True, "lr_in_momentum": False},
    ),
    *make_cases(
        "rose",
        PEER,
        DECAY | DECOUPLED | {"wd_schedule": 0.5, "centralize": False},
        parameter_names=("tall",),
    ),
    ComparisonCase("rose", DECAY | {"stabilize": False}, PEER),
    # With this `delta`, some steps project by row, some by tensor, and some not at all.
    *make_small_cases(
        "sgdp", PEER, MOMENTUM | DAMPED | NESTEROV | {"delta": 1.4, "wd_ratio": 0.3, "eps": 1e-3}
    ),
    *make_small_cases("sgdsai", adjusted.SGDSAI, MOMENTUM | L2 | {"eps": 0.1}),
    *make_small_cases("sgdw", PEER, MOMENTUM | DAMPED | NESTEROV, MOMENTUM | L2),
    *make_small_cases("srmm", adjusted.SRMM, {"lr": 0.1, "beta": 0.7, "memory_length": 6}),
    *make_small_cases("tam", adjusted.TAM, MOMENTUM | L2 | {"decay_rate": 0.6, "eps": 0.05}),
    *make_small_cases("tiger", PEER, DECAY | L2 | {"beta": 0.8}),
]

TRAITS = {
    "a2grad": RuleTraits(
        convergence_arguments={"beta": 1, "lips": 4}, unbounded_arguments=("beta",)
    ),
    "accsgd": RuleTraits(exemptions=L2_PENALTY),
    "aggmo": RuleTraits(exemptions=L2_PENALTY),
    "demo": RuleTraits(constant_arguments=("compression_chunk", "compression_top_k")),
    "dpsgd": RuleTraits(
        arguments={"batch_size": 1, "noise_multiplier": 0.05},
        exemptions=NOISE,
    ),
    "ftrl": RuleTraits(unbounded_arguments=("beta",)),
    "gravity": RuleTraits(exemptions=NOISE),
    "kate": RuleTraits(convergence_arguments={"lr": 0.3, "eps": 0.1}),
    "larc": RuleTraits(
        arguments={"trust_coeff": 0.1},
        exemptions={"infinite_weight": "Its rate is relative to the norm of the weights."},
    ),
    "nero": RuleTraits(
        convergence_arguments={"lr": 0.1, "constraints": False},
        exemptions={
            "zero_lr": "It projects the weights onto its constraints.",
            "infinite_weight": "It normalizes the weights.",
        },
    ),
    "noisy_sgd": RuleTraits(exemptions=NOISE),
    "optimistic_gd": RuleTraits(unbounded_arguments=("beta",)),
    "pid": RuleTraits(arguments={"momentum": 0.5, "derivative": 1}, exemptions=L2_PENALTY),
    "qhm": RuleTraits(arguments={"momentum": 0.7, "nu": 0.6}, exemptions=L2_PENALTY),
    "rmsproptf": RuleTraits(exemptions=L2_PENALTY),
    "rose": RuleTraits(
        convergence_arguments={"lr": 0.1, "centralize": False}, exemptions=L2_PENALTY
    ),
    "sgdp": RuleTraits(exemptions={"infinite_weight": "It projects onto the weights."}),
}

SAMPLED_RULES = ["rose"]
