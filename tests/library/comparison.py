"""Runs a case with the standard library, and compares it with the recorded reference weights."""

import functools

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from optdsl.compiler import list_rule_arguments
from optdsl.frontend.semantic.modules import collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from tests.library.catalog import get_recorded_weights
from tests.library.problem import TRANSFORM_RATE, get_curvature, run_descent
from tests.support.backend_configs import BackendConfig, to_numpy

NUMPY_CONFIG = BackendConfig("numpy", "numpy")
_CLOSURE_FUNCTIONS = {"gradient_at", "loss_at", "hessian_product"}


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


@functools.cache
def list_input_names(*rules):
    """Return the inputs that `rules` declare, and "closure" if they evaluate the model."""
    names = set()
    for definition in collect_reachable_definitions([std[rule].definition for rule in rules]):
        for node in walk.iter_nodes(definition.declaration):
            if isinstance(node, syntax.Input):
                names.add(node.name.text)
            elif isinstance(node, syntax.Call) and node.function.text in _CLOSURE_FUNCTIONS:
                names.add("closure")
    return names


def select_inputs(rule, inputs):
    return {name: value for name, value in inputs.items() if name in list_input_names(rule)}


def build_case_optimizer(case, **options):
    optimizer = std[case.rule](**case.arguments, **case.options | options)
    for name, arguments in reversed(case.wrappers):
        optimizer = std[name](optimizer, **arguments)
    return optimizer


def make_case_step(case, optimizer, config=NUMPY_CONFIG):
    """Return `step(params, grads, inputs, t)`, which passes the needed inputs and closure."""
    input_names = list_input_names(case.rule, *case.tested_rules)
    update = config.make_step_function(optimizer)

    def run_step(params, grads, inputs, t, compute_gradients=case.compute_gradients):
        inputs = {name: value for name, value in inputs.items() if name in input_names}
        if "closure" not in input_names:
            return update(params, grads, **inputs)

        def evaluate_closure():
            new_grads, new_inputs = compute_gradients(to_numpy(model), t)
            new_grads = config.copy_arrays(new_grads)
            for name, x in model.items() if config.library == "mlx" else ():
                # This term is zero, and gives `hessian_product` the gradient's derivative.
                curvature = mx.array(get_curvature(name, x.shape), x.dtype)
                new_grads[name] += curvature * (x - mx.stop_gradient(x))
            return new_inputs["loss"], new_grads

        model, grads, inputs = map(config.copy_arrays, (params, grads, inputs))
        optimizer.update(model, grads, **inputs, closure=evaluate_closure)
        return to_numpy(model)

    return run_step


def run_optimizer(case, optimizer, config, dtype):
    return run_descent(
        case,
        make_case_step(case, optimizer, config),
        lambda params: to_numpy(optimizer.evaluation_parameters(config.copy_arrays(params))),
        dtype,
    )


def _run_transform(case, transform, config, dtype):
    state = None

    def run_step(params, grads, inputs, t):
        nonlocal state
        result, state = transform.transform(
            config.copy_arrays(grads), state, config.copy_arrays(params)
        )
        return {name: params[name] - TRANSFORM_RATE * x for name, x in to_numpy(result).items()}

    return run_descent(case, run_step, dtype=dtype)


def run_case(case, config, dtype):
    run_rule = _run_transform if std[case.rule].kind == "transform" else run_optimizer
    return run_rule(case, build_case_optimizer(case, backend=config.backend, seed=0), config, dtype)


def assert_matches_reference(case, config, dtype):
    expected, actual = get_recorded_weights(case), run_case(case, config, dtype)
    assert actual.dtype == dtype
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=case.get_tolerance(dtype), equal_nan=case.injects_non_finite
    )


def list_rules_in_directory(directory):
    """Return the names of the rules in one subdirectory of the library."""
    return [name for name in std if f"/{directory}/" in std[name].definition.module.source.name]


def find_untested_arguments(rule, calls):
    """Return the arguments of `rule` that have their default values in all `calls`."""
    return [
        name
        for argument in list_rule_arguments(std[rule].definition)
        for name, default in [(argument.name, argument.literal_default)]
        if argument.default_source and all(call.get(name, default) == default for call in calls)
    ]
