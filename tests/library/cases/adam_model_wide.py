"""Variants of Adam that use model-wide numbers, parameter attributes or random masks."""

from tests.library.cases.adam_variants import ADAM, AMSGRAD, COMMON, DECOUPLED, L2, L2_PENALTY, PEER
from tests.library.declarations import RuleTraits, make_cases, make_wrapper_cases
from tests.library.references import adam_variants as adjusted

RANGER21_SETTINGS = ADAM | {
    "num_iterations": 18,
    "num_warm_up_iterations": 5,
    "num_warm_down_iterations": 8,
    "warm_down_min_lr": 0.01,
    "beta0": 0.5,
    "beta_softplus": 2,
    "agc_clipping_value": 0.5,
    "agc_eps": 0.5,
    "lookahead_merge_time": 3,
    "lookahead_blending_alpha": 0.7,
    "norm_loss_factor": 0.1,
}

CASES = [
    *make_cases("adai", PEER, ADAM | DECOUPLED | {"beta1": 0.3, "dampening": 0.7, "eps": 0.05}),
    *make_cases("adams", PEER, ADAM | AMSGRAD),
    *make_cases(
        "amos",
        adjusted.AMOS,
        {"lr": 0.1, "beta": 0.8, "momentum": 0.5, "extra_l2": 0.01, "c_coef": 2, "d_coef": 3}
        | {"eps": 1e-2},
        {"lr": 0.1, "extra_l2": 0.01},
    ),
    *make_cases("avagrad", PEER, ADAM | L2 | {"eps": 0.3}),
    *make_wrapper_cases(
        "magma",
        "adam",
        {"lr": 0.05},
        adjusted.MAGMA,
        {"mask_prob": 0.8, "tau": 0.5, "momentum_beta": 0.6, "alignment_ema": 0.7},
        options={"seed": 0},
    ),
    *make_cases(
        "ranger21",
        adjusted.RANGER21,
        RANGER21_SETTINGS,
        {"lr": 0.05, "num_iterations": 20},
        {"lr": 0.05, "disable_lr_scheduler": True, "use_softplus": False}
        | {"centralize_gradients": False, "normalize_gradients": False},
    ),
    *make_cases(
        "sudsadamw",
        adjusted.make_heavyball_peer("SUDSAdamW"),
        COMMON | {"eps": 0.3, "precond_lr": 0.1},
    ),
    # With this `eps`, the switch to SGD comes before the last step.
    *make_cases("swats", adjusted.SWATS, ADAM | AMSGRAD | {"eps": 0.1}),
]

TRAITS = {
    "adai": RuleTraits(exemptions=L2_PENALTY),
    "magma": RuleTraits(convergence_arguments={"mask_prob": 0.8}),
    "swats": RuleTraits(exemptions=L2_PENALTY),
    "ranger21": RuleTraits(
        convergence_arguments={"lr": 0.1, "num_iterations": 60, "centralize_gradients": False},
        exemptions={
            "infinite_weight": "Its clipping and norm loss reduce over the weights.",
            "separate_matrices": "It normalizes by the variance of the whole gradient.",
        },
    ),
    "amos": RuleTraits(exemptions={"separate_matrices": "Its states are scalars for each tensor."}),
}
