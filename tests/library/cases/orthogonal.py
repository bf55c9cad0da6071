"""Muon's variants, and the rules that keep weights on a manifold."""

import numpy as np

from tests.library.declarations import RuleTraits, make_cases, make_wrapper_cases
from tests.library.problem import ComparisonCase
from tests.library.references import orthogonal_peers as peers

MATRICES = {"parameter_names": ("tall", "wide")}
MODEL = {"parameter_names": ("vector", "tall", "wide")}
ADAMW = {"adamw_lr": 0.03, "adamw_beta1": 0.8, "adamw_beta2": 0.9, "adamw_wd": 0.1}
ITERATION = {"ns_steps": 4, "ns_coeffs": "polar_express"}
MOMENTUM = {"lr": 0.05, "momentum": 0.8}
L2_DECAY = {"weight_decay": 0.2, "weight_decouple": False}
LAPROP = {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 0.2, "weight_decay": 0.1}
ATTENTION_SHAPES = {"q_proj": (4, 3), "k_proj": (4, 3), "rotary": (4, 3), "bias": (4,)}


def make_emerging_cases(rule, path, *argument_sets):
    return make_cases(rule, peers.make_emerging_peer(path), *argument_sets, **MATRICES)


CASES = [
    *(
        ComparisonCase(rule, {"lr": 0.05} | arguments, peers.TABLE_PEER, shapes={"w": shape})
        for rule, shape, arguments in [
            ("muon", (10, 3), {"ns_coeffs": "polar_express", "ns_steps": 9}),
            ("muon", (3, 4), {"ns_coeffs": [[3, -3.2, 1.2], [1.5, -0.5, 0]], "ns_steps": 3}),
            ("muon_adamw", (3, 8), {"ns_coeffs": "polar_express_safer", "ns_steps": 8}),
        ]
    ),
    ComparisonCase("orthogonalize", ITERATION | {"ns_steps": 8}, peers.TABLE_PEER, ("wide",)),
    *make_cases(
        "normuon",
        peers.GROUPED_PEER,
        MOMENTUM | ADAMW | ITERATION | {"adamw_eps": 0.01, "eps": 0.01, "use_adjusted_lr": True},
        L2_DECAY | {"beta2": 0.8, "nesterov": False, "update_scale": "match_rms"},
        parameter_names=("vector", "tall", "kernel"),
    ),
    *make_cases(
        "adamuon",
        peers.GROUPED_PEER,
        ADAMW | ITERATION | L2_DECAY | {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 0.01},
        {"use_adjusted_lr": False, "weight_decay": 0.1},
        **MODEL,
    ),
    *make_cases(
        "adago",
        peers.ADAGO_PEER,
        ADAMW | ITERATION | L2_DECAY | {"lr": 0.2, "momentum": 0.8, "adamw_eps": 0.01, "v": 0.5},
        {"gamma": 2, "eps": 0.01, "nesterov": True, "use_adjusted_lr": True},
        **MODEL,
    ),
    *make_cases(
        "distributedmuon",
        peers.GROUPED_PEER,
        MOMENTUM | ADAMW | ITERATION | L2_DECAY | {"adamw_eps": 0.01},
        {"nesterov": False, "use_adjusted_lr": True},
        parameter_names=("vector", "tall"),
    ),
    *make_cases(
        "muonclip",
        peers.MUONCLIP_PEER,
        MOMENTUM | ADAMW | ITERATION | {"adamw_eps": 0.01, "weight_decay": 0.1},
        {"qk_clip_threshold": 50, "qk_clip_alpha": 0.7, "use_adjusted_lr": False}
        | {"query": "k_*", "key": "q_*", "query_rotary": "rotary"},
        shapes=ATTENTION_SHAPES,
        compute_inputs=peers.compute_logit_inputs,
    ),
    *make_cases(
        "scion",
        peers.SCION_PEER,
        L2_DECAY | {"lr": 0.05, "momentum": 0.3, "scale": 2},
        parameter_names=("vector", "tall", "kernel"),
    ),
    *(
        ComparisonCase("scion", arguments, peers.SCION_PEER, **MATRICES)
        for arguments in [
            {"lr": 0.05, "norm_type": "sign"},
            {"lr": 0.05, "norm_type": "col"},
            {"lr": 0.05, "norm_type": "row", "constraint": True},
        ]
    ),
    # The peer's momentum is larger by `1 / momentum`, which matters beside the vectors' 1e-8.
    *make_cases(
        "scionlight",
        peers.SCION_PEER,
        L2_DECAY | {"lr": 0.05, "momentum": 0.3, "scale": 2},
        parameter_names=("vector", "tall"),
        float64_tolerance=1e-6,
    ),
    ComparisonCase(
        "scionlight", {"norm_type": "sign", "constraint": True}, peers.SCION_PEER, ("tall",)
    ),
    *make_cases(
        "dion2",
        peers.DION_PEER,
        ITERATION
        | {"lr": 0.1, "fraction": 0.6, "ef_decay": 0.7, "beta1": 0.8, "beta2": 0.9}
        | {"weight_decay": 0.1, "epsilon": 0.01, "adjust_lr": "rms_norm"},
        **MODEL,
    ),
    *make_cases(
        "dion",
        peers.DION_PEER,
        {"lr": 0.05, "mu": 0.8, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.1}
        | {"rank": 2, "epsilon": 0.01},
        **MODEL,
    ),
    *make_cases(
        "spectralsphere",
        peers.SPECTRAL_SPHERE_PEER,
        MOMENTUM
        | L2_DECAY
        | {"nesterov": False, "power_iteration_steps": 3, "msign_steps": 3}
        | {"solver_max_iterations": 24},
        {"lr": 0.05, "weight_decay": 0, "retract": True, "msign_steps": 2},
        parameter_names=("tall",),
        float64_tolerance=1e-5,
    ),
    *make_emerging_cases(
        "muonhyperball",
        "orthogonalized_optimizers:MuonHyperball",
        MOMENTUM | ITERATION | {"nesterov": True},
        {"lr": 0.05, "hyperball_radius": 3},
    ),
    *make_emerging_cases(
        "muown",
        "contrib.muown:Muown",
        MOMENTUM
        | ITERATION
        | {"weight_decay": 0.1, "beta1": 0.8, "beta2": 0.9, "adam_eps": 0.01}
        | {"scale_mode": "unit_rms_norm", "extra_scale_factor": 0.5},
    ),
    *make_emerging_cases(
        "polargrad",
        "orthogonalized_optimizers:PolarGrad",
        MOMENTUM | ITERATION | L2_DECAY | {"nesterov": True, "extra_scale_factor": 0.5},
    ),
    *make_emerging_cases(
        "mop",
        "orthogonalized_optimizers:MOP",
        MOMENTUM
        | L2_DECAY
        | {"nesterov": True, "scale_mode": "spectral", "extra_scale_factor": 0.5},
    ),
    *make_emerging_cases(
        "spel",
        "orthogonalized_optimizers:Spel",
        MOMENTUM
        | L2_DECAY
        | {"nesterov": True, "scale_mode": "unit_rms_to_rms_norm"}
        # With fewer steps, the repeated inexact projection of the weights is chaotic.
        | {"ns_steps": 8, "ns_coeffs": "polar_express"},
    ),
    *make_cases(
        "iso",
        peers.make_emerging_peer("riemannian_optimizers.isospectral:Iso"),
        {"lr": 0.02, "momentum": 0.8, "retraction": "polar"},
        {"lr": 0.02, "retraction": "cayley"},
        {"lr": 0.02, "retraction": "newton_schulz"},
        shapes={"tall": (4, 3), "wide": (3, 5)},
    ),
    *make_emerging_cases(
        "obliquesgd",
        "riemannian_optimizers.normalized_optimizer:ObliqueSGD",
        MOMENTUM | {"weight_decay": 0.1, "dim": 1, "scale_mode": "unit_rms_norm"},
        {"eps": 1.2},
    ),
    *make_emerging_cases(
        "obliqueadam",
        "riemannian_optimizers.normalized_optimizer:ObliqueAdam",
        LAPROP | {"eps": 0.01, "dim": 1, "correct_bias": False, "scale_mode": "unit_rms_norm"},
    ),
    *(
        case
        for name in ("HyperBallAdamW", "MuonLaProp", "OrthoLaProp", "LaPropOrtho")
        for case in make_cases(
            name.lower(),
            peers.make_heavyball_peer(name),
            LAPROP,
            parameter_names=("vector", "tall"),
        )
    ),
    *make_wrapper_cases("orthograd", "adamw", {"lr": 0.05}, peers.ORTHOGRAD_PEER, **MODEL),
]


