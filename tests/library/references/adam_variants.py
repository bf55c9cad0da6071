"""Peers of Adam's variants, each adjusted where its rule's docstring states a difference.

The peers' packages are imported only when a case is recorded.
"""

import functools
import pkgutil
from unittest import mock

from tests.library.peers import (
    Peer,
    heavyball_peer,
    join_tuple_arguments,
    optax_peer,
    torch_peer,
)


def build_pytorch_optimizer(params, case, **overrides):
    """Return pytorch_optimizer's class for `case`. An override of None removes an argument."""
    reference = pkgutil.resolve_name("pytorch_optimizer:load_optimizer")(case.rule)
    arguments = {name: x for name, x in (case.arguments | overrides).items() if x is not None}
    return reference(list(params.values()), **join_tuple_arguments(reference, arguments))


def make_adjusted_peer(build=build_pytorch_optimizer, step=None):
    return torch_peer(build, "pytorch_optimizer", step=step)


def evaluate_slow_weights(optimizer, key):
    """Give a peer with a built-in Lookahead the `eval` method that the adapter calls."""

    def copy_slow_weights():
        for param, state in optimizer.state.items():
            param.data.copy_(state[key])

    optimizer.eval = copy_slow_weights
    return optimizer


def make_heavyball_peer(name):
    """These classes accept `eps` but do not pass it on, so it replaces the functions' default."""

    def run_case(case):
        compute_root = pkgutil.resolve_name("heavyball.utils:eps_sqrt")
        eps = case.arguments.get("eps", 1e-8)
        with mock.patch("heavyball.utils.eps_sqrt", lambda x, _: compute_root(x, eps)):
            return heavyball_peer(name).run_case(case)

    return Peer("heavyball", run_case)


def _build_acprop(case):
    """`g - m[t]` is `beta1 * (g - m[t - 1])`, so optax's second moment only needs rescaling."""
    import optax

    arguments = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-16, "eps_root": 1e-16}
    arguments |= case.arguments
    beta1, eps = arguments["beta1"], arguments["eps"]
    first_scale = (1 + eps / beta1) / (1 + eps)
    return optax.chain(
        optax.contrib.scale_by_acprop(
            beta1, arguments["beta2"], eps / beta1, arguments["eps_root"] / beta1**2
        ),
        optax.scale_by_schedule(lambda count: 1 / beta1 if count else first_scale),
        optax.add_decayed_weights(arguments.get("weight_decay", 0)),
        optax.scale(-arguments["lr"]),
    )


def _build_simplified_ademamix(case):
    """optax's rule, with pytorch_optimizer's warm-up of `beta1`, less the 1e-8 that it adds."""
    import optax
    from pytorch_optimizer import SimplifiedAdEMAMix

    arguments = dict(case.arguments)
    beta1, start = arguments.pop("beta1", 0.99), arguments.pop("min_beta1", 0.9)
    warmup, rate = arguments.pop("beta1_warmup", 0), arguments.pop("lr", 1e-4)

    def compute_beta1(count):
        if count + 1 >= warmup:
            return beta1
        schedule = SimplifiedAdEMAMix.linear_hl_warmup_scheduler
        return schedule(int(count) + 1, beta1 - 1e-8, start - 1e-8, warmup)

    factory = optax.inject_hyperparams(optax.contrib.simplified_ademamix)
    return factory(rate, b1=compute_beta1, b2=arguments.pop("beta2", 0.95), **arguments)


def _build_adamc(params, case):
    from timm.optim import AdamWLegacy

    arguments = {"lr": 1e-3, "weight_decay": 0} | case.arguments
    arguments["amsgrad"] = arguments.pop("ams_bound", False)
    arguments["corrected_weight_decay"] = arguments.pop("normalized", True)
    max_lr = arguments.pop("max_lr", arguments["lr"])
    optimizer = AdamWLegacy(list(params.values()), **join_tuple_arguments(AdamWLegacy, arguments))
    optimizer.param_groups[0]["max_lr_snapshot"] = max_lr
    return optimizer


def step_with_summed_alignment(optimizer, closure, inputs):
    """Sum the products of the normalized momentum and gradient over the whole tensor."""

    def normalize(x, p, dim):
        unit = x / x.norm(p).clamp_min(1e-12)
        unit.mul_ = lambda other: (unit * other).sum()
        return unit

    with mock.patch("pytorch_optimizer.optimizer.tam.normalize", normalize):
        optimizer.step(closure)


def _build_bcos(params, case):
    """Undo the momentum's update, which precedes the peer's conditional estimate."""
    optimizer = build_pytorch_optimizer(params, case, foreach=False)
    estimate = optimizer.compute_v
    optimizer.compute_v = lambda grad, m, beta, beta2: estimate(
        grad, (m - (1 - beta) * grad) / beta, beta, beta2
    )
    return optimizer


