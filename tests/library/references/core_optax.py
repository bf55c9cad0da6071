"""optax, with its own defaults. A required argument gets the standard library's default here."""

import jax
import numpy as np
import optax
import torch
from optax import contrib
from torch.optim.swa_utils import get_ema_multi_avg_fn

from optdsl.experiments.timing.optimizer_mappings import convert_optax_arguments
from tests.library.problem import TRANSFORM_RATE, run_descent

jax.config.update("jax_enable_x64", True)
# Tracing would hide the arrays from the clipping that PyTorch performs.
jax.config.update("jax_disable_jit", True)


def make_factory(reference, default_lr):
    def build_transformation(lr=default_lr, **arguments):
        # Arithmetic on optax's int32 counter would give a float32 rate.
        rate = (lambda count: lr(int(count))) if callable(lr) else lr
        return reference(rate, **convert_optax_arguments(arguments))

    return build_transformation


def make_betas_factory(reference):
    return lambda lr=1, beta1=0.9, beta2=0.999, **rest: reference(lr, (beta1, beta2), **rest)


def make_transform_factory(reference):
    return lambda **arguments: optax.chain(reference(**arguments), optax.sgd(TRANSFORM_RATE))


def build_yogi(lr=0.01, beta1=0.9, beta2=0.999, **arguments):
    return optax.chain(optax.scale_by_yogi(beta1, beta2, **arguments), optax.sgd(lr))


def build_dog(lr=1, init_step=1e-6, init_step_type="heuristic", **arguments):
    return contrib.dog(lr, (init_step_type, init_step), **arguments)


def build_polyak(lr=1.0, scaling=1.0, **arguments):
    """`polyak_sgd` as documented. Its code scales first, and so divides by the scaled norm."""
    return optax.chain(optax.scale_by_polyak(max_learning_rate=lr, **arguments), optax.sgd(scaling))


def build_sophia(**arguments):
    hessian_passthrough = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda _, state, params, hessian, **others: (hessian, state)
    )
    return make_factory(contrib.sophia, 1e-4)(hessian_diagonal_fn=hessian_passthrough, **arguments)


def apply_per_tensor(build_transformation):
    """Return a stateless transform that is built for, and applied to, each tensor separately."""
    return optax.stateless_with_tree_map(lambda g, p: build_transformation(g).update(g, (), p)[0])


def build_adaptive_clip(clipping=0.01, **arguments):
    """optax's units lie along the last axis by default."""

    def build_transformation(g):
        axis = tuple(range(1, g.ndim)) if g.ndim > 1 else None
        return optax.adaptive_grad_clip(clipping, axis=axis, **arguments)

    return apply_per_tensor(build_transformation)


def build_norm_clip(max_norm, eps):
    assert eps == 0
    return apply_per_tensor(lambda _: optax.clip_by_global_norm(max_norm))


def build_global_norm_clip(max_norm, eps):
    assert eps == 0
    return optax.clip_by_global_norm(max_norm)


FACTORIES = {
    "adam": make_factory(optax.adam, 1e-3),
    "lion": make_factory(optax.lion, 1e-4),
    "lamb": make_factory(optax.lamb, 1e-3),
    "lars": make_factory(optax.lars, 1),
    "adabelief": make_factory(optax.adabelief, 1e-3),
    "adan": make_factory(optax.adan, 1e-3),
    "yogi": build_yogi,
    "novograd": make_factory(optax.novograd, 1e-3),
    "sm3": make_factory(optax.sm3, 0.1),
    "fromage": make_factory(optax.fromage, 0.01),
    "sign_sgd": make_factory(optax.sign_sgd, 1e-3),
    "signum": make_factory(optax.signum, 1e-3),
    "adopt": make_factory(contrib.adopt, 1e-3),
    "ademamix": make_factory(contrib.ademamix, 1e-3),
    "sophia": build_sophia,
    "prodigy": make_betas_factory(contrib.prodigy),
    "dadapt_adam": make_betas_factory(contrib.dadapt_adamw),
    "dog": build_dog,
    "dowg": make_factory(contrib.dowg, 1),
    "polyak": build_polyak,
    "momo": make_factory(contrib.momo, 1.0),
    "clip_by_value": make_transform_factory(lambda clip_value=1: optax.clip(clip_value)),
    "clip_by_norm": make_transform_factory(build_norm_clip),
    "clip_by_global_norm": make_transform_factory(build_global_norm_clip),
    "clip_adaptively": make_transform_factory(build_adaptive_clip),
    "centralize": make_transform_factory(optax.centralize),
    "scale_by_rms": make_transform_factory(optax.scale_by_rms),
    "trust_ratio": make_transform_factory(optax.scale_by_trust_ratio),
}


def wrap_clipped(inner, max_norm=1):
    """Wrap `inner` in PyTorch's clipping, which has the same eps as the standard library."""

    def clip_gradients(grads, _):
        tensors = {name: torch.tensor(np.array(g)) for name, g in grads.items()}
        for tensor in tensors.values():
            tensor.grad = tensor.clone()
        torch.nn.utils.clip_grad_norm_(tensors.values(), max_norm)
        return {name: jax.numpy.array(tensor.grad.numpy()) for name, tensor in tensors.items()}

    return optax.chain(optax.stateless(clip_gradients), inner)


def wrap_accumulate(inner, k=4):
    return optax.MultiSteps(inner, k, accumulator_dtype=np.float64).gradient_transformation()


WRAPPERS = {
    "accumulate": wrap_accumulate,
    "skip_nonfinite": lambda inner, patience=np.inf: optax.apply_if_finite(inner, patience),
    "lookahead": lambda inner, k=5, alpha=0.5: optax.lookahead(inner, k, alpha),
    "clipped": wrap_clipped,
    # optax averages updates, not weights, so `run_case` computes this average with PyTorch.
    "ema": lambda inner, decay=None: inner,
}


def run_case(case):
    reference = FACTORIES[case.rule](**case.arguments)
    for name, arguments in reversed(case.wrappers):
        reference = WRAPPERS[name](reference, **arguments)
    reference = optax.with_extra_args_support(reference)
    wrappers, initial_params = dict(case.wrappers), case.make_initial_params()

    def to_jax(tree):
        # SM3 needs an axis.
        convert_array = np.atleast_1d if case.rule == "sm3" else np.asarray
        return {name: jax.numpy.array(convert_array(x)) for name, x in tree.items()}

    def to_numpy(tree):
        return {
            name: np.array(tree[name]).reshape(initial_params[name].shape)
            for name in initial_params
        }

    def run_step(_, grads, inputs, t):
        nonlocal params, state
        extra = {"value": inputs["loss"], "hessian": to_jax(inputs["hessian"])}
        updates, state = reference.update(to_jax(grads), state, params, **extra)
        params = optax.apply_updates(params, updates)
        weights = to_numpy(getattr(params, "fast", params))
        if "ema" in wrappers:
            tensors = [torch.tensor(x) for x in weights.values()]
            get_ema_multi_avg_fn(**wrappers["ema"])(list(average.values()), tensors, t)
        return weights

    def get_evaluation_weights(_):
        if "ema" in wrappers:
            return {name: x.numpy() for name, x in average.items()}
        return to_numpy(getattr(params, "slow", params))

    params = to_jax(initial_params)
    if "lookahead" in wrappers:
        params = optax.LookaheadParams.init_synced(params)
    state = reference.init(params)
    average = {name: torch.tensor(x) for name, x in initial_params.items()}
    return run_descent(case, run_step, get_evaluation_weights)
