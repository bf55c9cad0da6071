"""Quantized states beside per-row and per-column values need no pass of their own."""

import numpy as np
import pytest

from optdsl import std
from tests.support.assertions import snapshot_bytes
from tests.support.backend_configs import GPU, BackendConfig
from tests.support.programs import build_optimizer

NUMPY, NATIVE = BackendConfig("numpy", "numpy"), BackendConfig("native", "numpy")
EXHAUSTIVE = pytest.mark.exhaustive
# The gradients are small integers, so every product and every reduction is exact.
BROADCASTING_RULE = """
state m = 0
by_row = sum(grad, axis = -1)
m = 0.5 * m + (grad * by_row + amax(grad, axis = -2) + position(grad, -1) % 3)
param -= m + by_row + floor(4 * uniform())
"""
REDUCING_RULE = """
state m = 0
state by_row = 0
state by_column = 0
m = 0.5 * m + (grad + by_row - by_column)
param -= m
by_row = sum(grad, axis = -1)
by_column = amax(grad, axis = -2)
"""
# The moving average `factor` is quantized too, and is read as a broadcast operand.
FACTORED_RULE = """
state m = 0
state factor = 0
m = 0.5 * m + (grad + factor)
param -= m
factor = 0.5 * factor + sum(grad, axis = -1)
"""
MATRIX_SHAPES = [(5, 3), (70, 8), (9, 131), (33, 576), (70, 128), (3, 2304)]
STACK_SHAPES = [(3, 5, 7), (2, 3, 256)]


def run_updates(body, config, shapes, state_dtype):
    optimizer = build_optimizer(body, backend=config.backend, seed=0, state_dtype=state_dtype)
    run_step, random = config.make_step_function(optimizer), np.random.default_rng(0)
    params = [np.zeros(shape, np.float32) for shape in shapes]
    for _ in range(3):
        grads = [random.integers(-2, 3, shape).astype(np.float32) for shape in shapes]
        params = run_step(params, grads)
    return snapshot_bytes([params, optimizer.state_dict()])


@pytest.mark.parametrize("config", [NATIVE, pytest.param(GPU, marks=EXHAUSTIVE)], ids=str)
@pytest.mark.parametrize(
    ("body", "shapes", "state_dtype"),
    [
        pytest.param(BROADCASTING_RULE, MATRIX_SHAPES, "int8", id="broadcasting-int8"),
        pytest.param(REDUCING_RULE, [(70, 128), (3, 2304)], "int8", id="reducing-int8"),
        *(
            pytest.param(body, shapes, state_dtype, marks=EXHAUSTIVE, id=f"{name}-{state_dtype}")
            for name, body, shapes in [
                ("broadcasting_stacks", BROADCASTING_RULE, MATRIX_SHAPES + STACK_SHAPES),
                ("reducing_stacks", REDUCING_RULE, MATRIX_SHAPES + STACK_SHAPES),
                ("factored", FACTORED_RULE, [(4100, 6), (4100, 128)]),
            ]
            for state_dtype in ("int8", "int4")
        ),
    ],
)
def test_kernels_match_numpy_bit_for_bit(body, shapes, state_dtype, config):
    actual, expected = (run_updates(body, x, shapes, state_dtype) for x in (config, NUMPY))
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_gpu_kernel_matches_numpy_when_blocks_span_rows():
    actual, expected = (
        run_updates(BROADCASTING_RULE, x, MATRIX_SHAPES[:4], "int8") for x in (GPU, NUMPY)
    )
    assert [name for name in expected if actual[name] != expected[name]] == []


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
@pytest.mark.parametrize(
    ("rule_name", "shape"),
    [
        *((name, (576, 576)) for name in ("adamp", "adammini", "came", "normuon", "ranger")),
        *((name, (512, 768)) for name in ("adamp", "apollo", "fira", "sm3")),
    ],
)
def test_quantization_adds_no_stage(rule_name, shape, state_dtype):
    def list_stages(dtype):
        optimizer = std[rule_name](state_dtype=dtype, backend="numpy")
        explanation = optimizer.explain({"w": np.broadcast_to(np.float32(0), shape)})
        assert any(state.dtype != "float32" for state in explanation.states if state.shape)
        return [stage.work for stage in explanation.stages]

    assert list_stages(state_dtype) == list_stages("bfloat16")


@EXHAUSTIVE
@pytest.mark.parametrize("config", [BackendConfig("native", "mlx"), GPU], ids=str)
@pytest.mark.parametrize("rule_name", ["apollo", "galore"])
def test_quantized_low_rank_moments_match_numpy(rule_name, config):
    random = np.random.default_rng(0)
    grads = [random.standard_normal((32, x), np.float32) for x in (300, 300, 384)]

    def run_training(run_config):
        optimizer = std[rule_name](rank=16, state_dtype="int4", backend=run_config.backend, seed=0)
        run_step = run_config.make_step_function(optimizer)
        params = run_step(run_step([0 * grad for grad in grads], grads), grads)
        assert optimizer.state_dict()["2:scale_by_adam/v"].shape == (16 * 3, 68)
        return np.concatenate(params, axis=1)

    actual, expected = map(run_training, (config, NUMPY))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
