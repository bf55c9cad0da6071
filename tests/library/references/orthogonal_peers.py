"""Peers of the orthogonalizing rules.

`dion` and `emerging_optimizers` must be the sources in microsoft/dion and in
NVIDIA-NeMo/Emerging-Optimizers. The latter's release 0.3.0 lacks Muown, Iso and SPEL's projection.
"""

import functools
import inspect
import pkgutil
import sys
import textwrap
from unittest import mock

import numpy as np

from tests.library.peers import Peer, heavyball_peer, join_tuple_arguments, torch_peer
from tests.library.problem import TRANSFORM_RATE
from tests.support.programs import build_optimizer

QK_CLIP_HEAD_COUNT = 2


def _convert_arguments(arguments):
    """pytorch_optimizer takes each row of `ns_coeffs` as a tuple."""
    table = arguments.get("ns_coeffs")
    return arguments | ({"ns_coeffs": list(map(tuple, table))} if isinstance(table, list) else {})


def _make_groups(params, matrix_entries, other_entries):
    return [
        {"params": [x], **(matrix_entries if x.ndim >= 2 else other_entries)}
        for x in params.values()
    ]


def _patch_peer(peer, create_replacements):
    """`create_replacements(case)` maps paths of attributes to their values while `peer` runs."""

    def run_case(case):
        patches = [mock.patch(path, x) for path, x in create_replacements(case).items()]
        for patch in patches:
            patch.start()
        try:
            return peer.run_case(case)
        finally:
            for patch in patches:
                patch.stop()

    return Peer(peer.label, run_case)


def _build_grouped(params, case):
    from pytorch_optimizer import load_optimizer

    # DistributedMuon is Muon with each process updating a part of the parameters.
    reference = load_optimizer("muon" if case.rule == "distributedmuon" else case.rule)
    groups = _make_groups(params, {"use_muon": True}, {"use_muon": False})
    arguments = join_tuple_arguments(reference, _convert_arguments(case.arguments))
    return reference(groups, foreach=False, **arguments)


def _correct_adago(_):
    """Take the root that the paper has, and the norm of the gradient before Nesterov's term."""
    from pytorch_optimizer import AdaGO

    source = textwrap.dedent(inspect.getsource(AdaGO.step))
    original = "grad.norm(2).clamp_max_(group['gamma']) / v)"
    assert original in source
    namespace = dict(vars(sys.modules[AdaGO.__module__]))
    exec(source.replace(original, "grad_norm.clamp_max(group['gamma']) / v.sqrt())"), namespace)
    return {"pytorch_optimizer.AdaGO.step": namespace["step"]}


GROUPED_PEER = torch_peer(_build_grouped, "pytorch_optimizer")
ADAGO_PEER = _patch_peer(GROUPED_PEER, _correct_adago)


def _build_muon_with_table(params, case):
    from pytorch_optimizer import Muon

    defaults = {"lr": 1e-3, "weight_decay": 0.1}
    if case.rule == "orthogonalize":
        defaults = {"lr": TRANSFORM_RATE, "momentum": 0}
    arguments = defaults | _convert_arguments(case.arguments)
    return Muon(_make_groups(params, {"use_muon": True}, {}), **arguments)


TABLE_PEER = torch_peer(_build_muon_with_table, "pytorch_optimizer")


def _get_head_logits(t):
    """The first head exceeds the default threshold at every third update."""
    return np.array([90.0 + 20 * (t % 3 == 0), 40.0 + t])


