"""Adapts the peers of the preconditioned rules: random samples, and solver tolerances."""

import ast
import functools
import math
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import optdsl
from tests.library.peers import join_tuple_arguments

SOAP_MUON_RECORD = (
    "records/track_3_optimization/results/20260504_contra_muon_mlp_soapish/"
    "0248394b-0d6c-4133-9ff7-e7ff2763cdd9.txt"
)
_SAMPLER = "optimizer sample():\n    param = normal(shape(param), key = step)\n"


def patch_during_step(optimizer, make_patch):
    """Run each step of `optimizer` inside the context manager that `make_patch()` returns."""
    run_step = optimizer.step

    def run_patched_step(closure=None):
        with make_patch():
            run_step()

    optimizer.step = run_patched_step
    return optimizer


def replace_normal_samples(optimizer, case):
    """Give `optimizer` the library's keyed samples. The parameters must differ in size."""
    sampler = optdsl.loads(_SAMPLER).sample(seed=0, backend="numpy")
    samples = case.make_initial_params()
    assert len({x.size for x in samples.values()}) == len(samples)

    def make_patch():
        sampler.update(samples, {name: np.zeros_like(x) for name, x in samples.items()})
        by_size = {x.size: torch.tensor(x) for x in samples.values()}
        return patch("torch.randn_like", lambda x, **_: by_size[x.numel()].reshape(x.shape))

    return patch_during_step(optimizer, make_patch)


def build_scalable_shampoo(params, case):
    from pytorch_optimizer import ScalableShampoo
    from pytorch_optimizer.optimizer.shampoo import utils

    arguments = join_tuple_arguments(ScalableShampoo, case.arguments)
    arguments["graft_type"] = utils.LayerWiseGrafting[arguments.get("graft_type", "sgd").upper()]
    optimizer = ScalableShampoo(params.values(), shape_interpretation=False, **arguments)
    converged = functools.partial(utils.compute_power_schur_newton, error_tolerance=1e-13)
    return patch_during_step(
        optimizer, lambda: patch.object(utils, "compute_power_schur_newton", converged)
    )


def build_dash(params, case):
    from pytorch_optimizer.optimizer import dash

    iterate = dash.batched_power_iteration

    def iterate_from_largest_row(matrix, **arguments):
        rows = matrix[torch.arange(len(matrix)), matrix.norm(dim=-1).argmax(-1)]
        with patch("torch.randn", lambda *_, **__: rows[..., None].clone()):
            return iterate(matrix, **arguments)

    optimizer = dash.DASH(params.values(), **join_tuple_arguments(dash.DASH, case.arguments))
    return patch_during_step(
        optimizer, lambda: patch.object(dash, "batched_power_iteration", iterate_from_largest_row)
    )


def build_soap(params, case):
    from pytorch_optimizer import SOAP

    arguments = {key: x for key, x in case.arguments.items() if key != "rotate_momentum"}
    arguments["max_precondition_dim"] = arguments.pop("max_precond_dim", 10000)
    return SOAP(params.values(), **join_tuple_arguments(SOAP, arguments))


def build_kron(params, case):
    from pytorch_optimizer import Kron

    arguments = {key: x for key, x in case.arguments.items() if key != "cached"}
    optimizer = Kron(params.values(), **arguments)
    optimizer.param_groups[0]["precondition_lr"] = arguments.get("precondition_lr", 0.1)
    return replace_normal_samples(optimizer, case)


def build_heavyball(params, case):
    import heavyball

    heavyball.utils.compile_mode = None
    classes = {name.lower(): value for name, value in vars(heavyball).items()}
    arguments = dict(case.arguments)
    reference = classes["qsgd" if arguments.pop("sqrt", False) else case.rule]
    optimizer = reference(list(params.values()), **join_tuple_arguments(reference, arguments))
    # HeavyBall does not pass `eps` to LaProp, and rounds its power iteration's matrix at random.
    replacements = {
        "laprop_": functools.partial(heavyball.utils.laprop_, eps=arguments.get("eps", 1e-8)),
        "stochastic_round_": lambda x, source=None: x if source is None else source,
    }
    patch_during_step(optimizer, lambda: patch.multiple(heavyball.utils, **replacements))
    return replace_normal_samples(optimizer, case)


def build_klmsoap(params, case):
    from emerging_optimizers.shampoo import soap_v3

    class MaskedKlMSoap(soap_v3.KlMSoap):
        """Discards the rounding errors of the first rotated gradient, which is diagonal."""

        def _scalar_update(self, grad, *moments, betas, step):
            grad = grad * torch.eye(*grad.shape) if step == 1 else grad
            return super()._scalar_update(grad, *moments, betas=betas, step=step)

    arguments = join_tuple_arguments(soap_v3.KlMSoap, {"lr": 3e-4} | case.arguments)
    return MaskedKlMSoap(params.values(), **arguments)


def load_soap_muon_functions():
    """Return the functions of the record, from the checkout of modded-nanogpt in MODDED_NANOGPT."""
    text = (Path(os.environ["MODDED_NANOGPT"]) / SOAP_MUON_RECORD).read_text("utf-8")
    tree = ast.parse(text[text.index("def zeropower_via") : text.index("def muon_update")])
    functions = {"torch": torch, "Tensor": torch.Tensor, "SOAP_BETA2": 0.9}
    exec(compile(tree, SOAP_MUON_RECORD, "exec"), functions)
    return functions


class SoapMuon(torch.optim.Optimizer):
    """Calls the record's preconditioner and orthogonalization as its optimizer does."""

    def __init__(self, params, **arguments):
        defaults = {"lr": 0.02, "weight_decay": 0, "momentum": 0.95, "beta2": 0.9, "eps": 1e-8}
        super().__init__(params, defaults | {"precondition_frequency": 10} | arguments)
        self.functions = load_soap_muon_functions()

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        for param in group["params"]:
            state, (height, width) = self.state[param], param.shape
            if not state:
                state.update(momentum=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                state.update(row_gg=torch.zeros(height, height), col_gg=torch.zeros(width, width))
                state.update(q_row=None, q_col=None, soap_step=0)
            state["momentum"].lerp_(param.grad, 1 - group["momentum"])
            update = self.functions["soap_precondition_momentum"](
                param.grad.lerp(state["momentum"], group["momentum"]),
                state,
                group["beta2"],
                group["eps"],
            )
            update = self.functions["zeropower_via_newtonschulz5"](update)
            param.mul_(1 - group["lr"] * group["weight_decay"])
            param.sub_(group["lr"] * math.sqrt(max(1, height / width)) * update)
            self.functions["soap_update_preconditioner"](
                param.grad,
                state,
                group.get("shampoo_beta", group["beta2"]),
                group["precondition_frequency"],
            )


def build_soap_muon(params, case):
    return SoapMuon(params.values(), **case.arguments)
