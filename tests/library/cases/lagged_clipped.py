"""Clipping by the previous step's global norm. No peer has it, so the reference is a formula."""

import numpy as np

from tests.library.declarations import RuleTraits, make_wrapper_cases
from tests.library.peers import Peer
from tests.library.problem import run_descent


def run_lagged_sgd(case):
    max_norm, norms = case.wrappers[0][1].get("max_norm", 1), [0]

    def run_step(params, grads, inputs, t):
        rates = {
            name: case.arguments["lr"]
            * min(1, max_norm / (max(norms[-1], np.linalg.norm(grad)) + 1e-6))
            for name, grad in grads.items()
        }
        norms.append(np.sqrt(sum(np.sum(grad**2) for grad in grads.values())))
        return {name: np.array(params[name] - rates[name] * grads[name]) for name in params}

    return run_descent(case, run_step)


CASES = make_wrapper_cases(
    "lagged_clipped", "sgd", {"lr": 0.05}, Peer("formula", run_lagged_sgd), {"max_norm": 4}
)
TRAITS = {"lagged_clipped": RuleTraits(exemptions={"nan_propagation": "It counts as 0."})}