def compute_logit_inputs(params, grads, t):
    logits = _get_head_logits(t or 1)
    tree = {
        name: (np.repeat(logits, len(x) // QK_CLIP_HEAD_COUNT) + 0 * np.ones_like(x).T).T
        for name, x in params.items()
    }
    return {
        "attention_max_logits": {name: x.astype(params[name].dtype) for name, x in tree.items()},
        "head_logits": logits,
    }


def _build_muonclip(params, case):
    from fnmatch import fnmatchcase

    from pytorch_optimizer import MuonClip

    arguments = dict(case.arguments)
    defaults = {"query_rotary": "", "query": "*q_proj*", "key": "*k_proj*"}
    globs = {role: arguments.pop(role, default) for role, default in defaults.items()}
    groups = _make_groups(params, {"use_muon": True}, {"use_muon": False})
    for name, group in zip(params, groups, strict=True):
        roles = (role for role, glob in globs.items() if fnmatchcase(name, glob))
        group |= {"attention_name": "attention", "qk_clip": next(roles, None)}
    return MuonClip(groups, **join_tuple_arguments(MuonClip, arguments))


def _step_muonclip(optimizer, closure, inputs):
    import torch

    optimizer.step(attention_max_logits={"attention": torch.tensor(inputs["head_logits"])})


MUONCLIP_PEER = torch_peer(_build_muonclip, "pytorch_optimizer", step=_step_muonclip)


def _build_scion(params, case):
    from pytorch_optimizer import load_optimizer
    from pytorch_optimizer.optimizer.scion import LMONorm

    arguments = dict(case.arguments)
    norm_type = LMONorm[arguments.pop("norm_type", "auto").upper()]
    optimizer = load_optimizer(case.rule)(list(params.values()), norm_type=norm_type, **arguments)
    # SCIONLight expects each gradient to be added to what it left in the buffer.
    remainders = dict.fromkeys(params, 0)

    def add_remainders(*_):
        for name, x in params.items():
            x.grad += remainders[name]

    if case.rule == "scionlight":
        optimizer.register_step_pre_hook(add_remainders)
        optimizer.register_step_post_hook(
            lambda *_: remainders.update({name: x.grad for name, x in params.items()})
        )
    return optimizer


def _step_without_closure(optimizer, *_):
    optimizer.step()


SCION_PEER = torch_peer(_build_scion, "pytorch_optimizer", step=_step_without_closure)


def _build_spectral_sphere(params, case):
    import torch
    from pytorch_optimizer.optimizer import sso

    arguments = dict(case.arguments)
    is_retracted = arguments.pop("retract", False)
    arguments.pop("solver_max_iterations", None)
    optimizer = sso.SpectralSphere([{"params": [x]} for x in params.values()], **arguments)

    @torch.no_grad()
    def retract_weights(*_):
        for group in optimizer.param_groups:
            (w,) = group["params"]
            u, v = sso.power_iteration(w, optimizer.power_iteration_steps)
            radius = (w.shape[0] / w.shape[1]) ** 0.5
            w *= radius / (u.T @ w @ v)
            group["lr"] = radius * arguments["lr"]

    if is_retracted:
        optimizer.register_step_pre_hook(retract_weights)
    return optimizer


def _share_polynomials_and_bracket(_):
    """An inexact polar factor gives several roots, of which the bracket selects one."""
    from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

    module = "pytorch_optimizer.optimizer.sso"
    return {
        f"{module}.msign": lambda x, steps: zero_power_via_newton_schulz_5(
            x, steps, weights="polar_express"
        ),
        f"{module}.find_bracket": lambda *_, **__: (-2, 2, -1, 1),
    }


SPECTRAL_SPHERE_PEER = _patch_peer(
    torch_peer(_build_spectral_sphere, "pytorch_optimizer", step=_step_without_closure),
    _share_polynomials_and_bracket,
)


def _build_orthograd(params, case):
    import torch
    from pytorch_optimizer import OrthoGrad

    return OrthoGrad(torch.optim.AdamW(params.values(), **case.arguments))


ORTHOGRAD_PEER = torch_peer(_build_orthograd, "pytorch_optimizer", step=_step_without_closure)


def make_heavyball_peer(name):
    def create_replacements(case):
        from heavyball import chainable, utils

        # HeavyBall does not pass `eps` to LaProp, and its HyperBallAdamW has no first moment.
        eps = case.arguments.get("eps", 1e-8)
        return {
            "heavyball.utils.laprop_": functools.partial(utils.laprop_, eps=eps),
            "heavyball.utils.fused_laprop_": functools.partial(utils.fused_laprop_, eps=eps),
            "heavyball.chainable.scale_by_exp_avg_sq": chainable.scale_by_adam,
        }

    return _patch_peer(
        heavyball_peer(name, fixed={"storage_dtype": "float64"}), create_replacements
    )


def _accept_float64(_):
    import torch
    from emerging_optimizers.orthogonalized_optimizers import muon_utils
    from pytorch_optimizer.optimizer.utils.matrix import NS_COEFFICIENTS

    # Its Polar Express has the same polynomials with another safety factor and four decimals.
    tables = muon_utils._COEFFICIENT_SETS | {"polar_express": NS_COEFFICIENTS["polar_express"]}
    return {"torch.float32": torch.float64, f"{muon_utils.__name__}._COEFFICIENT_SETS": tables}


def make_emerging_peer(path):
    def build_reference(params, case):
        reference = pkgutil.resolve_name(f"emerging_optimizers.{path}")
        names = {"ns_steps": "num_ns_steps", "ns_coeffs": "coefficient_type"}
        arguments = {names.get(name, name): x for name, x in case.arguments.items()}
        if not arguments.pop("weight_decouple", True):
            arguments["weight_decay_method"] = "l2"
        if case.rule != "muonhyperball":
            return reference(list(params.values()), **join_tuple_arguments(reference, arguments))
        # These are the defaults of release 0.3.0.
        arguments = {"momentum": 0.95, "coefficient_type": "quintic", "num_ns_steps": 5} | arguments
        # It requires a radius, and weights that already have it.
        optimizers, radius = [], arguments.pop("hyperball_radius", None)
        for x in params.values():
            x.data *= radius / x.data.norm() if radius else 1
            norm = x.norm().item()
            optimizers.append(reference([x], weight_decay=0, hyperball_radius=norm, **arguments))
        return optimizers

    peer = torch_peer(build_reference, "emerging_optimizers", step=_step_without_closure)
    return _patch_peer(peer, _accept_float64)


def _draw_initial_basis(name, shape, rank):
    """Return the samples with which the library's `dion` starts."""
    body = f"param[:] = normal({shape[1]}, {rank}, key = 0)"
    zeros = {name: np.zeros((shape[1], rank))}
    return build_optimizer(body, backend="numpy", seed=0).apply_gradients(zeros, zeros)[name]


def _build_dion(params, case):
    import dion
    import torch
    from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

    arguments = {"lr": 0.01} | case.arguments
    groups = _make_groups(params, {}, {"algorithm": "adamw"})
    if case.rule == "dion2":
        steps, table = arguments.pop("ns_steps", 5), arguments.pop("ns_coeffs", None)
        arguments["newton_schulz_func"] = lambda x, epsilon: zero_power_via_newton_schulz_5(
            x, steps, float(epsilon), weights=table or "polar_express_safer"
        )
        return dion.Dion2(groups, **join_tuple_arguments(dion.Dion2, arguments))
    optimizer = dion.DionSimple(groups, **join_tuple_arguments(dion.DionSimple, arguments))
    for name, x in params.items():
        if x.ndim == 2:
            basis = _draw_initial_basis(name, x.shape, min(optimizer.rank, *x.shape))
            optimizer.state[x] = {"momentum": torch.zeros_like(x), "Q": torch.tensor(basis)}
    return optimizer


DION_PEER = torch_peer(_build_dion, "dion", step=_step_without_closure)
