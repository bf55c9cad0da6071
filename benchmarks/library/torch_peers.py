"""Any PyTorch optimizer as a candidate, in each of its modes."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

from optdsl.experiments.timing.baselines.torch import convert_array, copy_weights, import_torch
from optdsl.experiments.timing.harness import Candidate, CandidateSpec
from optdsl.experiments.timing.result_checks import NullChecker
from optdsl.experiments.timing.workloads import Workload

type Params = dict[str, Any]
COMPILED_MODE = "torch.compile"
_FOREACH_MODES = {"foreach": {"foreach": True}, "per tensor": {"foreach": False}}


def _step_without_closure(optimizer: Any, closure: Callable[[], Any], inputs: Params) -> None:
    optimizer.step()


@dataclass(frozen=True)
class TorchPeer:
    name: str
    build: Callable[..., Any]
    """Maps named tensors, and the keywords of a mode, to an optimizer or a list of them."""
    modes: dict[str, dict[str, Any]] = field(default_factory=lambda: {"eager": {}})
    step: Callable[..., Any] = _step_without_closure
    """Has the signature of `step` in `tests.library.peers.torch_peer`."""
    patch_step: Callable[[], AbstractContextManager[Any]] = nullcontext
    create_graph: bool = False
    device: str = "cpu"

    def list_specs(self, workload: Workload) -> Iterator[CandidateSpec]:
        for mode, keywords in self.modes.items():
            build_candidate = functools.partial(_build_candidate, self, keywords, workload)
            yield CandidateSpec(self.name, mode, build_candidate, NullChecker())


def format_class_name(optimizer_class: type) -> str:
    return f"{optimizer_class.__module__.partition('.')[0]}.{optimizer_class.__name__}"


def _compile_heavyball() -> AbstractContextManager[Any]:
    """Restore HeavyBall's compilation, which the test references turn off."""
    utils = importlib.import_module("heavyball.utils")
    return mock.patch.object(utils, "compile_mode", "max-autotune-no-cudagraphs")


def select_fastest_modes(peer: TorchPeer, optimizer_class: type) -> TorchPeer:
    """Give `peer` the modes of `optimizer_class` that can be its fastest."""
    parameters = inspect.signature(optimizer_class).parameters
    if peer.name.startswith("heavyball."):
        # After a few compilations of one function for new shapes, PyTorch stops compiling it.
        import_torch()._dynamo.config.recompile_limit = 1024
        mode = "eager" if os.environ.get("TORCHDYNAMO_DISABLE") == "1" else COMPILED_MODE
        # With `multi_tensor`, HeavyBall compiles a graph with a copy of the step for each tensor.
        return replace(peer, modes={mode: {"multi_tensor": False}}, patch_step=_compile_heavyball)
    if "fused" in parameters:
        return replace(peer, modes={"fused": {"fused": True}})
    return replace(peer, modes=_FOREACH_MODES) if "foreach" in parameters else peer


def _build_candidate(peer: TorchPeer, keywords: dict[str, Any], workload: Workload) -> Candidate:
    torch = import_torch()
    params = [tensor.to(peer.device).requires_grad_() for tensor in copy_weights(workload)]
    gradient_sets = [
        [gradient.to(peer.device) for gradient in gradients]
        for gradients in workload.get_gradients(convert_array)
    ]
    built = peer.build(dict(zip(workload.names, params, strict=True)), **keywords)
    optimizers = built if isinstance(built, list) else [built]
    if hasattr(optimizers[0], "train"):
        optimizers[0].train()
    # Many peers modify their gradients, so each step receives a copy.
    scratch, grads = [torch.empty_like(param) for param in params], list[Any]()
    synchronize, inputs = getattr(torch, peer.device).synchronize, {"loss": 1.0}

    def evaluate_model() -> Any:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return torch.tensor(inputs["loss"])

    def set_gradients(index: int) -> None:
        torch._foreach_copy_(scratch, gradient_sets[index])
        grads[:] = (
            grad + (param - param.detach()) if peer.create_graph else grad.view(param.shape)
            for param, grad in zip(params, scratch, strict=True)
        )
        evaluate_model()
        synchronize()

    def run_step(_: int) -> None:
        with peer.patch_step():
            for optimizer in optimizers:
                peer.step(optimizer, evaluate_model, inputs)
        synchronize()

    return Candidate(run_step, lambda: params, lambda x: x.detach().cpu().numpy(), set_gradients)
