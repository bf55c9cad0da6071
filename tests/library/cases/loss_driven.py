"""The EmoNavi family, whose rate follows the trend of the loss."""

import math
from unittest import mock

from tests.library.declarations import make_cases
from tests.library.peers import pytorch_optimizer_peer
from tests.library.problem import ComparisonCase

SMALL = {"parameter_names": ("vector", "tall")}
SHADOWED = {"lr": 0.02, "beta1": 0.8, "use_shadow": True, "weight_decay": 0.2}
COUPLED = {"weight_decay": 0.5, "weight_decouple": False}


def step_with_long_average(optimizer, closure, inputs):
    """The peer chooses its divisor by comparing two expressions that differ only by rounding."""

    def compute_trend(averages):
        return math.tanh((averages["long"] - averages["short"]) / max(averages["long"], 1e-5))

    with mock.patch("pytorch_optimizer.optimizer.emonavi.compute_scalar", compute_trend):
        optimizer.step(closure)


def compute_falling_then_rising_loss(params, grads, t):
    """The trend of this loss passes every threshold of the rules."""
    return {"loss": 1.0 if not t else 0.05 if t < 11 else 2.5}


PEER = pytorch_optimizer_peer(step=step_with_long_average)
CASES = [
    case
    for rule, arguments in [
        ("emonavi", {"beta2": 0.9, "shadow_weight": 0.3, "eps": 1e-2}),
        ("emolynx", {"beta2": 0.9}),
        ("emofact", {}),
    ]
    for case in (
        *make_cases(rule, PEER, COUPLED, **SMALL),
        ComparisonCase(
            rule,
            SHADOWED | arguments,
            PEER,
            compute_inputs=compute_falling_then_rising_loss,
            **SMALL,
        ),
    )
]
