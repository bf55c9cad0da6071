"""Builds the low-rank references, with optdsl's random samples and signs of singular vectors."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
from unittest import mock

import heavyball
import numpy as np
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.utils.galore import GaLoreProjector

import optdsl
from tests.library.references.preconditioned import patch_during_step
from tests.library.references.torch_adapter import join_tuple_arguments

SAMPLING_RULES = optdsl.loads("""
optimizer draw_normal(key):
    param = normal(shape(param), key = key)

optimizer draw_uniform(key):
    param = uniform(shape(param), key = key)
""")
PROJECTION_DEFAULTS = {"rank": 128, "update_proj_gap": 200, "scale": 1, "projection_type": "std"}
APOLLO_DEFAULTS = PROJECTION_DEFAULTS | {"rank": 256, "scale_type": "channel"}
TORCH_QR, TORCH_EIGH = torch.linalg.qr, torch.linalg.eigh


def draw_samples(rule_name, parameter_name, shape, key):
    params = {parameter_name: np.zeros(shape)}
    optimizer = SAMPLING_RULES[rule_name](key=key, seed=0, backend="numpy")
    optimizer.update(params, {parameter_name: np.zeros(shape)})
    return torch.tensor(params[parameter_name])


def normalize_signs(columns):
    """Make the first element within 0.1% of each column's largest magnitude positive."""
    is_largest = columns.abs() >= 0.999 * columns.abs().amax(0)
    return columns * columns.gather(0, is_largest.int().argmax(0, keepdim=True)).sign()


def import_submodule(package, name):
    """Skip the package's `__init__`, which needs bitsandbytes, and its check of torch's version."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    sys.modules.setdefault("transformers.utils.versions", mock.Mock())
    return importlib.import_module(f"{package}.{name}")


def is_projected(name, tensor):
    return tensor.ndim == 2 and name != "embedding"


def split_arguments(reference, case, group_defaults):
    """Return the entries of a projected parameter's group, and the constructor's arguments."""
    group = {key: case.arguments.get(key, default) for key, default in group_defaults.items()}
    arguments = {key: x for key, x in case.arguments.items() if key not in group}
    return group, join_tuple_arguments(reference, arguments)


def list_groups(params, projected_group):
    return [
        {"params": [x], **(projected_group if is_projected(name, x) else {})}
        for name, x in params.items()
    ]


def build_galore(params, case):
    module = import_submodule("galore_torch", "adamw")

    class SignedProjector(module.GaLoreProjector):
        def get_orthogonal_matrix(self, weights, rank, type):
            basis = super().get_orthogonal_matrix(weights, rank, type)
            return normalize_signs(basis) if type == "left" else normalize_signs(basis.T).T

    group, arguments = split_arguments(module.AdamW, case, PROJECTION_DEFAULTS)
    groups = list_groups(params, group | {"proj_type": group["projection_type"]})
    optimizer = module.AdamW(groups, **arguments, no_deprecation_warning=True)
    for x in params.values():
        optimizer.state[x]["projector"] = SignedProjector(
            **{key: group[key] for key in ("rank", "update_proj_gap", "scale")},
            proj_type=group["projection_type"],
        )
    return optimizer


class AlignedProjector(GaLoreProjector):
    """Has optdsl's signs, and counts steps from 0 as galore_torch does."""

    def get_orthogonal_matrix(self, weights, projection_type, from_random_matrix=False):
        basis = super().get_orthogonal_matrix(weights, projection_type)
        return normalize_signs(basis) if projection_type == "left" else normalize_signs(basis.T).T

    def project(self, grad, num_steps, *arguments):
        return super().project(grad, num_steps - 1, *arguments)


def build_fira(params, case):
    group, arguments = split_arguments(pytorch_optimizer.Fira, case, PROJECTION_DEFAULTS)
    optimizer = pytorch_optimizer.Fira(list_groups(params, group), **arguments)
    for x in params.values():
        optimizer.state[x]["projector"] = AlignedProjector(**group)
    return optimizer


def build_conda(params, case):
    arguments = join_tuple_arguments(pytorch_optimizer.Conda, case.arguments)
    optimizer = pytorch_optimizer.Conda(list(params.values()), **arguments)
    for x in params.values():
        x.grad = torch.zeros_like(x)
    optimizer.init_group(optimizer.param_groups[0])
    for x in params.values():
        optimizer.state[x]["projector"] = AlignedProjector(rank=None, **optimizer.defaults)
    return optimizer


