"""Runs a case on any optax transformation, in float64."""

import inspect
import operator

import jax
import numpy as np
import optax

from optdsl.experiments.timing.optimizer_mappings import convert_optax_arguments
from tests.library.problem import get_center, get_curvature, get_noise, run_descent

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_jit", True)


def build_transformation(path, arguments):
    factory = operator.attrgetter(path)(optax)
    parameters = inspect.signature(factory).parameters
    if callable(rate := arguments.get("lr")):
        # Arithmetic on optax's int32 counter would give a float32 rate.
        arguments["lr"] = lambda count: rate(int(count))
    if "betas" in parameters:
        defaults = parameters["betas"].default
        arguments["betas"] = tuple(map(arguments.pop, ("beta1", "beta2"), defaults))
    accepted = {name: arguments.pop(name) for name in parameters.keys() & arguments.keys()}
    return factory(**accepted, **convert_optax_arguments(arguments))


def run_case(case, source, rename, fixed):
    def to_jax(tree):
        return {name: jax.numpy.array(x) for name, x in tree.items()}

    def run_step(params, grads, inputs, t):
        def compute_loss(tree):
            return sum(
                jax.numpy.sum(
                    get_curvature(name, x.shape)
                    * (x - get_center(name, x.shape) - get_noise(name, x.shape, t)) ** 2
                )
                / 2
                for name, x in tree.items()
            )

        nonlocal state
        params, grads = to_jax(params), to_jax(grads)
        extra = {"value": inputs["loss"], "grad": grads, "value_fn": compute_loss}
        updates, state = reference.update(grads, state, params, **extra)
        return {name: np.array(params[name] + updates[name]) for name in params}

    arguments = fixed | {rename.get(name, name): x for name, x in case.arguments.items()}
    reference = optax.with_extra_args_support(
        source(case) if callable(source) else build_transformation(source, arguments)
    )
    state = reference.init(to_jax(case.make_initial_params()))
    return run_descent(case, run_step)
