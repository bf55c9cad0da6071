"""The GPU backends against NumPy, on each kind of tile, batch and span."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends import registry
from optdsl.backends.gpu import batching, mlx_launcher
from optdsl.backends.gpu.dialects import GRID_WIDTH
from optdsl.backends.python.stages import StageFunction
from tests import emulator
from tests.support.backend_configs import (
    GPU,
    BackendConfig,
    parametrize_gpu_backends,
    to_mlx,
    to_numpy,
)
from tests.support.programs import RULES_DIRECTORY, build_optimizer, load_conformance_rule

NUMPY = BackendConfig("numpy", "numpy")
# Full and ragged tiles, sizes that misalign the next tensor in a pack, and arrays under 8 elements.
MIXED_SHAPES = [(16, 128), (7, 3), (16, 128), (9, 131), (1, 2), (640,), (3,), ()]
requires_gpu = pytest.mark.skipif(
    not (emulator.HAS_CUDA or emulator.HAS_METAL), reason="needs a real GPU"
)


def sample_tensors(shapes, seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [np.array(random.standard_normal(shape), dtype) for shape in shapes]


def run_training(make_optimizer, config, shapes, dtype=np.float32, step_count=3):
    """Return the parameters and the state after some steps."""
    optimizer = make_optimizer(backend=config.backend, seed=0)
    params = sample_tensors(shapes, 0, dtype)
    run_step = config.make_step_function(optimizer)
    for seed in range(1, step_count + 1):
        params = run_step(params, sample_tensors(shapes, seed, dtype))
    state_dict = to_numpy(optimizer.state_dict())
    del state_dict["checksums"]
    return {**dict(enumerate(params)), **state_dict}


def assert_matches_numpy(make_optimizer, config, shapes, tolerance=1e-5, **options):
    actual, expected = (run_training(make_optimizer, w, shapes, **options) for w in (config, NUMPY))
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        pair = (x.astype(np.float64) for x in (actual[key], array))
        np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=str(key), strict=True)


def create_clipped_lamb(**options):
    return std.clipped(std.lamb(), **options)


@parametrize_gpu_backends
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_low_precision_and_int8_state_match_numpy_bit_for_bit(config, dtype, rounding):
    def make_optimizer(**options):
        return std.sgd(0.5, momentum=0.5, state_dtype="int8", rounding=rounding, **options)

    assert_matches_numpy(make_optimizer, config, MIXED_SHAPES, tolerance=0, dtype=dtype)


@parametrize_gpu_backends
def test_axis_reductions_match_numpy_for_any_row_length(config):
    body = """
