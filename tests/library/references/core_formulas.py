"""Published formulas in plain NumPy, for the rules and arguments that no package implements.

Each update function takes one parameter's `state`, weight `w`, gradient `g` and 1-based step `t`.
"""

import numpy as np
from scipy.linalg import fractional_matrix_power

from tests.library.peers import formula_peer


def update_sgd(state, w, g, t, lr, momentum, dampening, nesterov):
    """SGD as in burn, which allows dampening with Nesterov momentum."""
    state["v"] = g if t == 1 else momentum * state["v"] + (1 - dampening) * g
    return w - lr * (g + momentum * state["v"] if nesterov else state["v"])


def update_shampoo(state, w, g, t, lr, eps, momentum, max_precond_dim):
    """The paper's algorithm for tensors, on one axis or two, with its diagonal variant."""
    u = g = g.reshape(len(g), -1) if g.ndim > 2 else g
    for axis, length in enumerate(g.shape):
        unfolded = np.moveaxis(g, axis, 0).reshape(length, -1)
        state[axis] = state[axis] + unfolded @ unfolded.T
        gram = state[axis] + eps * np.eye(length)
        gram = np.diag(np.diag(gram)) if length > max_precond_dim else gram
        root = fractional_matrix_power(gram, -1 / (2 * g.ndim))
        u = np.moveaxis(np.tensordot(root, u, (1, axis)), 0, axis)
    state["v"] = momentum * state["v"] + u.reshape(w.shape)
    return w - lr * state["v"]


def preprocess_gradient(w, g, gradient_rescale=1, clip_min=None, clip_max=None, **regularizer):
    """Apply the gradient preprocessing that MPSNNOptimizers.h specifies for every optimizer."""
    penalty = {"none": 0, "l1": np.sign(w), "l2": w}[regularizer.get("regularization", "none")]
    scale = regularizer.get("regularization_scale", 0)
    return gradient_rescale * np.clip(g, clip_min, clip_max) + scale * penalty


def update_mps_sgd(state, w, g, t, lr=1e-3, momentum=0, nesterov=False, **descriptor):
    g = preprocess_gradient(w, g, **descriptor)
    if nesterov:
        state["m"] = momentum * state["m"] + g
        return w - lr * (g + momentum * state["m"])
    state["m"] = momentum * state["m"] + lr * g
    return w - state["m"]


def update_mps_rmsprop(state, w, g, t, lr=1e-3, decay=0.9, eps=1e-8, **descriptor):
    g = preprocess_gradient(w, g, **descriptor)
    state["s"] = decay * state["s"] + (1 - decay) * g * g
    return w - lr * g / (np.sqrt(state["s"]) + eps)


def update_mps_adam(
    state, w, g, t, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, **descriptor
):
    g = preprocess_gradient(w, g, **descriptor)
    state["m"] = beta1 * state["m"] + (1 - beta1) * g
    state["v"] = beta2 * state["v"] + (1 - beta2) * g * g
    state["v_effective"] = np.maximum(state["v_effective"], state["v"]) if amsgrad else state["v"]
    return w - lr * np.sqrt(1 - beta2**t) / (1 - beta1**t) * state["m"] / (
        np.sqrt(state["v_effective"]) + eps
    )


FORMULAS = {
    "sgd": update_sgd,
    "shampoo": update_shampoo,
    "mps_sgd": update_mps_sgd,
    "mps_rmsprop": update_mps_rmsprop,
    "mps_adam": update_mps_adam,
}


def run_case(case):
    return formula_peer(FORMULAS[case.rule]).run_case(case)
