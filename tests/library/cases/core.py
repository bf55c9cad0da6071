"""The cases of the most widely used rules. `references/core_*.py` run their references."""

from tests.library.cases.orthogonal import NS_DTYPE
from tests.library.declarations import RuleTraits, make_cases
from tests.library.problem import DEFAULT_PARAMETER_NAMES, ComparisonCase, DecayingSchedule


def merge_arguments(*shared, **arguments):
    return {key: value for group in (*shared, arguments) for key, value in group.items()}


BETAS = merge_arguments(lr=0.05, beta1=0.8, beta2=0.9)
ADAM = merge_arguments(BETAS, eps=1e-2, weight_decay=0.2)
# Maximizing a quadratic diverges, so the learning rate is small.
MAXIMIZE = merge_arguments(lr=0.003, maximize=True, weight_decay=0.2)
SCHEDULED = merge_arguments(lr=DecayingSchedule(0.05))
MATRICES = ("tall", "wide", "kernel")
MUON = merge_arguments(lr=0.05, weight_decay=0.3, momentum=0.8, nesterov=False, ns_steps=3)
MPS = merge_arguments(
    lr=0.05, gradient_rescale=0.5, clip_min=-0.3, clip_max=0.8, regularization_scale=0.1
)
L1, L2 = merge_arguments(MPS, regularization="l1"), merge_arguments(MPS, regularization="l2")

PYTORCH_CASES = [
    *make_cases(
        "sgd",
        "torch",
        merge_arguments(lr=0.05, momentum=0.8, dampening=0.3, weight_decay=0.2),
        merge_arguments(SCHEDULED, momentum=0.8, nesterov=True),
        MAXIMIZE,
    ),
    # PyTorch rejects this combination, and burn accepts it.
    ComparisonCase(
        "sgd", merge_arguments(lr=0.05, momentum=0.8, dampening=0.3, nesterov=True), "formula"
    ),
    *make_cases(
        "rmsprop",
        "torch",
        merge_arguments(
            lr=0.02, alpha=0.8, eps=1e-2, weight_decay=0.2, momentum=0.5, centered=True
        ),
        MAXIMIZE,
    ),
    *make_cases(
        "adagrad",
        "torch",
        merge_arguments(
            lr=0.2, lr_decay=0.1, weight_decay=0.2, initial_accumulator_value=0.3, eps=1e-2
        ),
        MAXIMIZE,
    ),
    *make_cases(
        "adadelta", "torch", merge_arguments(lr=0.5, rho=0.8, eps=1e-2, weight_decay=0.2), MAXIMIZE
    ),
    *make_cases("adam", "torch", merge_arguments(ADAM, amsgrad=True), MAXIMIZE),
    *make_cases("adamw", "torch", merge_arguments(ADAM, amsgrad=True), MAXIMIZE),
    *make_cases("adamax", "torch", ADAM, MAXIMIZE),
    ComparisonCase("adam", merge_arguments(BETAS, bias_correction=False), "mlx"),
    ComparisonCase("adamw", merge_arguments(ADAM, bias_correction=False), "mlx"),
    # MLX adds eps outside the maximum, so the two agree exactly only when it is zero.
    ComparisonCase("adamax", merge_arguments(BETAS, eps=0, bias_correction=False), "mlx"),
    *make_cases(
        "nadam",
        "torch",
        merge_arguments(ADAM, momentum_decay=0.5, decoupled_weight_decay=True),
        MAXIMIZE,
    ),
    *make_cases("radam", "torch", merge_arguments(ADAM, decoupled_weight_decay=True), MAXIMIZE),
    *make_cases(
        "rprop",
        "torch",
        merge_arguments(
            lr=0.05, eta_minus=0.4, eta_plus=1.5, step_size_min=0.01, step_size_max=0.2
        ),
        merge_arguments(maximize=True),
    ),
    *make_cases(
        "asgd",
        "torch",
        merge_arguments(lr=0.1, lambd=0.3, alpha=0.6, t0=5, weight_decay=0.2),
        MAXIMIZE,
    ),
    *make_cases(
        "adafactor",
        "torch",
        merge_arguments(lr=0.3, beta2_decay=-0.5, eps1=0.3, eps2=0.55, d=1.1, weight_decay=0.2),
        MAXIMIZE,
    ),
    *make_cases(
        "muon",
        "torch",
        merge_arguments(
            MUON, ns_a=1.875, ns_b=-1.25, ns_c=0.375, eps=1.0, adjust_lr_fn="match_rms_adamw"
        ),
        parameter_names=MATRICES,
    ),
    *make_cases(
        "muon_adamw",
        "torch",
        merge_arguments(MUON, adjust_lr_fn="match_rms_adamw", embeddings="wide", head="k*")
        | {f"adam_{name}": value for name, value in merge_arguments(ADAM, lr=0.02).items()},
        SCHEDULED,
        parameter_names=(*DEFAULT_PARAMETER_NAMES, "embedding"),
    ),
]

