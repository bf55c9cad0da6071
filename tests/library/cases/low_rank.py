"""Rules that project the gradient. Their references get optdsl's samples and signs."""

import importlib

import numpy as np

from tests.library.declarations import RuleTraits, make_cases
from tests.library.peers import formula_peer, step_without_closure, torch_peer
from tests.library.problem import TRANSFORM_RATE, ComparisonCase


def make_peer(rule, label):
    def build_optimizer(params, case):
        adapter = importlib.import_module("tests.library.references.low_rank_adapter")
        return getattr(adapter, f"build_{rule}")(params, case)

    return torch_peer(build_optimizer, label, step=step_without_closure, flatten=True)


def update_with_limited_growth(state, w, g, t, gamma=1.01, eps=1e-8):
    if t > 1:
        g = g * min(1, gamma * (state["norm"] + eps) / np.linalg.norm(g))
    state["norm"] = np.linalg.norm(g)
    return w - TRANSFORM_RATE * g


ADAM = {"lr": 0.05, "beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.1}
PROJECTION = {"update_proj_gap": 3, "scale": 0.5}
RANK_TWO = ADAM | PROJECTION | {"rank": 2}
SWITCHING = {"update_interval": 6, "rank": 3, "leading_basis": 1}
GALORE, APOLLO = make_peer("galore", "galore_torch"), make_peer("apollo", "apollo_torch")
FIRA, CONDA, ALICE = (make_peer(rule, "pytorch_optimizer") for rule in ("fira", "conda", "alice"))
SEEDED = {"options": {"seed": 0}}
MATRICES = {"parameter_names": ("vector", "tall", "wide")}

CASES = [
    *make_cases("galore", GALORE, {"rank": 2, "update_proj_gap": 3}, **MATRICES),
    ComparisonCase("galore", RANK_TWO, GALORE, parameter_names=("tall",)),
    *(
        ComparisonCase(
            "galore", {"rank": 2, "projection_type": side}, GALORE, parameter_names=names
        )
        for side, names in (("left", ("tall",)), ("right", ("wide",)))
    ),
    ComparisonCase("galore", {"rank": 2}, GALORE, parameter_names=("kernel", "embedding")),
    *make_cases("fira", FIRA, RANK_TWO | {"projection_type": "reverse_std"}, **MATRICES),
    ComparisonCase("fira", {"rank": 1}, FIRA, parameter_names=("tall",)),
    *make_cases("conda", CONDA, ADAM | PROJECTION | {"projection_type": "left"}, **MATRICES),
    *make_cases("apollo", APOLLO, RANK_TWO | {"correct_bias": False}, **MATRICES, **SEEDED),
    ComparisonCase(
        "apollo",
        {"rank": 1, "scale_type": "tensor", "scale": 128, "projection_type": "left"},
        APOLLO,
        parameter_names=("tall", "wide", "embedding"),
        **SEEDED,
    ),
    *make_cases(
        "alice",
        ALICE,
        {"weight_decay": 0.1} | SWITCHING,
        shapes={"vector": (5,), "large": (6, 7)},
        **SEEDED,
    ),
    # This matrix's complement has fewer vectors than a switch samples.
    ComparisonCase(
        "alice",
        ADAM
        | SWITCHING
        | {"beta3": 0.7, "alpha": 0.5, "alpha_c": 0.2, "gamma": 1.05, "weight_decouple": False},
        ALICE,
        shapes={"small": (4, 5)},
        **SEEDED,
    ),
    *make_cases(
        "psgdlra",
        make_peer("psgdlra", "heavyball"),
        {"lr": 0.05, "beta": 0.7, "weight_decay": 0.1, "rank": 2, "eps": 3.0, "precond_lr": 0.3}
        | {"preconditioner_update_probability": 0.5},
        parameter_names=("vector", "tall"),
        **SEEDED,
    ),
    *make_cases(
        "limit_norm_growth",
        formula_peer(update_with_limited_growth),
        {"gamma": 0.9, "eps": 0.01},
        parameter_names=("vector", "tall"),
    ),
]
TRAITS = {
    **{
        rule: RuleTraits(arguments={"rank": 2, "update_proj_gap": 3}, constant_arguments=("rank",))
        for rule in ("galore", "fira", "apollo")
    },
    "psgdlra": RuleTraits(constant_arguments=("rank",)),
    "conda": RuleTraits(arguments={"update_proj_gap": 3}),
    "alice": RuleTraits(
        arguments={"rank": 3, "leading_basis": 1, "update_interval": 3},
        constant_arguments=("rank", "leading_basis"),
    ),
}
SAMPLED_RULES = ["galore"]
