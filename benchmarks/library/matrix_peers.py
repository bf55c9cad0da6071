"""The rivals of the matrix methods, with the settings of the jobs in `cases.py`."""

import importlib.util
import pkgutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.library.cases import PERIOD
from benchmarks.library.torch_peers import (
    Params,
    TorchPeer,
    format_class_name,
    select_fastest_modes,
)
from optdsl.experiments.timing.baselines.torch import import_torch

AS_SHIPPED, GRAM_FORM = " as shipped", " in Gram form"
"""Suffixes of the names of peers that are reported, but have no target."""
_TORCH_MUON = "torch.optim:Muon"
_MUON_CLASSES = {
    "muon": (_TORCH_MUON, "pytorch_optimizer:Muon"),
    "normuon": ("pytorch_optimizer:NorMuon",),
}
_SOAP_ARGUMENTS = {"precondition_frequency": PERIOD, "merge_dims": False}
_PRECONDITIONED_CLASSES = {
    "shampoo": {"pytorch_optimizer:Shampoo": {"preconditioning_compute_steps": PERIOD}},
    "scalableshampoo": {
        "pytorch_optimizer:ScalableShampoo": {
            "preconditioning_compute_steps": PERIOD,
            "start_preconditioning_step": 1,
            "shape_interpretation": False,
        }
    },
    "soap": {"pytorch_optimizer:SOAP": _SOAP_ARGUMENTS, "heavyball:SOAP": _SOAP_ARGUMENTS},
    "kron": {
        "pytorch_optimizer:Kron": {"pre_conditioner_update_probability": 1 / PERIOD},
        "heavyball:PSGDKron": {"preconditioner_update_probability": 1 / PERIOD, "cached": True},
    },
}


def _list_installed_peer(path: str, **arguments: Any) -> list[TorchPeer]:
    """The peer for the class at `path`, or no peer if its package is not installed."""
    if not importlib.util.find_spec(path.partition(":")[0].partition(".")[0]):
        return []
    optimizer_class = pkgutil.resolve_name(path)

    def build_optimizer(params: Params, **keywords: Any) -> Any:
        group = {"params": list(params.values())} | ({"use_muon": True} if "Muon" in path else {})
        return optimizer_class([group], **arguments, **keywords)

    peer = TorchPeer(format_class_name(optimizer_class), build_optimizer)
    return [select_fastest_modes(peer, optimizer_class)]


def _patch_torch_iteration() -> AbstractContextManager[Any]:
    """PyTorch's Newton-Schulz iteration reads `torch.bfloat16` at each call."""
    return mock.patch.object(import_torch(), "bfloat16", import_torch().float32)


@contextmanager
def _patch_pytorch_optimizer_iteration() -> Iterator[None]:
    """Replace the default `dtype` of both forms of the iteration by float32."""
    torch, matrix = import_torch(), pkgutil.resolve_name("pytorch_optimizer.optimizer.utils.matrix")
    functions = matrix.zero_power_via_newton_schulz_5, matrix.zero_power_via_gram_newton_schulz
    originals = {function: function.__defaults__ for function in functions}
    for function, defaults in originals.items():
        widened = (torch.float32 if isinstance(x, torch.dtype) else x for x in defaults)
        function.__defaults__ = tuple(widened)
    try:
        yield
    finally:
        for function, defaults in originals.items():
            function.__defaults__ = defaults


def list_muon_peers(rule: str, includes_shipped: bool) -> Iterator[TorchPeer]:
    """The peers with a float32 iteration and, if `includes_shipped`, with their 16-bit one."""
    for path in _MUON_CLASSES[rule]:
        is_torch = path == _TORCH_MUON
        patch_step = _patch_torch_iteration if is_torch else _patch_pytorch_optimizer_iteration
        for peer in _list_installed_peer(path):
            yield (in_float32 := replace(peer, patch_step=patch_step))
            if includes_shipped:
                yield replace(peer, name=peer.name + AS_SHIPPED)
            if rule == "muon" and not is_torch:
                modes = {"foreach": {"ns_method": "gram_newton_schulz"}}
                yield replace(in_float32, name=peer.name + GRAM_FORM, modes=modes)


def list_gpu_peers(device: str) -> list[TorchPeer]:
    """PyTorch's Muon as shipped, on `device`."""
    peers = _list_installed_peer(_TORCH_MUON, weight_decay=0)
    return [replace(peer, device=device) for peer in peers]


def list_preconditioned_peers(rule: str) -> Iterator[TorchPeer]:
    for path, arguments in _PRECONDITIONED_CLASSES[rule].items():
        yield from _list_installed_peer(path, **arguments)