OPTAX_CASES = [
    *make_cases("lion", "optax", merge_arguments(BETAS, weight_decay=0.2)),
    *make_cases("lamb", "optax", ADAM),
    *make_cases(
        "lars",
        "optax",
        merge_arguments(SCHEDULED, weight_decay=0.2, trust_coefficient=0.5, eps=0.1, momentum=0.8)
        | merge_arguments(nesterov=True),
    ),
    *make_cases("adabelief", "optax", merge_arguments(ADAM, eps_root=1e-3, nesterov=True)),
    *make_cases("adan", "optax", merge_arguments(ADAM, beta3=0.7, eps_root=1e-3)),
    ComparisonCase(
        "adan", merge_arguments(ADAM, beta3=0.7, eps_root=0, change_weight=BETAS["beta2"]), "timm"
    ),
    *make_cases("yogi", "optax", merge_arguments(BETAS, eps=0.1, initial_accumulator_value=0.3)),
    *make_cases("novograd", "optax", ADAM),
    *make_cases(
        "sm3",
        "optax",
        merge_arguments(lr=0.2, momentum=0.5, eps=0.1),
        merge_arguments(momentum=0),
        parameter_names=(*DEFAULT_PARAMETER_NAMES, "volume"),
    ),
    *make_cases("fromage", "optax", merge_arguments(lr=0.1, min_norm=1.5)),
    *make_cases("sign_sgd", "optax", merge_arguments(lr=0.05)),
    *make_cases("signum", "optax", merge_arguments(lr=0.05, beta=0.6)),
    *make_cases(
        "adopt",
        "optax",
        merge_arguments(BETAS, eps=0.4, nesterov=True),
        merge_arguments(use_clipping=False),
    ),
    *make_cases("ademamix", "optax", merge_arguments(ADAM, beta3=0.95, alpha=2)),
    *make_cases(
        "sophia",
        "optax",
        merge_arguments(ADAM, eps=0.1, gamma=3, clip_threshold=2, update_interval=3),
    ),
    *make_cases(
        "prodigy",
        "optax",
        merge_arguments(ADAM, lr=0.5, beta3=0.85, estim_lr0=1e-2, estim_lr_coef=2),
        merge_arguments(estim_lr0=1e-2, safeguard_warmup=True, lr=3),
    ),
    *make_cases("dadapt_adam", "optax", merge_arguments(ADAM, lr=0.5, estim_lr0=1e-2)),
    *make_cases(
        "dog",
        "optax",
        merge_arguments(lr=0.8, init_step=0.02, eps=0.5, weight_decay=0.2),
        merge_arguments(init_step=0.1, init_step_type="distance"),
        merge_arguments(init_step=0.05, init_step_type="learning_rate"),
    ),
    *make_cases(
        "dowg", "optax", merge_arguments(lr=0.8, eps=0.1, init_estim_sq_dist=0.05, weight_decay=0.2)
    ),
    *make_cases(
        "polyak",
        "optax",
        merge_arguments(lr=0.3, scaling=0.8, f_min=3, eps=0.5, variant="sps+"),
        merge_arguments(f_min=3),
    ),
    *make_cases(
        "momo",
        "optax",
        merge_arguments(
            lr=0.5, beta=0.6, lower_bound=0.5, weight_decay=0.05, adapt_lower_bound=True
        ),
        merge_arguments(lr=0.2, lower_bound=2),
    ),
]

