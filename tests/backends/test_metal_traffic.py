"""Launches and bytes of `auto` on Metal, counted from MLX's graph of the compiled step."""

import mlx.core as mx
import pytest

from benchmarks.traffic import (
    LARGE_MATRIX,
    LAYOUTS,
    RECIPES,
    count_bytes_per_element,
    list_launch_pair,
    list_launches,
)
from optdsl import std
from optdsl.experiments.timing.workloads import map_leaves
from tests.emulator import traffic
from tests.support.backend_configs import GPU

MAX_OUTPUT_BYTES = 256e6
TARGET_CASES = [
    *((name, mx.float32, False, None) for name in RECIPES if RECIPES[name].make_baseline),
    ("SGD", mx.bfloat16, True, None),
    ("AdamW", mx.float32, True, "int8"),
    ("AdamW", mx.bfloat16, False, "int8"),
    ("Adafactor", mx.bfloat16, True, None),
]


@pytest.mark.parametrize("workload", ["mlp", "lora", "gpt"])
@pytest.mark.parametrize(("name", "dtype", "clips_gradients", "state_dtype"), TARGET_CASES, ids=str)
def test_launch_count_and_output_size_meet_targets(
    workload, name, dtype, clips_gradients, state_dtype
):
    options = {"state_dtype": state_dtype} if state_dtype else {}
    baseline, launches = list_launch_pair(
        RECIPES[name], LAYOUTS[workload], dtype, clips_gradients, **options
    )
    assert "CustomKernel" in {launch.name for launch in launches}
    assert len(launches) * (8 if workload == "lora" else 1) <= len(baseline)
    assert max(launch.bytes_written for launch in launches) <= MAX_OUTPUT_BYTES


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_large_tensors_take_no_more_launches_than_in_mlx(name):
    baseline, launches = list_launch_pair(RECIPES[name], [(512, 512)] * 30)
    assert len(launches) * 3 <= len(baseline)


def test_only_a_single_tensor_exceeds_the_output_limit():
    layout = [(4096, 2048), (4096, 6144), *[(1024, 2048)] * 12]
    written = [launch.bytes_written for launch in list_launches(std.adamw(), layout)]
    assert [size for size in written if size > MAX_OUTPUT_BYTES] == [4096 * 6144 * 12]


@pytest.mark.parametrize(
    ("name", "clips_gradients", "expected", "pass_count"),
    [
        ("AdamW", False, 28, 1),
        ("AdamW", True, 32, 2),
        ("Lion", False, 20, 1),
        ("AdaDelta", False, 28, 1),
        ("Adafactor", False, 24, 3),
        ("LAMB", False, 40, 2),
        ("AdamW + average", False, 36, 1),
    ],
)
def test_bytes_per_element_match_expected(name, clips_gradients, expected, pass_count):
    optimizer = RECIPES[name].make_optimizer()
    optimizer = std.clipped(optimizer) if clips_gradients else optimizer
    launches, params = list_launches(optimizer, LARGE_MATRIX), map_leaves(LARGE_MATRIX, mx.zeros)
    # Scalars, partial sums and Adafactor's rows and columns add a little.
    tolerance = 0.3 if name == "Adafactor" else 0.02
    assert expected <= count_bytes_per_element(launches, LARGE_MATRIX) <= expected + tolerance
    assert len(traffic.filter_full_size(launches, params["w"].size)) == pass_count
    assert optimizer.explain(params).bytes_per_element == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("make_rule", [std.adamw, std.adafactor])
def test_explain_launch_count_matches_recorded_launches(make_rule, recorder):
    optimizer = std.clipped(make_rule(), backend=GPU.backend)
    params = map_leaves([*[(300, 8), (8, 300)] * 6, (5,)], mx.ones)
    optimizer.apply_gradients(params, params)
    assert optimizer.explain(params).launches == len(recorder.launches)


@pytest.mark.parametrize(("name", "expected"), [("AdamW", 28), ("Lion", 20), ("SGD, momentum", 20)])
def test_mlx_source_fuses_into_one_kernel(name, expected):
    launches = list_launches(RECIPES[name].make_optimizer(backend="mlx"), LARGE_MATRIX)
    assert count_bytes_per_element(launches, LARGE_MATRIX) == pytest.approx(expected, abs=0.01)
