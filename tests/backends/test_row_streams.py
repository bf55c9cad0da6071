"""A tall matrix goes through its products a few rows at a time, without a temporary of its size."""

import tracemalloc

import numpy as np
import pytest

from optdsl import std
from optdsl.backends.native.batches import row_streams, streaming_runner
from optdsl.compiler.specialize import plan_model
from optdsl.passes.pipeline import PassOptions
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, lower_optimizer

SHAPE = (4100, 16)
GRAM = "x = grad / norm(grad)\nfactor = eye(cols(x)) - x.T @ x + lr * (param.T @ param) / size\n"
HISTORY = "state h = full(0, 2, shape(param))\n"
# Each has whether it can be streamed.
BODIES = {
    GRAM + "param -= x @ tanh(triu(factor))": True,
    GRAM + "param -= (factor @ (tril(factor) @ x.T)).T + x": True,
    GRAM + "u = x @ factor\nparam -= u / rms(u, axis = -1) + mean(u, axis = 0)": True,
    GRAM + "u = x @ triu(factor)\nparam -= u @ (u.T @ x)": True,
    "x = param + grad\nparam = x @ (x.T @ x) / size": True,
    GRAM + "u = tanh(x @ factor)\nparam -= u @ factor": False,
    GRAM + "param -= x @ (x.T @ grad)": False,
}


@pytest.fixture
def streamed_buffers(monkeypatch):
    """Makes `SHAPE` span several chunks, and collects the temporaries that are streamed."""
    buffers, initialize = [], streaming_runner.StreamingRunner.__init__

    def record_streams(runner, *arguments):
        buffers.extend(arguments[-1])
        initialize(runner, *arguments)

    monkeypatch.setattr(row_streams, "MIN_ELEMENTS", 1 << 15)
    monkeypatch.setattr(streaming_runner, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(streaming_runner.StreamingRunner, "__init__", record_streams)
    return buffers


def run_two_steps(optimizer, config):
    param, *grads = np.random.default_rng(0).normal(size=(3, *SHAPE)).astype(np.float32)
    step = config.make_step_function(optimizer)
    return step(step({"w": param}, {"w": grads[0]}), {"w": grads[1]})["w"]


def assert_matches_numpy(build, config):
    expected = run_two_steps(build(backend="numpy"), BackendConfig("numpy", "numpy"))
    actual = run_two_steps(build(backend="native"), config)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.splitlines()[-1])
def test_streamed_result_matches_numpy(body, streamed_buffers):
    config = BackendConfig("native", "numpy")
    assert_matches_numpy(lambda **options: build_optimizer(body, **options), config)
    assert bool(streamed_buffers) == BODIES[body]


@pytest.mark.parametrize(
    ("body", "is_streamable"),
    [
        ("x = grad + param[:1]\nparam -= x @ (x.T @ x)", False),
        (HISTORY + "x = grad + h[0]\nh[0] = grad\nparam -= x @ (x.T @ x)", False),
        (HISTORY + "h[0] = grad\nx = grad + h[1]\nparam -= x @ (x.T @ x)", True),
        (
            "state q = full(0, cols(grad), cols(grad))\nu = (2 * grad) @ q.T\nq += sum(u)\n"
            "param -= u * sum(q)",
            False,
        ),
    ],
    ids=["parameter", "history", "updated_history", "factor"],
)
def test_view_of_overwritten_tensor_is_not_recomputed(body, is_streamable):
    shape = (1 << 18, 16)
    program = lower_optimizer(build_optimizer(body), shape)
    (plan,) = plan_model((program,), PassOptions(fused_kernels=True))
    assert bool(row_streams.find_row_streams(plan, shape)) == is_streamable


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_compiled_muon_is_streamed(state_dtype, streamed_buffers):
    def build_muon(**options):
        return std.muon(0.01, state_dtype=state_dtype, rounding="nearest", **options)

    assert_matches_numpy(build_muon, BackendConfig("native", "mlx", compiled=True))
    assert streamed_buffers


def test_muon_allocates_a_fraction_of_a_tall_matrix():
    param, grad = np.ones((2, 1 << 19, 16), np.float32)
    optimizer = std.muon(backend="native")
    optimizer.update(param, grad)
    tracemalloc.start()
    optimizer.update(param, grad)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < param.nbytes / 2