SCHEDULE_FREE = merge_arguments(weight_decay=0.2, warmup_steps=4, r=0.5, weight_lr_power=1)
# A small `shampoo_beta` reorders the eigenvectors in cycles, which distinguishes a permutation
# from its inverse.
SOAP = merge_arguments(ADAM, shampoo_beta=0.2, precondition_frequency=5)
THIRD_PARTY_CASES = [
    *make_cases("cautious_adamw", "timm", ADAM),
    *make_cases("stable_adamw", "optimi", merge_arguments(ADAM, eps=0.1)),
    *make_cases("laprop", "timm", merge_arguments(ADAM, SCHEDULED)),
    *make_cases(
        "mars",
        "timm",
        merge_arguments(
            ADAM, gamma=0.3, lr_1d=0.02, beta1_1d=0.7, beta2_1d=0.8, weight_decay_1d=0.3
        ),
    ),
    # optax has the same formula, but takes the root of its step count in float32.
    *make_cases(
        "madgrad", "madgrad", merge_arguments(SCHEDULED, momentum=0.6, weight_decay=0.2, eps=1e-2)
    ),
    *make_cases("diffgrad", "torch_optimizer", ADAM),
    *make_cases(
        "qhadam",
        "torch_optimizer",
        merge_arguments(ADAM, nu1=0.7, nu2=0.8),
        merge_arguments(ADAM, decouple_weight_decay=True),
    ),
    # With this delta, some steps project by row, some by tensor, and some not at all.
    *make_cases("adamp", "adamp", merge_arguments(ADAM, delta=1.4, wd_ratio=0.3, nesterov=True)),
    *make_cases(
        "schedule_free_sgd",
        "schedulefree",
        merge_arguments(SCHEDULE_FREE, lr=DecayingSchedule(0.3), momentum=0.7),
    ),
    *make_cases("schedule_free_adamw", "schedulefree", merge_arguments(ADAM, SCHEDULE_FREE)),
    *make_cases(
        "shampoo",
        "pytorch_optimizer",
        merge_arguments(lr=0.1, eps=0.05, weight_decay=0.2, precondition_frequency=3),
    ),
    # The reference has no diagonal form, and its momentum is not heavy-ball momentum.
    ComparisonCase(
        "shampoo", merge_arguments(lr=0.1, eps=0.05, momentum=0.5, max_precond_dim=3), "formula"
    ),
    # The first Gram matrix of a longer side is singular, and any basis of its null space is
    # valid. So these cases rotate only sides with at most one zero eigenvalue.
    *make_cases(
        "soap",
        "pytorch_optimizer",
        merge_arguments(SOAP, precondition_1d=True, correct_bias=False),
        parameter_names=("number", "pair", "tall", "kernel"),
    ),
    ComparisonCase("soap", merge_arguments(SOAP, max_precond_dim=3), "pytorch_optimizer"),
]

FORMULA_CASES = [
    *make_cases(
        "mps_sgd",
        "formula",
        merge_arguments(L1, SCHEDULED, momentum=0.8),
        merge_arguments(L2, SCHEDULED, momentum=0.8, nesterov=True),
    ),
    *make_cases("mps_rmsprop", "formula", merge_arguments(L2, decay=0.7, eps=1e-2), L1),
    *make_cases("mps_adam", "formula", merge_arguments(L1, BETAS, eps=1e-2, amsgrad=True), L2),
    # Without noise it is SGD. A separate test checks the distribution of the noise.
    ComparisonCase("sgld", merge_arguments(lr=0.05, temperature=0, weight_decay=0.2), "torch"),
]

OPTIMIZERS = [*PYTORCH_CASES, *OPTAX_CASES, *THIRD_PARTY_CASES, *FORMULA_CASES]


def make_wrapper_case(*wrappers, injects_non_finite=False):
    return ComparisonCase(
        "adam",
        merge_arguments(lr=0.05),
        "optax",
        wrappers=wrappers,
        injects_non_finite=injects_non_finite,
    )


ACCUMULATE, CLIPPED = ("accumulate", merge_arguments(k=3)), ("clipped", merge_arguments(max_norm=4))
LOOKAHEAD, EMA = ("lookahead", merge_arguments(k=3, alpha=0.7)), ("ema", merge_arguments(decay=0.8))
SKIP = ("skip_nonfinite", {})
WRAPPERS = [
    *(make_wrapper_case((name, {})) for name in ("accumulate", "clipped", "lookahead", "ema")),
    *(make_wrapper_case(wrapper) for wrapper in (ACCUMULATE, CLIPPED, LOOKAHEAD, EMA)),
    make_wrapper_case(SKIP, injects_non_finite=True),
    make_wrapper_case(("skip_nonfinite", merge_arguments(patience=1)), injects_non_finite=True),
    make_wrapper_case(CLIPPED, ACCUMULATE),
    make_wrapper_case(LOOKAHEAD, ACCUMULATE, CLIPPED),
    make_wrapper_case(EMA, SKIP, ACCUMULATE, CLIPPED, injects_non_finite=True),
]

