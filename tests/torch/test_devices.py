"""Autocast, CUDA graphs, transfers to a device, and the memory that CUDA kernels write."""

import contextlib
import gc
import sys
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import optdsl  # noqa: E402
from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402
from tests.torch.support import (  # noqa: E402
    assert_same_weights,
    count_engine_steps,
    create_closure,
    create_model,
)


@pytest.fixture
def cuda_device():
    if sys.platform != "linux":
        pytest.skip("CUDA runs only on Linux")
    from tests.emulator.cuda_driver import HAS_TORCH_CUDA, install_driver

    with contextlib.nullcontext() if HAS_TORCH_CUDA else install_driver():
        yield "cuda" if HAS_TORCH_CUDA else "cpu"


def test_autocast_does_not_change_the_precision_of_a_rule():
    rules = optdsl.loads("optimizer cubed():\n    param -= grad @ grad.T @ grad\n")
    param = nn.Parameter(torch.zeros(4, 4))
    param.grad = gradient = torch.linspace(-1, 2, 16).reshape(4, 4)
    with torch.autocast("cpu"):
        Optimizer([param], rules.cubed(backend="torch")).step()
    torch.testing.assert_close(param.detach(), -gradient @ gradient.T @ gradient)


def test_closure_under_autocast_sees_the_perturbed_weights():
    models = create_model(), create_model()
    for model, is_cached in zip(models, (True, False), strict=True):
        optimizer = Optimizer(model, std.sam(std.sgd(lr=0.1), rho=0.5, backend="numpy"))
        with torch.autocast("cpu", cache_enabled=is_cached):
            optimizer.step(create_closure(model, optimizer))
    assert_same_weights(*models, 0)


def test_capture_in_a_cuda_graph_is_rejected(monkeypatch):
    optimizer = Optimizer(create_model(), std.adamw())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(optdsl.Error, match="cannot be captured in a CUDA graph"):
        optimizer.step()


class TransferRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.element_counts = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(result, "is_meta", False):
            self.element_counts += [x.numel() for x in args if getattr(x, "is_cpu", False)]
        return result


def test_new_state_is_not_materialized_on_the_host():
    param = nn.Parameter(torch.empty(64, 64, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = Optimizer([param], std.adamw())
    with TransferRecorder() as recorder:
        optimizer.step()
    assert set(recorder.element_counts) == {1}
    state = optimizer.state[param]["scale_by_adam/m"]
    assert (state.device, state.stride()) == (param.device, param.stride())


def test_cuda_parameters_that_share_memory_must_be_tied(cuda_device):
    weight = torch.ones(3, device=cuda_device)
    params = {"a": nn.Parameter(weight), "b": nn.Parameter(weight)}
    for param in params.values():
        param.grad = torch.ones_like(param)
    with pytest.raises(optdsl.Error, match=r"share memory; .* tied=\[\('a', 'b'\)\]"):
        Optimizer(params.items(), std.adamw()).step()
    optimizer = Optimizer(params.items(), std.sgd(lr=0.25, tied=[("a", "b")], backend="torch"))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert weight.tolist() == [0] * 3


def test_cuda_fast_path_checks_swapped_state_data_and_keeps_no_state_alive(cuda_device):
    param = nn.Parameter(torch.ones(2, 3, device=cuda_device))
    param.grad = torch.ones_like(param)
    optimizer = Optimizer([param], std.adamw(lr=std.cosine(0.1, 5), backend="cuda"))
    with count_engine_steps() as spy:
        for _ in range(3):
            optimizer.step()
        state = optimizer.state[param]["scale_by_adam/m"]
        state.data = state.T.contiguous().T
        optimizer.step()
    assert spy.call_count == 3
    optimizer.step()
    reference = weakref.ref(optimizer.state[param]["scale_by_adam/m"])
    optimizer.state.clear()
    # The emulated driver refers to the tensors of its latest launch.
    optimizer.step()
    gc.collect()
    assert reference() is None
