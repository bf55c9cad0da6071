"""The sharpness-aware rules, and the second-order rules that evaluate the model."""

from tests.library.declarations import RuleTraits, make_cases, make_wrapper_cases
from tests.library.peers import heavyball_peer
from tests.library.problem import ComparisonCase
from tests.library.references import closure_rules as references
from tests.library.references.closure_rules import SEED_OPTIONS, NoiselessCase

SMALL = {"parameter_names": ("vector", "tall")}
SGD_ARGUMENTS = {"lr": 0.05, "momentum": 0.5}
ASAM = {"rho": 0.3, "adaptive": True}
HUTCHINSON = {"lr": 0.05, "beta1": 0.7, "beta2": 0.8, "update_period": 3}
L2_PENALTY = {"weight_decay": 0.1, "weight_decouple": False}


def make_sam_cases(class_name, *argument_sets):
    peer = references.make_wrapper_peer(class_name)
    return make_wrapper_cases(
        class_name.lower(), "sgd", SGD_ARGUMENTS, peer, *argument_sets, **SMALL
    )


CASES = [
    *make_sam_cases("SAM", ASAM | {"perturb_eps": 0.1}),
    *make_sam_cases("GSAM", ASAM | {"alpha": 0.7, "perturb_eps": 1e-10}),
    *make_sam_cases("WSAM", ASAM | {"gamma": 0.6, "decouple": False, "eps": 0.1}),
    *make_sam_cases("LookSAM", ASAM | {"k": 3, "alpha": 0.4, "perturb_eps": 0.1}),
    *make_sam_cases("FriendlySAM", ASAM | {"sigma": 0.7, "lmbda": 0.6, "perturb_eps": 0.1}),
    *make_wrapper_cases(
        "ssam",
        "sgd",
        SGD_ARGUMENTS,
        references.SSAM_PEER,
        {"rho": 0.3, "sparsity": 0.4, "update_freq": 3, "drop_rate": 0.9}
        | {"total_steps": 16, "perturb_eps": 0.1},
        parameter_names=("wide",),
        options=SEED_OPTIONS,
    ),
    *(
        ComparisonCase("bsam", arguments, references.BSAM_PEER, options=SEED_OPTIONS, **SMALL)
        for arguments in (
            {"num_data": 1000},
            {"num_data": 50, "lr": 0.1, "beta1": 0.7, "beta2": 0.8, "weight_decay": 0.1}
            | {"rho": 0.2, "damping": 0.3},
        )
    ),
    *make_cases(
        "msamlaprop",
        heavyball_peer("MSAMLaProp"),
        {"lr": 0.05, "beta1": 0.7, "beta2": 0.8, "eps": 0.3, "weight_decay": 0.1}
        | {"sam_step_size": 0.3},
        **SMALL,
    ),
    *make_cases(
        "adahessian",
        references.make_hutchinson_peer("AdaHessian", "rademacher"),
        {"weight_decay": 0.1},
        HUTCHINSON
        | L2_PENALTY
        | {"hessian_power": 0.5, "hessian_distribution": "gaussian", "num_samples": 2, "eps": 0.1},
        options=SEED_OPTIONS,
        **SMALL,
    ),
    *make_cases(
        "sophiah",
        references.make_hutchinson_peer("SophiaH", "gaussian"),
        {"weight_decay": 0.1, "p": 0.5, "num_samples": 2},
        HUTCHINSON | L2_PENALTY | {"p": 1, "hessian_distribution": "rademacher", "eps": 0.3},
        options=SEED_OPTIONS,
        **SMALL,
    ),
    *(
        NoiselessCase("lbfgs", arguments, references.OPTAX_LBFGS_PEER, **SMALL)
        for arguments in (
            {},
            {"lr": 9, "history_size": 3, "max_backtracking_steps": 4, "decrease_factor": 0.4}
            | {"slope_rtol": 0.4},
        )
    ),
    # With noise, some pairs have negative curvature.
    ComparisonCase(
        "lbfgs",
        {"lr": 0.5, "history_size": 20, "max_backtracking_steps": 0},
        references.TORCH_LBFGS_PEER,
        parameter_names=("tall",),
    ),
    *(
        NoiselessCase("scale_by_lbfgs", arguments, references.OPTAX_SCALE_BY_LBFGS_PEER, **SMALL)
        for arguments in ({}, {"history_size": 2})
    ),
]
TRAITS = {
    "bsam": RuleTraits(
        arguments={"num_data": 1000},
        exemptions={
            "default_case": "`num_data` is required.",
            "infinite_weight_with_decay": "Its weight decay is an L2 penalty.",
        },
    ),
    "msamlaprop": RuleTraits(exemptions={"zero_lr": "The weights are perturbed at any rate."}),
    "adahessian": RuleTraits(constant_arguments=("num_samples",)),
    "sophiah": RuleTraits(constant_arguments=("num_samples",)),
    "lbfgs": RuleTraits(constant_arguments=("history_size", "max_backtracking_steps")),
    "scale_by_lbfgs": RuleTraits(constant_arguments=("history_size",)),
}
SAMPLED_RULES = ["sam", "sophiah"]