def build_apollo(params, case):
    module = import_submodule("apollo_torch", "apollo")

    class KeyedProjector(module.GradientProjector):
        """`seed` is the parameter's name."""

        key = 0

        def update_ortho_matrix(self, full_rank_grad, proj_type):
            length = full_rank_grad.shape[0 if proj_type == "left" else 1]
            rank = min(self.rank, length)
            samples = draw_samples("draw_normal", self.seed, (rank, length), self.key) / rank**0.5
            self.ortho_matrix = samples.T if proj_type == "left" else samples
            self.key += 1

    group, arguments = split_arguments(module.AdamW, case, APOLLO_DEFAULTS)
    optimizer = module.AdamW(list_groups(params, group), **{"lr": 1e-2} | arguments)
    for name, x in params.items():
        optimizer.state[x]["projector"] = KeyedProjector(
            group["rank"],
            update_proj_gap=group["update_proj_gap"],
            proj_type=group["projection_type"],
            seed=name,
        )
    return optimizer


def compute_signed_qr(x, mode="reduced"):
    q, r = TORCH_QR(x, mode)
    q[:, : x.shape[1]] *= torch.where(r.diagonal() < 0, -1, 1)
    return q, None


def compute_descending_eigh(x):
    values, vectors = TORCH_EIGH(x)
    return values.flip(0), normalize_signs(vectors).flip(1)


class KeyedAlice(pytorch_optimizer.Alice):
    """Updates the one parameter whose name is `parameter_name`."""

    parameter_name = None

    def draw_permutation(self, complement_count, count, device):
        key = self.param_groups[0]["step"]
        order = draw_samples("draw_uniform", self.parameter_name, (count,), key).argsort()
        # The reference lists the complement before the other eigenvectors; the rule, after them.
        return (order + complement_count) % count

    def switch(self, q, u_prev, rank, leading_basis):
        draw_permutation = functools.partial(self.draw_permutation, len(q) - rank)
        with (
            mock.patch("torch.randperm", draw_permutation),
            mock.patch.multiple(torch.linalg, qr=compute_signed_qr, eigh=compute_descending_eigh),
        ):
            return super().switch(q, u_prev, rank, leading_basis)


def build_alice(params, case):
    arguments = join_tuple_arguments(pytorch_optimizer.Alice, case.arguments)
    optimizers = []
    for name, x in params.items():
        optimizer = KeyedAlice([x], **arguments)
        optimizer.parameter_name = name
        if not is_projected(name, x):
            settings = optimizer.defaults
            optimizer = torch.optim.Adam(
                [x],
                betas=settings["betas"][:2],
                decoupled_weight_decay=settings["weight_decouple"],
                **{key: settings[key] for key in ("lr", "eps", "weight_decay")},
            )
        optimizers.append(optimizer)
    return optimizers


def build_psgdlra(params, case):
    """Return one optimizer for each parameter, so that each has its own preconditioner."""
    heavyball.utils.compile_mode = None
    update_diagonal = heavyball.utils._compilable_d_step

    def apply_stored_diagonal(d, stored, *arguments):
        update_diagonal(d, stored, *arguments)
        d.copy_(heavyball.utils.flatten(stored))

    def build_optimizer(name, x):
        factor_keys, noise_keys = iter((0, -1)), itertools.count(1)

        def draw_normal(shape, key):
            return draw_samples("draw_normal", name, shape, key)

        @contextlib.contextmanager
        def patch_reference():
            key = next(noise_keys)
            with (
                mock.patch("torch.randn", lambda shape, **_: draw_normal(shape, next(factor_keys))),
                mock.patch("torch.randn_like", lambda x: draw_normal(x.shape, key)),
                mock.patch.object(heavyball.utils, "_compilable_d_step", apply_stored_diagonal),
            ):
                yield

        optimizer = heavyball.PSGDLRA([x], **{"rank": 10} | case.arguments)
        return patch_during_step(optimizer, patch_reference)

    return [build_optimizer(name, x) for name, x in params.items()]
