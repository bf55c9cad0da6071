"""Rules with a matrix preconditioner for each axis or block.

Recording `klmsoap`, `moso`, `rekls` and `stackedsoap` needs commit 298c02b of Emerging-Optimizers.
Recording `soapmuon` needs a checkout of modded-nanogpt, named by the variable MODDED_NANOGPT.

Any basis of a Gram matrix's null space is valid, so a rule that keeps an eigenbasis is compared
only on shapes whose first Gram matrices have at most one zero eigenvalue.
"""

import pkgutil

from tests.library.declarations import RuleTraits, make_cases
from tests.library.peers import (
    class_peer,
    pytorch_optimizer_peer,
    step_without_closure,
    torch_peer,
)
from tests.library.problem import ComparisonCase


def make_adapted_peer(builder_name, label, **options):
    def build_optimizer(params, case):
        path = f"tests.library.references.preconditioned:{builder_name}"
        return pkgutil.resolve_name(path)(params, case)

    return torch_peer(build_optimizer, label, step=step_without_closure, **options)


def make_emerging_peer(path):
    path = f"emerging_optimizers.legacy_soap.{path}"
    return class_peer(path, fixed={"lr": 3e-4}, step=step_without_closure)


HEAVYBALL = make_adapted_peer("build_heavyball", "heavyball")
SCALABLE_SHAMPOO = make_adapted_peer("build_scalable_shampoo", "pytorch_optimizer", flatten=True)
DASH = make_adapted_peer("build_dash", "pytorch_optimizer")
SOAP = make_adapted_peer("build_soap", "pytorch_optimizer")
KRON = make_adapted_peer("build_kron", "pytorch_optimizer")

VECTOR_AND_MATRIX = {"parameter_names": ("vector", "tall")}
PADDED = {"shapes": {"padded": (7, 5), "vector": (5,)}}
SQUARE = {"shapes": {"square": (4, 4)}}
RANK_FOUR = {"shapes": {"convolution": (4, 3, 2, 3)}}
DECAY = {"lr": 0.05, "weight_decay": 0.2}
ADAM = DECAY | {"beta1": 0.8, "beta2": 0.7, "eps": 0.05}
BASIS = {"shampoo_beta": 0.6, "precondition_frequency": 4}
BLOCKS = DECAY | {"beta1": 0.6, "beta2": 0.8, "block_size": 3, "matrix_eps": 1e-2}
EARLY_ROOTS = {"start_preconditioning_step": 4, "preconditioning_compute_steps": 3}
KL = ADAM | BASIS | {"max_precondition_dim": 4, "init_factor": 0.1, "max_preconditioner_value": 2}
PSGD = DECAY | {
    "preconditioner_update_probability": 0.5,
    "max_size_triangular": 3,
    "min_ndim_triangular": 1,
    "lower_bound_beta": 0.6,
    "dampening": 0.05,
    "precond_update_power_iterations": 1,
    "precond_lr": 0.3,
}

SHAMPOO_CASES = [
    *make_cases("scalableshampoo", SCALABLE_SHAMPOO, **VECTOR_AND_MATRIX),
    *(
        ComparisonCase("scalableshampoo", BLOCKS | EARLY_ROOTS | extra, SCALABLE_SHAMPOO, **PADDED)
        for extra in (
            {"graft_type": "adagrad", "no_preconditioning_for_layers_with_dim_gt": 6},
            {"graft_type": "none", "inverse_exponent_override": 2, "nesterov": False},
            {"graft_type": "sqrtn", "decoupled_weight_decay": True, "statistics_compute_steps": 2},
            {"graft_type": "rmsprop", "diagonal_eps": 0.1, "moving_average_for_momentum": True},
        )
    ),
    *make_cases("dash", DASH, **VECTOR_AND_MATRIX),
    *(
        ComparisonCase("dash", BLOCKS | extra, DASH, **PADDED)
        for extra in (
            {"inverse_root_method": "eigh", "correct_bias": False, "momentum": 0.5},
            {"matrix_scaling": "frobenius", "block_size": 8, "momentum": 0.5, "nesterov": False},
            {
                "grafting_beta": 0.5,
                "precondition_frequency": 3,
                "start_preconditioning_step": 2,
                "newton_steps": 4,
                "power_iteration_steps": 2,
                "eps": 0.05,
            },
        )
    ),
    *make_cases(
        "splus",
        pytorch_optimizer_peer(),
        {"max_dim": 4},
        DECAY
        | {"beta1": 0.8, "beta2": 0.7, "ema_rate": 0.6, "inverse_steps": 3}
        | {"nonstandard_constant": 0.2},
        **VECTOR_AND_MATRIX,
    ),
]