def project_onto_sphere(x, initial):
    return x * np.linalg.norm(initial) / np.linalg.norm(x) if x.ndim == 2 else x


def project_onto_stiefel(x, initial):
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    return u @ vt


def project_onto_spectrum(x, initial):
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    return u * np.linalg.svdvals(initial) @ vt


def project_onto_oblique(x, initial):
    return x / np.linalg.norm(x, axis=0)


NS_DTYPE = {"ns_dtype": "test_rule_passes_ns_dtype_to_every_product"}
READS_WEIGHTS = {"infinite_weight": "It reduces over the weights."}
PROJECTS = READS_WEIGHTS | {"zero_lr": "The first step moves the weights onto the manifold."}
NEWTON_SCHULZ = {"constant_arguments": ("ns_steps",), "unrecorded_arguments": NS_DTYPE}


def make_grouped_traits(lr, **fields):
    """`adamw_lr` is independent of `lr`, so it must be 0 for `lr=0` to leave a vector unchanged."""
    convergence_arguments = {"lr": lr, "adamw_lr": 0.05}
    return RuleTraits({"adamw_lr": 0}, convergence_arguments, **NEWTON_SCHULZ, **fields)


TRAITS = {
    "normuon": make_grouped_traits(0.05),
    "adamuon": make_grouped_traits(0.2),
    "adago": make_grouped_traits(0.2, exemptions={"zero_lr": "`eps` is the smallest step size."}),
    "distributedmuon": make_grouped_traits(0.05),
    "muonclip": RuleTraits(
        {"adamw_lr": 0, "qk_clip_threshold": 200}, {"lr": 0.2, "adamw_lr": 0.05}, **NEWTON_SCHULZ
    ),
    "scion": RuleTraits(unrecorded_arguments=NS_DTYPE),
    "scionlight": RuleTraits(unrecorded_arguments=NS_DTYPE),
    "dion2": RuleTraits(constant_arguments=("ns_steps", "fraction"), unrecorded_arguments=NS_DTYPE),
    "dion": RuleTraits(constant_arguments=("rank",)),
    "spectralsphere": RuleTraits(
        {"solver_max_iterations": 2, "power_iteration_steps": 2, "msign_steps": 2},
        constant_arguments=("power_iteration_steps", "msign_steps", "solver_max_iterations"),
        exemptions=READS_WEIGHTS,
    ),
    "muonhyperball": RuleTraits(
        **NEWTON_SCHULZ, exemptions=READS_WEIGHTS, project=project_onto_sphere
    ),
    "hyperballadamw": RuleTraits(exemptions=READS_WEIGHTS, project=project_onto_sphere),
    "muown": RuleTraits(**NEWTON_SCHULZ, exemptions=READS_WEIGHTS),
    "polargrad": RuleTraits(**NEWTON_SCHULZ),
    "spel": RuleTraits(**NEWTON_SCHULZ, exemptions=PROJECTS, project=project_onto_stiefel),
    "iso": RuleTraits(
        convergence_arguments={"lr": 0.1, "momentum": 0.5},
        exemptions=READS_WEIGHTS,
        project=project_onto_spectrum,
    ),
    **dict.fromkeys(
        ("obliquesgd", "obliqueadam"),
        RuleTraits(constant_arguments=("dim",), exemptions=PROJECTS, project=project_onto_oblique),
    ),
    "muonlaprop": RuleTraits(unrecorded_arguments=NS_DTYPE),
    **dict.fromkeys(("ortholaprop", "laproportho"), RuleTraits(exemptions=READS_WEIGHTS)),
    "orthograd": RuleTraits(exemptions=READS_WEIGHTS, project=project_onto_sphere),
}
