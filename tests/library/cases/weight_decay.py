"""Cautious weight decay, and the rules that add pytorch_optimizer's decay options to another."""

from dataclasses import replace

from tests.library.declarations import make_cases, make_wrapper_cases
from tests.library.peers import Peer, heavyball_peer, pytorch_optimizer_peer

SMALL = {"parameter_names": ("vector", "tall")}
COUPLED = {"weight_decay": 0.5, "weight_decouple": False}


def run_cautious_adamw(case):
    arguments = case.arguments | {"weight_decay": 0.1} | case.wrappers[0][1]
    peer = heavyball_peer("AdamW", fixed={"cautious_weight_decay": True})
    return peer.run_case(replace(case, arguments=arguments))


CASES = [
    *make_cases(
        "stableadamw",
        pytorch_optimizer_peer(),
        {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.2, "eps": 0.1},
        COUPLED,
        **SMALL,
    ),
    *make_cases(
        "signsgd",
        pytorch_optimizer_peer(),
        {"lr": 0.05, "momentum": 0.6, "weight_decay": 0.2},
        {"momentum": 0, **COUPLED},
        **SMALL,
    ),
    # HeavyBall's `eps` is a floor on the denominator, so the two agree only if it is negligible.
    *make_wrapper_cases(
        "cautious_weight_decay",
        "adam",
        {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 1e-14},
        Peer("heavyball", run_cautious_adamw),
        {"weight_decay": 0.7},
        **SMALL,
    ),
]