SOAP_CASES = [
    ComparisonCase("soap", ADAM | BASIS | {"merge_dims": False}, SOAP, **RANK_FOUR),
    ComparisonCase(
        "soap",
        DECAY | BASIS | {"merge_dims": False, "rotate_momentum": True, "max_precond_dim": 3},
        SOAP,
        **RANK_FOUR,
    ),
    ComparisonCase("soap", DECAY | BASIS | {"rotate_momentum": True}, SOAP, ("vector", "tall")),
    # HeavyBall adds 1e-8 of the largest eigenvalue to the diagonal in its orthogonal iteration.
    *(
        case
        for rule, extra in {
            "soapnadam": {"momentum_decay": 0.5},
            "soapademamix": {"beta3": 0.9, "alpha": 0.5},
            "solp": {},
        }.items()
        for case in make_cases(
            rule,
            HEAVYBALL,
            {"max_precond_dim": 3},
            ADAM | BASIS | extra,
            float64_tolerance=1e-6,
            **VECTOR_AND_MATRIX,
        )
    ),
    *make_cases(
        "soapmuon",
        make_adapted_peer("build_soap_muon", "modded-nanogpt"),
        DECAY | BASIS | {"momentum": 0.8, "beta2": 0.7, "eps": 0.05},
        parameter_names=("tall",),
    ),
    *(
        case
        for rule in ("klshampoo", "klsoap")
        for case in (
            *make_cases(rule, pytorch_optimizer_peer(), **VECTOR_AND_MATRIX),
            ComparisonCase(rule, KL, pytorch_optimizer_peer(), ("tall", "wide")),
        )
    ),
    # The peers divide the first step's rounding errors by `eps`.
    *(
        case
        for rule, peer in {
            "rekls": make_emerging_peer("rekls:REKLS"),
            "klmsoap": make_adapted_peer("build_klmsoap", "emerging_optimizers"),
            "stackedsoap": make_emerging_peer("stacked_soap:StackedSoap"),
        }.items()
        for case in (
            *make_cases(rule, peer, **SQUARE),
            ComparisonCase(rule, ADAM | {"shampoo_beta": 0.6}, peer, ("tall",)),
        )
    ),
    ComparisonCase(
        "stackedsoap",
        ADAM,
        make_emerging_peer("stacked_soap:StackedSoap"),
        shapes={"tall_experts": (2, 5, 2), "wide_experts": (3, 2, 5)},
        options={"batch_axes": 1},
    ),
    *make_cases(
        "moso",
        make_emerging_peer("moso:MOSO"),
        DECAY
        | {"momentum": 0.8, "rms_beta": 0.7, "shampoo_beta": 0.6, "eps": 0.05}
        | {"max_update_rms": 0.5},
        parameter_names=("tall", "wide"),
    ),
]

PSGD_CASES = [
    # The peer of `kron` has no damping noise, whose relative size is 2^-23.
    *make_cases("kron", KRON, float64_tolerance=1e-7, **VECTOR_AND_MATRIX),
    *(
        ComparisonCase("kron", DECAY | extra, KRON, names, float64_tolerance=1e-6)
        for extra, names in (
            ({"memory_save_mode": "one_diag", "cached": False}, ("number", "volume")),
            ({"memory_save_mode": "smart_one_diag", "weight_decouple": False}, ("kernel",)),
            ({"memory_save_mode": "all_diag", "momentum": 0.6}, ("tall",)),
            (
                {
                    "pre_conditioner_update_probability": 0.4,
                    "max_size_triangular": 3,
                    "min_ndim_triangular": 1,
                    "momentum_into_precondition_update": False,
                    "precondition_lr": 0.3,
                },
                ("pair", "tall"),
            ),
        )
    ),
    *(
        case
        for rule, extra, names in (
            ("psgdpro", {"beta": 0.7, "cached": True}, ("pair", "tall")),
            ("qsgd", {"beta": 0.7}, ("pair", "tall")),
            # One factor needs the fewest kernels on the compiled backends.
            ("lather", ADAM | {"eps": 0.4}, ("pair",)),
        )
        for case in (
            *make_cases(rule, HEAVYBALL, parameter_names=("tall",)),
            ComparisonCase(rule, {"memory_save_mode": "one_diag"}, HEAVYBALL, ("kernel",)),
            ComparisonCase(rule, PSGD | extra, HEAVYBALL, names),
        )
    ),
    ComparisonCase("psgdpro", {"lr": 0.05, "sqrt": True}, HEAVYBALL, ("vector",)),
]
CASES = [*SHAMPOO_CASES, *SOAP_CASES, *PSGD_CASES]

FACTOR_SIZES = ("max_size_triangular", "min_ndim_triangular", "precond_update_power_iterations")
TRAITS = {
    "scalableshampoo": RuleTraits(
        arguments={"block_size": 2, **EARLY_ROOTS},
        constant_arguments=("block_size", "no_preconditioning_for_layers_with_dim_gt"),
        exemptions={"infinite_weight_with_decay": "An L2 penalty makes the update infinite."},
    ),
    "dash": RuleTraits(constant_arguments=("block_size", "newton_steps", "power_iteration_steps")),
    "splus": RuleTraits(arguments={"nonstandard_constant": 0.3}, constant_arguments=("max_dim",)),
    "soapmuon": RuleTraits(
        unrecorded_arguments={"max_precond_dim": "the cases of `solp`, which shares the bases"}
    ),
    "stackedsoap": RuleTraits(exemptions={"separate_matrices": "It joins the matrices."}),
    **{
        name: RuleTraits(constant_arguments=("max_precondition_dim",))
        for name in ("klshampoo", "klsoap")
    },
    **{
        name: RuleTraits(constant_arguments=FACTOR_SIZES)
        for name in ("kron", "psgdpro", "qsgd", "lather")
    },
}