def _step_focus(optimizer, closure, inputs):
    """At step 1 the average equals the weights, and the peer takes the sign of a rounding error."""
    group = optimizer.param_groups[0]
    gamma = group["gamma"]
    if not optimizer.state and group["weight_decay"] == 0:
        group["gamma"] = 0
    optimizer.step(closure)
    group["gamma"] = gamma


def _step_grokfast(optimizer, closure, inputs):
    """Start the slow component at the first filtered gradient."""
    group = optimizer.param_groups[0]
    if group.get("step") == group["grokfast_after_step"]:
        for param, state in optimizer.state.items():
            state["grok_exp_avg"].copy_(param.grad)
    optimizer.step(closure)


def _build_padam(params, case):
    """With `ams_bound`, the root of each second moment is its running maximum."""
    import torch

    def compute_largest_root(state):
        state["root"] = torch.maximum(state["root"], torch.sqrt(state["exp_avg_sq"]))
        return state["root"].clone()

    optimizer = build_pytorch_optimizer(params, case, ams_bound=None, foreach=False)
    for param in params.values() if case.arguments.get("ams_bound", True) else ():
        state = optimizer.state[param]
        state.update({key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq", "root")})
        state["exp_avg_sq"].sqrt = functools.partial(compute_largest_root, state)
    return optimizer


def _build_ranger(params, case):
    optimizer = build_pytorch_optimizer(params, case, degenerated_to_sgd=True)
    return evaluate_slow_weights(optimizer, "slow_buffer")


def _build_amos(params, case):
    """The peer's decay has `-extra_l2 / 2` for the paper's `extra_l2`."""
    optimizer = build_pytorch_optimizer(params, case)
    optimizer.param_groups[0]["extra_l2"] *= -2
    return optimizer


def _build_ranger21(params, case):
    """The peer normalizes each gradient twice, which differs from once only through its 1e-8."""
    total_steps = case.arguments.get("num_iterations", 10**9)
    optimizer = build_pytorch_optimizer(params, case, num_iterations=total_steps, foreach=False)
    update_params = optimizer._step_per_param

    def update_without_preprocessing(*arguments):
        with mock.patch.object(optimizer, "_preprocess_gradient"):
            update_params(*arguments)

    optimizer._step_per_param = update_without_preprocessing
    return evaluate_slow_weights(optimizer, "lookahead_params")


def _build_swats(params, case):
    """Give the peer the whole model as one vector, so that its estimate is model-wide."""
    import torch

    tensors = list(params.values())
    vector = torch.nn.utils.parameters_to_vector(tensors).detach()
    torch.nn.utils.vector_to_parameters(vector, tensors)
    optimizer = build_pytorch_optimizer({"model": vector}, case)
    optimizer.tensors = tensors
    return optimizer


def _step_swats(optimizer, closure, inputs):
    import torch

    vector = optimizer.param_groups[0]["params"][0]
    vector.grad = torch.cat([x.grad.flatten() for x in optimizer.tensors])
    optimizer.step()


def _generate_magma_masks(case):
    """Yield the masks that the library draws for `case`, by step and then by parameter."""
    import numpy as np

    from optdsl import std

    probability = case.wrappers[0][1].get("mask_prob", 0.5)
    probe = std.magma(std.sgd(lr=1, backend="numpy", **case.options), mask_prob=probability)
    while True:
        params = {name: np.zeros(shape) for name, shape in case.parameter_shapes.items()}
        probe.update(params, {name: np.ones_like(x) for name, x in params.items()})
        yield from (float(x.any()) for x in params.values())


def _run_magma(case):
    import torch
    from pytorch_optimizer import Magma

    def build_optimizer(params, case):
        inner = torch.optim.Adam(params.values(), **case.arguments)
        return Magma(inner, moment_key=None, foreach=False, **case.wrappers[0][1])

    masks = _generate_magma_masks(case)
    with mock.patch("torch.bernoulli", lambda _: torch.tensor(next(masks))):
        return torch_peer(build_optimizer).run_case(case)


ACPROP = optax_peer(_build_acprop)
ADAMC = torch_peer(_build_adamc, "timm")
ADATAM = make_adjusted_peer(
    functools.partial(build_pytorch_optimizer, foreach=False), step_with_summed_alignment
)
AMOS = make_adjusted_peer(_build_amos)
BCOS = make_adjusted_peer(_build_bcos)
FOCUS = make_adjusted_peer(step=_step_focus)
GROKFAST = make_adjusted_peer(step=_step_grokfast)
MAGMA = Peer("pytorch_optimizer", _run_magma)
PADAM = make_adjusted_peer(_build_padam)
RANGER = make_adjusted_peer(_build_ranger)
RANGER21 = make_adjusted_peer(_build_ranger21)
SIMPLIFIED_ADEMAMIX = optax_peer(_build_simplified_ademamix)
SWATS = make_adjusted_peer(_build_swats, _step_swats)
