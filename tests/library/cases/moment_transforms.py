"""The transforms that keep moving averages. The rules that call them are compared with peers."""

import numpy as np

from tests.library.declarations import make_cases
from tests.library.peers import formula_peer, optax_peer
from tests.library.problem import TRANSFORM_RATE


def build_first_moment(case):
    import optax

    average = optax.ema(
        case.arguments.get("beta", 0.9), case.arguments.get("bias_correction", True)
    )
    return optax.chain(average, optax.scale(-TRANSFORM_RATE))


def apply_second_moment(state, w, g, t, beta=0.999, amsgrad=False, bias_correction=True):
    state["v"] = beta * state["v"] + (1 - beta) * g**2
    state["largest"] = np.maximum(state["largest"], state["v"])
    correction = 1 - beta**t if bias_correction else 1
    return w - TRANSFORM_RATE * state["largest" if amsgrad else "v"] / correction


def apply_positive_negative_momentum(state, w, g, t, beta1=0.9, beta0=1):
    state[t] = beta1**2 * state[t - 2] + (1 - beta1**2) * g
    direction = (1 + beta0) * state[t] - beta0 * state[t - 1]
    return w - TRANSFORM_RATE * direction / np.hypot(1 + beta0, beta0)


def apply_torque_aware_momentum(state, w, g, t, beta=0.9, decay_rate=0.9, eps=1e-8):
    m = state["m"]
    cosine = np.sum(m * g) / (np.linalg.norm(m) * np.linalg.norm(g)) if t > 1 else 0
    state["s"] = decay_rate * state["s"] + (1 - decay_rate) * cosine
    state["m"] = beta * m + (eps + (1 + state["s"]) / 2) * g
    return w - TRANSFORM_RATE * state["m"]


CASES = [
    *make_cases(
        "first_moment", optax_peer(build_first_moment), {"beta": 0.7, "bias_correction": False}
    ),
    # Subtracting a square diverges for the other parameters, whose gradients are larger.
    *make_cases(
        "second_moment",
        formula_peer(apply_second_moment),
        {"beta": 0.95, "amsgrad": True, "bias_correction": False},
        parameter_names=("number", "vector"),
    ),
    *make_cases(
        "positive_negative_momentum",
        formula_peer(apply_positive_negative_momentum),
        {"beta1": 0.7, "beta0": 0.5},
    ),
    *make_cases(
        "torque_aware_momentum",
        formula_peer(apply_torque_aware_momentum),
        {"beta": 0.7, "decay_rate": 0.6, "eps": 1e-2},
    ),
]