by_row = sum(grad, axis = -1) + amax(grad, axis = -1)
by_column = sum(grad, axis = -2) - amin(grad, axis = -2)
param = by_row * grad + by_column + sum(by_row * grad) + uniform()
"""
    shapes = [(600, columns) for columns in (2, 4, 8, 12, 17)]
    shapes += [(33, columns) for columns in (32, 64, 65, 128, 130, 256)] + [(2, 17_000)]
    random = np.random.default_rng(0)
    # Small integers, whose sums are exact in any order.
    grads = [random.integers(-1, 2, shape).astype(np.float32) for shape in shapes]
    actual, expected = (
        w.make_step_function(build_optimizer(body, backend=w.backend, seed=0))(grads, grads)
        for w in (config, NUMPY)
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)


@parametrize_gpu_backends
def test_misaligned_and_strided_inputs_give_the_same_bits(config):
    params, grads = (to_mlx(sample_tensors([(8, 256)] * 3, seed)) for seed in (0, 1))

    def misalign_array(x):
        return mx.concatenate([mx.zeros(1), x.reshape(-1)])[1:].reshape(x.shape)

    views = [[misalign_array(a), mx.contiguous(b.T).T, c] for a, b, c in (params, grads)]
    expected = create_clipped_lamb(backend=config.backend).apply_gradients(grads, params)
    actual = create_clipped_lamb(backend=config.backend).apply_gradients(views[1], views[0])
    np.testing.assert_array_equal(actual, expected)


@parametrize_gpu_backends
def test_results_do_not_depend_on_packs_batches_or_spans(config, monkeypatch):
    shapes = [(5, 7), (130,), (6, 40)] * 9
    expected = run_training(create_clipped_lamb, config, shapes, step_count=2)
    unpacked = registry.BACKENDS[config.backend].__replace__(pack_size=0)
    # One tensor in each launch splits every pack, and gives more batches than a span holds.
    for max_output_bytes in (batching.MAX_OUTPUT_BYTES, 1):
        for backend in (registry.BACKENDS[config.backend], unpacked):
            with monkeypatch.context() as patch:
                patch.setattr(batching, "MAX_OUTPUT_BYTES", max_output_bytes)
                patch.setitem(registry.BACKENDS, config.backend, backend)
                np.testing.assert_equal(
                    run_training(create_clipped_lamb, config, shapes, step_count=2), expected
                )


@parametrize_gpu_backends
def test_pack_with_too_many_states_for_one_launch_matches_numpy(config):
    states = [f"s{index}" for index in range(8)]
    body = "".join(f"state {s} = {index}\n{s} += grad\n" for index, s in enumerate(states))
    body += f"param -= ({' + '.join(states)}) / 100"
    shapes = [(size,) for size in range(1, 40, 3)]
    assert_matches_numpy(lambda **options: build_optimizer(body, **options), config, shapes)


@parametrize_gpu_backends
def test_extern_calls_on_mixed_shapes_match_numpy(config):
    body = "state m = 0\nm = 0.5 * m + grad\nparam -= 0.01 * (m @ (m.T @ param))"
    shapes = [(5, 3), (7, 9), (5, 3), (5, 3), (2, 33), (7, 9)]
    assert_matches_numpy(lambda **options: build_optimizer(body, **options), config, shapes, 1e-4)


@parametrize_gpu_backends
def test_parameters_of_a_batch_take_different_branches(config):
    results = []
    for run_config in (config, NUMPY):
        run_step = run_config.make_step_function(
            std.accumulate(std.adamw(0.1), k=2, backend=run_config.backend)
        )
        params = dict(zip("abc", sample_tensors([(40,)] * 3, 0), strict=True))
        for seed in range(1, 6):
            # `b` misses the second step, and is then out of phase with its neighbours.
            names = "ac" if seed == 2 else "abc"
            params = run_step(
                params, dict(zip(names, sample_tensors([(40,)] * 3, seed), strict=False))
            )
        results.append(list(params.values()))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_extern_calls_get_aligned_operands(monkeypatch):
    offsets, run_stage = [], StageFunction.__call__

    def record_offsets(function, operands, *arguments):
        offsets.extend(np.asarray(array).ctypes.data % 16 for array in operands.values())
        return run_stage(function, operands, *arguments)

    monkeypatch.setattr(StageFunction, "__call__", record_offsets)
    params = to_mlx(sample_tensors([(3, 3), (8, 8)], 0))
    optimizer = build_optimizer("x = 2 * grad\nparam = x @ x.T @ x", backend=GPU.backend)
    optimizer.apply_gradients(params, params)
    # MLX's CPU allocator aligns to 8 bytes only.
    assert set(offsets) == {np.asarray(mx.ones(64)).ctypes.data % 16}


def test_unused_slots_do_not_repeat_an_input(recorder):
    params = [mx.ones((40, 30))]
    std.sgd(backend=GPU.backend).apply_gradients(params, params)
    assert sum(x.size == 1200 for launch in recorder.launches for x in launch.inputs) == 2


def test_branch_skipped_by_host_writes_no_tensor(recorder):
    optimizer, params = std.accumulate(std.adamw(), k=2, backend=GPU.backend), [mx.ones(4096)]
    for _ in range(2):
        optimizer.apply_gradients(params, params)
    counts = [sum(x.size == 4096 for x in launch.outputs) for launch in recorder.launches]
    assert [count for count in counts if count] == [1, 4]


def test_eager_conditions_read_no_result_of_the_current_step(recorder, monkeypatch):
    optimizer, params = std.accumulate(std.adamw(), k=2, backend=GPU.backend), [mx.ones(64)]
    optimizer.apply_gradients(params, params)
    recorder.launches.clear()
    launch_counts, convert = [], mlx_launcher.MlxLauncher.download_array

    def record_read(launcher, array):
        launch_counts.append(len(recorder.launches))
        return convert(launcher, array)

    monkeypatch.setattr(mlx_launcher.MlxLauncher, "download_array", record_read)
    optimizer.apply_gradients(params, params)
    assert set(launch_counts) == {0}


@pytest.mark.parametrize("name", ["nadam", "lamb", "adafactor", "accumulate", "prodigy", "shampoo"])
def test_traced_step_matches_numpy(name):
    rule = optdsl.load(RULES_DIRECTORY / f"{name}.opt")[
        load_conformance_rule(name).hyperparameters.name
    ]
    arguments = {"eps": 1.0} if name == "shampoo" else {}
    params, grads = (sample_tensors([(3, 4), (9, 5), (9, 5), (7,)], seed) for seed in (0, 1))
    reference, optimizer = (rule(backend=b, **arguments) for b in ("numpy", GPU.backend))
    actual, state = to_mlx(params), optimizer.init_state(to_mlx(params))
    for _ in range(4):
        params = reference.apply_gradients(grads, params)
        arrays = to_mlx(grads), actual, state
        if emulator.HAS_CUDA:
            actual, state = mx.compile(optimizer.apply)(*arrays)
        else:
            actual, state = emulator.run_exported(optimizer.apply, *arrays)
    for expected, array in zip(params, to_numpy(actual), strict=True):
        np.testing.assert_allclose(array, expected, atol=1e-5)


def test_pooled_parameters_are_aligned_like_allocations():
    params = to_mlx(sample_tensors([(3,), (65,), (2,), (7,)], 0))
    results = std.sgd(backend=GPU.backend).apply_gradients(params, params)
    addresses = [np.asarray(result).ctypes.data for result in results]
    assert [address - addresses[0] for address in addresses] == [0, 256, 768, 1024]


def test_grid_of_many_tiles_stays_within_32_bits(monkeypatch):
    monkeypatch.setattr(
        mlx_launcher, "_launch_metal", lambda source, inputs, options: options["grid"]
    )
    grid = mlx_launcher.MlxLauncher(registry.GPU_DIALECTS["metal"]).launch_kernel(
        None, 2**28 + 1, [], [], []
    )
    assert grid == (32 * GRID_WIDTH, 2**28 // GRID_WIDTH + 1, 1)


@requires_gpu
def test_tiles_beyond_first_grid_row_are_updated():
    # A tile has one index along the first axis.
    grad = mx.random.randint(-3, 4, (GRID_WIDTH + 5, 2, 2)).astype(mx.float32)
    optimizer = build_optimizer("param = sum(grad, axis = 1) * grad", backend=GPU.backend)
    (actual,) = optimizer.apply_gradients([grad], [grad])
    assert mx.array_equal(actual, grad.sum(1, keepdims=True) * grad)


@requires_gpu
@pytest.mark.parametrize("make_optimizer", [create_clipped_lamb, std.adafactor])
def test_large_tensors_match_numpy(make_optimizer):
    shapes = [(5000, 1030), (512, 512), (512, 512), (700, 768), (3, 400_000)]
    assert_matches_numpy(make_optimizer, GPU, shapes, 1e-4, step_count=2)
