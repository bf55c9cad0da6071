"""Peers of the SGD variants and of the factored rules, adjusted where a rule's docstring differs.

The peers' packages are imported only when a case is recorded.
"""

import functools
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np

from optdsl import std
from tests.library.peers import Peer, formula_peer, join_tuple_arguments, optax_peer, torch_peer
from tests.library.references.adam_variants import (
    build_pytorch_optimizer,
    make_adjusted_peer,
    step_with_summed_alignment,
)

_build_unbatched = functools.partial(build_pytorch_optimizer, foreach=False)


def _generate_updates(case, gradient=0, **arguments):
    """Yield the updates of zero weights by the library's rule, which reveal its random samples."""
    probe = std[case.rule](**arguments, **case.options, backend="numpy")
    while True:
        params = {name: np.zeros(shape) for name, shape in case.parameter_shapes.items()}
        probe.update(params, {name: np.full_like(x, gradient) for name, x in params.items()})
        yield params


def _decay_weights_first(step=lambda optimizer, closure, inputs: optimizer.step()):
    """These peers decay after they have used the gradient, so that an L2 penalty has no effect."""

    def run_step(optimizer, closure, inputs):
        group = optimizer.param_groups[0]
        settings = [group[key] for key in ("lr", "weight_decay", "weight_decouple")]
        for param in group["params"]:
            optimizer.apply_weight_decay(param.data, param.grad, *settings, fixed_decay=False)
        with mock.patch.object(optimizer, "apply_weight_decay"):
            step(optimizer, None, inputs)

    return run_step


def _build_adafactorbv(params, case):
    import torch
    from timm.optim import AdafactorBigVision

    arguments = {"lr": 1e-3} | case.arguments
    return AdafactorBigVision(params.values(), momentum_dtype=torch.float64, **arguments)


def _build_adammini(params, case):
    from adam_mini import Adam_mini

    arguments = dict(case.arguments)
    width = case.parameter_shapes["q_proj.weight"][1]
    # The peer infers the key heads from the size of a head. Heads of one row are output units.
    arguments["n_heads"] = arguments.pop("num_heads", width)
    arguments["n_kv_heads"] = arguments.pop("num_query_groups", None)
    arguments = join_tuple_arguments(Adam_mini, arguments)
    return Adam_mini(params.items(), dim=width, verbose=False, **arguments)


def _build_adamwsn(params, case):
    optimizer = _build_unbatched(params, case)
    group = optimizer.param_groups[0]
    group["sn"] = True
    for name, param in params.items():
        if param.ndim < 2 or "embed" in name:
            optimizer.state[param] = _SubsetState(1)
        elif group["subset_size"] == -1:
            optimizer.state[param] = _SubsetState(param[0].numel())
    return optimizer


class _SubsetState(dict):
    """A state that has `subset_size`, but is empty until the peer has created its moments."""

    def __init__(self, subset_size):
        super().__init__(subset_size=subset_size)

    def __len__(self):
        return super().__len__() - 1


def _build_lomo(params, case):
    from pytorch_optimizer import load_optimizer

    model = SimpleNamespace(parameters=params.values, named_parameters=params.items)
    return load_optimizer(case.rule)(model, **case.arguments)


def _step_lomo(optimizer, closure, inputs):
    """The closure replaces the backward passes, whose hooks would compute in float32."""
    loss, optimizer.loss_scale = SimpleNamespace(backward=lambda **_: closure()), 0
    if optimizer.clip_grad_norm:
        optimizer.grad_norm(loss)
    optimizer.fused_backward(loss, optimizer.lr)


def _clip_like_lomo(state, w, g, t, clip_grad_value=math.inf, clip_grad_norm=math.inf):
    """The case has one parameter, whose norm is the global norm."""
    scale = min(1, clip_grad_norm / (np.linalg.norm(g) + 1e-6))
    return w - 0.1 * scale * np.clip(g, -clip_grad_value, clip_grad_value)


def _subtract_inverse_rms(state, w, g, t, beta=0.999, eps=1e-30, min_dim_size_to_factor=1):
    """The sums of a moving average are the moving averages of the sums."""
    v = state["v"] = beta * state["v"] + (1 - beta) * (g**2 + eps)
    if g.ndim == 2 and min(g.shape) >= min_dim_size_to_factor:
        v = np.outer(v.sum(1), v.sum(0)) / v.sum()
    return w - 0.1 / np.sqrt(v)


def _update_racs(state, w, g, t, lr=1e-3, iterations=1):
    """Alternating least squares for a rank-one fit to the squared gradient."""
    squares = g.reshape(len(g), -1) ** 2
    column = np.ones(squares.shape[1])
    for _ in range(iterations):
        row = squares @ column / (column @ column)
        column = row @ squares / (row @ row)
    state["s"] = 0.9 * state["s"] + 0.1 * row
    state["q"] = 0.9 * state.get("q", 1) + 0.1 * column
    u = g / np.sqrt(np.outer(state["s"] + 1e-8, state["q"] + 1e-8)).reshape(g.shape)
    if t > 1:
        u *= min(1, 1.01 * (state["norm"] + 1e-8) / np.linalg.norm(u))
    state["norm"] = np.linalg.norm(u)
    return w - lr * 0.05 * u


def _build_sparseadam(params, case):
    from torch.optim import SparseAdam

    return SparseAdam(list(params.values()), **join_tuple_arguments(SparseAdam, case.arguments))


def _step_sparseadam(optimizer, closure, inputs):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = param.grad.to_sparse(1)
    optimizer.step()


def _build_adashift(params, case):
    optimizer = _build_unbatched(params, case, reduce_func=None)
    if case.arguments.get("reduce_func") == "none":
        optimizer.reduce_func = lambda squares: squares
    return optimizer