TRANSFORMS = [
    *make_cases(
        "momentum",
        "torch",
        merge_arguments(beta=0.7, dampening=0.3),
        merge_arguments(nesterov=True),
    ),
    *make_cases("add_weight_decay", "torch", merge_arguments(weight_decay=0.3)),
    *make_cases("clip_by_value", "optax", merge_arguments(clip_value=0.4)),
    *make_cases("clip_by_norm", "torch"),
    *make_cases("clip_by_global_norm", "torch"),
    # PyTorch's eps is fixed, and optax has none.
    ComparisonCase("clip_by_norm", merge_arguments(max_norm=2, eps=0), "optax"),
    ComparisonCase("clip_by_global_norm", merge_arguments(max_norm=4, eps=0), "optax"),
    *make_cases("clip_adaptively", "optax", merge_arguments(clipping=0.8, eps=0.9)),
    *make_cases("centralize", "optax"),
    *make_cases(
        "scale_by_adam", "torch", merge_arguments(beta1=0.8, beta2=0.9, eps=1e-2, amsgrad=True)
    ),
    ComparisonCase("scale_by_adam", merge_arguments(bias_correction=False), "mlx"),
    *make_cases(
        "scale_by_rms",
        "optax",
        merge_arguments(
            decay=0.7, eps=0.1, initial_scale=0.3, eps_in_sqrt=False, bias_correction=True
        ),
    ),
    *make_cases(
        "trust_ratio", "optax", merge_arguments(min_norm=1.5, trust_coefficient=0.5, eps=0.1)
    ),
    *make_cases(
        "orthogonalize",
        "torch",
        merge_arguments(ns_steps=3, ns_a=1.875, ns_b=-1.25, ns_c=0.375, eps=2.0),
    ),
]

CASES = [*OPTIMIZERS, *WRAPPERS, *TRANSFORMS]
SAMPLED_RULES = [
    *("adafactor", "adamw", "diffgrad", "lars", "muon_adamw", "prodigy", "rprop", "sgld", "sm3"),
    *("soap", "sophia", "skip_nonfinite", "clip_adaptively"),
]

L2_PENALTY = {"infinite_weight_with_decay": "An L2 penalty makes the gradient infinite."}
WEIGHT_REDUCTION = {"infinite_weight": "It reduces over the weights, and so does its peer."}
POSITIVE_BETA = {"zero_assignment": "The training weights are divided by the momentum."}
TRAITS = {
    **{
        name: RuleTraits(exemptions=L2_PENALTY)
        for name in (
            *("adagrad", "adam", "adamax", "asgd", "diffgrad", "madgrad", "nadam"),
            *("novograd", "qhadam", "radam", "rmsprop", "sgd"),
        )
    },
    **{
        name: RuleTraits(exemptions=WEIGHT_REDUCTION)
        for name in ("adafactor", "dowg", "fromage", "lamb", "lars", "momo")
    },
    "accumulate": RuleTraits(convergence_arguments={"k": 2}),
    "adadelta": RuleTraits(convergence_arguments={"lr": 10}, exemptions=L2_PENALTY),
    "dog": RuleTraits(convergence_arguments={"init_step": 0.02}, exemptions=WEIGHT_REDUCTION),
    "prodigy": RuleTraits(convergence_arguments={"estim_lr0": 0.01}, exemptions=WEIGHT_REDUCTION),
    "muon": RuleTraits(constant_arguments=("ns_steps",), unrecorded_arguments=NS_DTYPE),
    "orthogonalize": RuleTraits(unrecorded_arguments=NS_DTYPE),
    "muon_adamw": RuleTraits(constant_arguments=("ns_steps",), unrecorded_arguments=NS_DTYPE),
    "shampoo": RuleTraits(constant_arguments=("max_precond_dim",), exemptions=L2_PENALTY),
    "soap": RuleTraits(constant_arguments=("max_precond_dim",)),
    "rprop": RuleTraits(
        exemptions=dict.fromkeys(["zero_lr", "zero_assignment"], "`lr` scales the step sizes.")
    ),
    "schedule_free_sgd": RuleTraits(
        unrecorded_arguments={"decoupling_c": "the cases of `schedule_free_adamw`"},
        exemptions=POSITIVE_BETA,
    ),
    "schedule_free_adamw": RuleTraits(exemptions=POSITIVE_BETA),
    "sgld": RuleTraits(
        convergence_arguments={"lr": 0.05, "temperature": 1e-3},
        exemptions=L2_PENALTY
        | dict.fromkeys(["default_case", "zero_fixed_point"], "It adds noise."),
    ),
    "skip_nonfinite": RuleTraits(exemptions={"nan_propagation": "It skips such a step."}),
}
