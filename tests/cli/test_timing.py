"""The parts of `optdsl bench` that its output does not show."""

import mlx.core as mx
import numpy as np
import pytest

from optdsl import loads, std
from optdsl.arrays.lookup import load_adapter
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.baselines import bandwidth
from optdsl.experiments.timing.machine import collect_machine_info
from optdsl.experiments.timing.result_checks import MomentChecker
from optdsl.experiments.timing.task import UpdateTask
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType


@pytest.mark.parametrize(
    ("rule", "dtype", "read_write_sizes", "read_only_sizes"),
    [
        (std.sgd(), DType.FLOAT32, [4], [4]),
        (std.adamw(), DType.BFLOAT16, [2, 4, 4], [2]),
        (std.clipped(std.adamw()), DType.FLOAT32, [4, 4, 4], [4, 4]),
    ],
    ids=str,
)
def test_stream_layout_matches_update_traffic(rule, dtype, read_write_sizes, read_only_sizes):
    workload = Workload("one", {"w": (512, 512)}, dtype)
    layout = bandwidth.compute_stream_layout(rule.explain(workload.build_placeholders()), workload)
    assert layout == bandwidth.StreamLayout(read_write_sizes, read_only_sizes, 512 * 512)


def test_cpu_stream_reads_and_writes_every_element_once():
    candidate = bandwidth.build_cpu_candidate(bandwidth.StreamLayout([2, 4], [4, 1], 1_000_003))
    candidate.run_step(1)
    candidate.run_step(2)
    # Each call adds 1 and the two streams that are read, which hold ones.
    assert [set(array) for array in candidate.get_results()] == [{7}, {7}, {1}, {1}, {1}]


def test_gpu_stream_writes_every_output():
    candidate = bandwidth.build_gpu_candidate(bandwidth.StreamLayout([2, 4], [4, 1], 100))
    candidate.run_step(1)
    assert [set(array.tolist()) for array in candidate.get_results()] == [{3}, {4}]


@pytest.mark.parametrize(
    ("expression", "has_linear_algebra", "has_decomposition"),
    [
        ("grad / global_sum(sum(grad^2))", False, False),
        ("(grad.T + 1).T", False, False),
        ("grad @ grad", True, False),
        ("_q", True, True),
    ],
)
def test_linear_algebra_is_detected_from_ops(expression, has_linear_algebra, has_decomposition):
    rules = loads(f"optimizer custom():\n    _q, _ = qr(grad)\n    param -= {expression}\n")
    task = UpdateTask(rules.custom(), Workload("one", {"w": (8, 8)}, DType.FLOAT32))
    assert task.has_linear_algebra() == has_linear_algebra
    assert task.has_decomposition() == has_decomposition


def test_machine_info_names_gpu(monkeypatch):
    monkeypatch.setattr(load_adapter("mlx"), "get_device", lambda: "cuda")
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Model 9"})
    assert collect_machine_info().items() >= {"mlx_device": "gpu", "gpu": "Model 9"}.items()


def test_copy_to_device_allocates_new_buffer():
    source = mx.arange(1000.0)
    (copy,) = mlx_workloads.copy_to_device([source])
    assert copy.tolist() == source.tolist()
    assert not np.shares_memory(np.asarray(copy), np.asarray(source))


def test_moment_checker_detects_different_variance():
    actual, expected = np.random.default_rng(0).standard_normal((2, 1, 8192))
    assert MomentChecker().find_mismatch(actual, expected) is None
    assert "mean square" in MomentChecker().find_mismatch(1.15 * actual, expected)
