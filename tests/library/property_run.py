"""Runs any optimizer or wrapper on the quadratic problem, with the inputs that it needs."""

from dataclasses import replace

import numpy as np
import pytest

from optdsl import std
from optdsl.compiler import list_rule_arguments
from tests.library import catalog
from tests.library.comparison import NUMPY_CONFIG, build_case_optimizer, make_case_step

EXHAUSTIVE = pytest.mark.exhaustive


class PropertyRun:
    """One rule on a vector and a matrix of its first case, or else on all of that case's shapes.

    Arguments that neither `arguments` nor the rule's traits give have their defaults.
    """

    def __init__(self, rule_name, arguments=(), dtype=np.float32, config=NUMPY_CONFIG, **options):
        case, traits = catalog.get_cases(rule_name)[0], catalog.get_traits(rule_name)
        arguments = traits.arguments | dict(arguments)
        if case.wrappers:
            case = replace(case, wrappers=((rule_name, arguments),), injects_non_finite=False)
        else:
            case = replace(case, arguments=arguments)
        if not case.shapes and "tall" in case.parameter_names:
            names = [name for name in case.parameter_names if name in ("vector", "tall")]
            case = replace(case, parameter_names=names)
        self.case, self.config, self.params = case, config, case.make_initial_params(dtype)
        self.optimizer = build_case_optimizer(case, backend=config.backend, seed=0, **options)
        self.tested_name = max(self.params, key=lambda name: self.params[name].ndim)

    def run_step(self, t, edit_gradients=lambda grads: None):
        """Apply update `t` of the quadratic problem, which has no noise if `t` is None."""

        def compute_gradients(params, t):
            # The loss excludes masked weights.
            unmasked = {
                name: np.where(x == -np.inf, np.zeros_like(x), x) for name, x in params.items()
            }
            grads, inputs = self.case.compute_gradients(unmasked, t)
            edit_gradients(grads)
            return grads, inputs

        run_step = make_case_step(self.case, self.optimizer, self.config)
        grads, inputs = compute_gradients(self.params, t)
        self.params = run_step(self.params, grads, inputs, t, compute_gradients)

    def get_tested_weights(self):
        return self.params[self.tested_name]

    def is_finite(self):
        return all(np.isfinite(x).all() for x in self.params.values())


def is_exempt(rule_name, property_name):
    return property_name in catalog.get_traits(rule_name).exemptions


def has_argument(rule_name, name):
    return any(x.name == name for x in list_rule_arguments(std[rule_name].definition))


def parametrize_sampled_optimizers(argument_name):
    """Parametrize a test over all optimizers. Those that are not sampled are `exhaustive`."""
    parameters = [
        pytest.param(name, marks=[] if name in catalog.SAMPLED_RULES else EXHAUSTIVE)
        for name in std
        if std[name].kind == "optimizer"
    ]
    return pytest.mark.parametrize(argument_name, parameters)