def _build_spam(params, case):
    import torch

    optimizer = _build_unbatched(params, case)
    updates = _generate_updates(case, 1, **case.arguments | {"lr": 1})

    def assign_masks(*_):
        for name, update in next(updates).items():
            if update.ndim == 2:
                optimizer.state[params[name]]["mask"] = torch.tensor(update != 0)

    optimizer.register_step_pre_hook(assign_masks)
    return optimizer


def _build_sara(params, case):
    return _build_unbatched(params, case, lr=case.arguments.get("lr", 7e-4))


def _step_sara(optimizer, closure, inputs):
    """Apply the peer's rank penalty to the case's one matrix, which it would skip as too small."""
    group = optimizer.param_groups[0]
    for param in group["params"]:
        if param.ndim == 2 and group["lambda_rank"]:
            mask = optimizer.state[param]["mask"]
            selected = param.grad[mask]
            optimizer.apply_rank_constraint(param.data, selected, mask, group["lambda_rank"])
            param.grad[mask] = selected
    optimizer.step()


def _build_ftrl(params, case):
    """Start `z` at the value that gives the initial weights."""
    optimizer = _build_unbatched(params, case)
    group = optimizer.param_groups[0]
    for param in params.values():
        z = -group["beta"] / group["lr"] * param.data
        optimizer.state[param].update(z=z, n=z * 0)
    return optimizer


def _step_ftrl(optimizer, closure, inputs):
    import torch

    power = -optimizer.param_groups[0]["lr_power"]
    with mock.patch("torch.sqrt", lambda x, out: torch.pow(x, power, out=out)):
        optimizer.step()


def _build_gravity(params, case):
    """With these arguments, the first update is minus a third of the standard normal sample."""
    import torch

    optimizer = _build_unbatched(params, case)
    group = optimizer.param_groups[0]
    for name, update in next(_generate_updates(case, lr=1, alpha=1, beta=0)).items():
        sample = torch.tensor(-3 * update)
        optimizer.state[params[name]]["v"] = group["alpha"] / group["lr"] * sample
    return optimizer


def _build_srmm(params, case):
    optimizer = _build_unbatched(params, case)
    for param in params.values():
        optimizer.state[param].update(mov_avg_grad=param.data * 0, mov_avg_param=param.data.clone())
    return optimizer


def _build_tam(params, case):
    optimizer = _build_unbatched(params, case)
    for param in params.values():
        optimizer.state[param].update(s=param.data * 0, momentum_buffer=param.data * 0)
    return optimizer


def _run_with_samples(case, peer, updates, scale):
    """Run an optax peer, which draws for the parameters in sorted order, on the given samples."""
    samples = (scale * update[name] for update in updates for name in sorted(update))
    with mock.patch("jax.random.normal", lambda *_, **__: next(samples)):
        return peer.run_case(case)


def _run_noisy_sgd(case):
    peer = optax_peer("noisy_sgd", fixed={"lr": 1e-3, "key": 0})
    return _run_with_samples(case, peer, _generate_updates(case, lr=1, eta=1, gamma=0), -1)


def _build_dpsgd(case):
    """Collect the gradients of one batch, and give optax their stack."""
    import optax

    arguments = {"lr": 1e-3, "l2_norm_clip": 1, "noise_multiplier": 1} | case.arguments
    batch_size, batch = arguments.pop("batch_size", 16), []
    reference = optax.contrib.dpsgd(arguments.pop("lr"), key=0, **arguments)

    def compute_updates(grads, state, params):
        batch.append(grads)
        if len(batch) < batch_size:
            return dict.fromkeys(grads, 0), state
        stacked = {name: np.stack([example[name] for example in batch]) for name in grads}
        batch.clear()
        return reference.update(stacked, state, params)

    return optax.GradientTransformation(reference.init, compute_updates)


def _run_dpsgd(case):
    size = case.arguments.get("batch_size", 16)
    updates = itertools.islice(_generate_updates(case, lr=1, batch_size=size), size - 1, None, size)
    return _run_with_samples(case, optax_peer(_build_dpsgd), updates, -size)


ADAFACTORBV = torch_peer(_build_adafactorbv, "timm")
ADAMMINI = torch_peer(_build_adammini, "adam_mini")
ADAMWSN = make_adjusted_peer(_build_adamwsn, _decay_weights_first())
ADASHIFT = make_adjusted_peer(_build_adashift)
CLIP_BY_VALUE_AND_NORM = formula_peer(_clip_like_lomo)
DPSGD = Peer("optax", _run_dpsgd)
FACTORED_INVERSE_RMS = formula_peer(_subtract_inverse_rms)
FTRL = make_adjusted_peer(_build_ftrl, _step_ftrl)
GRAVITY = make_adjusted_peer(_build_gravity)
LOMO = make_adjusted_peer(_build_lomo, _step_lomo)
NOISY_SGD = Peer("optax", _run_noisy_sgd)
RACS = formula_peer(_update_racs)
RACS_WITHOUT_ITERATIONS = make_adjusted_peer(
    functools.partial(build_pytorch_optimizer, iterations=None)
)
SARA = make_adjusted_peer(_build_sara, _step_sara)
SGDSAI = make_adjusted_peer(_build_unbatched, _decay_weights_first())
SPAM = make_adjusted_peer(_build_spam)
SPARSEADAM = torch_peer(_build_sparseadam, step=_step_sparseadam)
SRMM = make_adjusted_peer(_build_srmm)
TAM = make_adjusted_peer(_build_tam, _decay_weights_first(step_with_summed_alignment))
