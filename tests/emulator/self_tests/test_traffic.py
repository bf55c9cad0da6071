"""Traffic counts agree with independently derived figures for MLX's built-in optimizers."""

import mlx.core as mx
import mlx.optimizers as optimizers
import pytest

from tests.emulator import traffic
from tests.emulator.self_tests.probe_kernel import launch_probe

SHAPE = (512, 512)
ELEMENT_COUNT = 512 * 512
TENSOR_COUNT = 2


@pytest.mark.parametrize(
    ("make_optimizer", "clips_gradients", "kernel_count", "expected_bytes"),
    [
        (optimizers.SGD, False, 1, 12),
        (optimizers.AdamW, False, 1, 28),
        (optimizers.Lion, False, 2, 28),
        (optimizers.AdaDelta, False, 3, 44),
        (optimizers.AdamW, True, 3, 40),
        (optimizers.Adafactor, False, 9, 60),
    ],
)
def test_mlx_optimizer_traffic_matches_expected(
    make_optimizer, clips_gradients, kernel_count, expected_bytes
):
    parameters, gradients = ([mx.ones(SHAPE) for _ in range(TENSOR_COUNT)] for _ in range(2))
    optimizer = make_optimizer(1e-3)
    optimizer.init({"w": parameters})

    def run_step(parameters, gradients, state):
        optimizer.state.update(state)
        if clips_gradients:
            gradients, _ = optimizers.clip_grad_norm(gradients, 1.0)
        return optimizer.apply_gradients({"w": gradients}, {"w": parameters}), optimizer.state

    launches = traffic.measure_traffic(run_step, parameters, gradients, dict(optimizer.state))
    assert len(traffic.filter_full_size(launches, ELEMENT_COUNT)) == kernel_count * TENSOR_COUNT
    assert (
        round(traffic.compute_bytes_per_element(launches, ELEMENT_COUNT * TENSOR_COUNT))
        == expected_bytes
    )


def list_byte_counts(function, *arrays):
    return [
        (launch.bytes_read, launch.bytes_written)
        for launch in traffic.measure_traffic(function, *arrays)
    ]


def test_views_cause_no_traffic():
    assert list_byte_counts(lambda x: x.reshape(8, 8).T[2:, None], mx.ones(64)) == []
    assert list_byte_counts(lambda x: x[:16] + x[48:], mx.ones(64)) == [(128, 64)]


def test_broadcast_counts_at_stored_size():
    assert list_byte_counts(lambda x: mx.broadcast_to(x, (8, 16)).T.sum(1), mx.ones(16)) == [
        (64, 64)
    ]


def test_concatenation_launches_once_per_part():
    assert list_byte_counts(mx.concatenate, [mx.ones(4), mx.ones(8)]) == [(16, 16), (32, 32)]


def test_custom_kernel_splits_fusion():
    def apply_function(x):
        doubled = launch_probe("out[i] = 2.0f * x[i];", mx.exp(x).astype(mx.float16))
        return mx.sin(doubled) * doubled

    launches = traffic.measure_traffic(apply_function, mx.ones(64))
    assert [(launch.name, launch.bytes_read, launch.bytes_written) for launch in launches] == [
        ("CompiledExpAsType", 256, 128),
        ("CustomKernel", 128, 256),
        ("CompiledSinMultiply", 256, 256),
    ]
