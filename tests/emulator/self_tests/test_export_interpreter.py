"""Kernels under a trace: exports pass through, and `run_exported` supplies the values."""

import mlx.core as mx
import numpy as np
import pytest

from tests import emulator
from tests.emulator.launch import export_records
from tests.emulator.self_tests.probe_kernel import launch_probe, requires_emulator

X = mx.arange(1.0, 17.0).reshape(4, 4) / 4


def double_elements(x):
    return launch_probe("out[i] = 2.0f * x[i];", x).reshape(x.shape)


def assign_at_index(x, index, value):
    x = mx.array(x)
    x[index] = value
    return x


def test_export_records_custom_kernel():
    with emulator.install_hooks() as recorder:
        records = export_records(double_elements, [X])
    assert [record.get("name") for record in records].count("CustomKernel") == 1
    assert [(record.traced, record.bytes_read) for record in recorder.launches] == [(True, None)]


def test_launch_with_constant_inputs_executes_during_trace():
    result = mx.compile(lambda x: x + double_elements(mx.ones(8)).sum().item())(X)
    np.testing.assert_array_equal(result, X + 16)


@requires_emulator
def test_compile_error_suggests_run_exported():
    with pytest.raises(emulator.LaunchError, match="run_exported"):
        mx.compile(double_elements)(X)


def test_run_exported_accepts_trees_and_traces_inputs():
    def run_step(state, scale):
        with pytest.raises(ValueError, match="transformation"):
            mx.async_eval(state["x"])
        return {"y": [double_elements(state["x"] + 1) * scale], "same": state["x"]}

    with emulator.install_hooks() as recorder:
        result = emulator.run_exported(run_step, {"x": X}, 3)
    np.testing.assert_array_equal(result["y"][0], (X + 1) * 6)
    np.testing.assert_array_equal(result["same"], X)
    assert len(recorder.launches) == 1


def test_run_exported_accepts_repeated_argument():
    np.testing.assert_array_equal(
        emulator.run_exported(lambda a, b: double_elements(a) - b, X, X), X
    )


def test_init_value_is_preserved_by_export():
    result = emulator.run_exported(lambda x: launch_probe("out[0] = x[1];", x, init_value=9), X)
    assert result.tolist() == [0.5] + [9] * 15


@requires_emulator
@pytest.mark.parametrize(
    "function",
    [
        lambda x: mx.rsqrt(x) + mx.sqrt(x) * mx.log(x) - mx.log2(x) / mx.log10(x + 1),
        lambda x: mx.where((x > 1) & ~(x == 2), mx.arctan2(x, -x), x**1.5 % 2),
        lambda x: mx.logical_or(mx.isnan(x), x <= 2) + mx.erfinv(x / 8) + mx.round(x),
        lambda x: mx.stack([x.sum(0), x.prod(1), x.min(0), x.max(1), (x > 1).all(1), x.any(0)]),
        lambda x: mx.concatenate(mx.split(x, [1, 3], axis=1)[::-1], axis=1)[1:, ::2].T.flatten(),
        lambda x: x[::-1, 2] + x[2, ::-1] + mx.arange(4) + mx.full(4, x[0, 0]),
        lambda x: mx.addmm(x, x @ x, x.T, 2.0, 3.0).astype(mx.bfloat16)[None],
        lambda x: ((x.view(mx.uint32) >> 20 ^ 5 | 64) << 1) & 0xFFF,
        lambda x: x[mx.array([[3, -1], [0, 2]])] + x[:, mx.array([1, 0])].T,
        lambda x: mx.take_along_axis(x, mx.array([[3], [0], [1], [1]]), 1),
        lambda x: x.at[mx.array([0, 0, 2])].add(x[:3]).at[1:3].multiply(2),
        lambda x: assign_at_index(assign_at_index(x, mx.array([3, 1]), x[:2]), slice(0, 1), 7),
        lambda x: mx.linalg.eigh(x @ x.T, stream=mx.cpu)[1] + mx.linalg.qr(x, stream=mx.cpu)[1],
    ],
)
def test_ordinary_operations_match_mlx(function):
    expected = function(double_elements(X)).astype(mx.float32)
    result = emulator.run_exported(lambda x: function(double_elements(x)), X)
    np.testing.assert_array_equal(result.astype(mx.float32), expected)


@requires_emulator
def test_unknown_primitive_error_has_its_name():
    with pytest.raises(emulator.EmulatorError, match="cannot interpret Sort"):
        emulator.run_exported(mx.sort, X)
