"""Rules that share a second moment between weights, or that update only some weights."""

from tests.library.cases.adam_variants import ADAM, AMSGRAD, COMMON, L2, PEER, make_small_cases
from tests.library.declarations import RuleTraits, make_cases
from tests.library.problem import ComparisonCase
from tests.library.references import sgd_and_factored as adjusted

CAME = COMMON | {"beta3": 0.7, "clip_threshold": 0.8, "eps1": 0.01, "eps2": 0.02}
ADALITE = COMMON | {"g_norm_min": 1.5, "ratio_min": 0.9, "tau": 0.1, "eps1": 0.01, "eps2": 0.2}
ADAFACTORBV = {"lr": 0.05, "min_dim_size_to_factor": 3, "decay_rate": 0.6, "weight_decay": 0.1}
CLIPPING = {"clip_grad_norm": 2, "clip_grad_value": 0.6}
SPAM = ADAM | {"density": 0.7, "warmup_epoch": 3, "threshold": 1.5, "grad_accu_steps": 2}
TRANSFORMER_SHAPES = {
    "q_proj.weight": (4, 4),
    "k_proj.weight": (2, 4),
    "mlp.weight": (3, 4),
    "mlp.bias": (3,),
    "norm.weight": (3,),
}
WEIGHT_NORM = {"infinite_weight": "Its step is relative to the norm of the weights."}

CASES = [
    *make_cases(
        "adafactorbv",
        adjusted.ADAFACTORBV,
        ADAFACTORBV
        | {"decay_offset": 2, "beta2_cap": 0.7, "momentum": 0.6, "eps": 0.01}
        | {"clipping_threshold": 0.8, "unscaled_wd": True},
        ADAFACTORBV | {"momentum": 0},
        parameter_names=("vector", "tall", "wide"),
    ),
    ComparisonCase(
        "adafactorbv",
        ADAFACTORBV,
        adjusted.ADAFACTORBV,
        shapes={"a": (4, 1, 2, 3), "b": (2, 4, 3, 2)},
    ),
    *make_small_cases("adalite", PEER, ADALITE, COMMON | L2),
    *make_small_cases(
        "adalomo",
        adjusted.LOMO,
        CLIPPING
        | {"lr": 0.1, "weight_decay": 0.1, "clip_threshold": 0.8, "decay_rate": -0.5}
        | {"eps1": 0.01, "eps2": 0.4},
    ),
    *make_cases(
        "adammini",
        adjusted.ADAMMINI,
        ADAM | {"num_heads": 2, "num_query_groups": 1},
        shapes=TRANSFORMER_SHAPES,
    ),
    *make_cases(
        "adamwsn",
        adjusted.ADAMWSN,
        ADAM | L2 | {"subset_size": 6},
        ADAM,
        shapes={"vector": (5,), "tall": (4, 3), "embed.weight": (3, 2)},
    ),
    *make_small_cases(
        "adashift",
        adjusted.ADASHIFT,
        {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 0.01} | {"keep_num": 2},
        {"lr": 0.01, "reduce_func": "none"},
    ),
    *make_small_cases("came", PEER, CAME | L2 | {"lr": 0.02}, CAME | {"lr": 0.02}),
    *make_cases(
        "clip_by_value_and_norm",
        adjusted.CLIP_BY_VALUE_AND_NORM,
        CLIPPING,
        parameter_names=("tall",),
    ),
    *make_small_cases(
        "factored_inverse_rms",
        adjusted.FACTORED_INVERSE_RMS,
        {"beta": 0.5, "eps": 0.1, "min_dim_size_to_factor": 4},
    ),
    *make_small_cases("lomo", adjusted.LOMO, CLIPPING | {"lr": 0.1}),
    *make_small_cases("racs", adjusted.RACS, {"lr": 1, "iterations": 3}),
    ComparisonCase(
        "racs",
        {"lr": 0.1, "beta": 0.7, "alpha": 0.3, "gamma": 1.1, "weight_decay": 0.1, "eps": 0.01}
        | L2
        | {"iterations": 0},
        adjusted.RACS_WITHOUT_ITERATIONS,
        ("vector", "tall"),
    ),
    *make_small_cases(
        "sara",
        adjusted.SARA,
        ADAM | AMSGRAD | {"progressive_iter": 8, "threshold": 0.7, "lr": 0.15},
        {"lr": 0.05, "threshold": 0.8, "lambda_rank": 0.5},
    ),
    *make_small_cases("spam", adjusted.SPAM, SPAM | {"update_proj_gap": 8}, options={"seed": 0}),
    *make_small_cases(
        "sparseadam",
        adjusted.SPARSEADAM,
        {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "maximize": True},
    ),
]

TINY_EPS = {"zero_derivative": "The derivative of `rsqrt` at an `eps` of 1e-30 overflows float32."}
TRAITS = {
    "adafactorbv": RuleTraits(
        arguments={"min_dim_size_to_factor": 2}, constant_arguments=("min_dim_size_to_factor",)
    ),
    "adalite": RuleTraits(exemptions=WEIGHT_NORM),
    "adalomo": RuleTraits(exemptions=WEIGHT_NORM | TINY_EPS),
    "came": RuleTraits(exemptions=TINY_EPS),
    "adammini": RuleTraits(constant_arguments=("num_heads", "num_query_groups")),
    "adamwsn": RuleTraits(constant_arguments=("subset_size",)),
    "adashift": RuleTraits(arguments={"keep_num": 1}, constant_arguments=("keep_num",)),
    "racs": RuleTraits(constant_arguments=("iterations",)),
    "sara": RuleTraits(arguments={"threshold": 2}),
}
