"""`auto` checks each GPU kernel before it uses it, and falls back to MLX."""

import functools
import warnings

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends.gpu import mlx_launcher, self_check
from tests.support.backend_configs import GPU, BackendConfig, parametrize_gpu_backends
from tests.support.programs import RULES_DIRECTORY, build_optimizer, load_conformance_rule

SHAPES = [(3, 4), (3, 4), (9, 5), (9, 5)]


def assert_auto_matches_numpy(make_optimizer, backend, dtype=np.float32, **inputs):
    results, random = [], np.random.default_rng(0)
    start, grads = ([random.standard_normal(s).astype(dtype) for s in SHAPES] for _ in range(2))
    for config in (BackendConfig("numpy", "numpy"), BackendConfig("auto", "mlx")):
        params, optimizer = start, make_optimizer(backend=config.backend)
        for _ in range(4):
            params = config.make_step_function(optimizer)(params, grads, **inputs)
        results.append(np.concatenate([x.ravel() for x in params]).astype(np.float32))
    np.testing.assert_allclose(*results, atol=1e-4)
    assert optimizer.last_backend == backend


@pytest.mark.parametrize("name", sorted(path.stem for path in RULES_DIRECTORY.iterdir()))
def test_correct_kernels_pass(name, select_gpu):
    select_gpu(GPU.backend)
    rule = optdsl.load(RULES_DIRECTORY / f"{name}.opt")[
        load_conformance_rule(name).hyperparameters.name
    ]
    arguments = {"eps": 1.0} if name == "shampoo" else {}
    inputs = {"loss": np.float32(2)} if name == "polyak" else {}
    with warnings.catch_warnings(action="error"):
        assert_auto_matches_numpy(functools.partial(rule, **arguments), GPU.backend, **inputs)


@parametrize_gpu_backends
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_kernels_with_random_numbers_and_low_precision_pass(config, state_dtype, select_gpu):
    select_gpu(config.backend)
    body = "state m = 0\nm = 0.5 * m + grad + uniform()\nparam -= lr * m"
    make_optimizer = functools.partial(build_optimizer, body, state_dtype=state_dtype, seed=0)
    with warnings.catch_warnings(action="error"):
        assert_auto_matches_numpy(make_optimizer, config.backend, ml_dtypes.bfloat16)


@parametrize_gpu_backends
def test_check_runs_each_kernel_of_the_update_once(config, select_gpu, monkeypatch, recorder):
    select_gpu(config.backend)
    checked, launch_check = [], self_check._launch_check

    def record_launch(launch, launcher):
        checked.append(launch.source)
        return launch_check(launch, launcher)

    monkeypatch.setattr(self_check, "_launch_check", record_launch)
    for shapes in ([(5,)] * 3, [(300,)] * 13, [(2,)]):
        params = [mx.ones(shape) for shape in shapes]
        std.adamw().apply_gradients(params, params)
    assert len(checked) == len(set(checked)) == 2
    signatures = {(launch.name, launch.source, launch.buffer_count) for launch in recorder.launches}
    assert len(signatures) == 2


FAULTS = {
    "arithmetic": ("sqrt(float x) { return ", "sqrt(float x) { return 900.0f * "),
    "vector load": ("values[3] = packed.w;", "values[3] = packed.z;"),
    "ragged edge": ("k < count ? source[k]", "k + 1u < count ? source[k]"),
    "NaN": ("sqrt(float x) { return ", "sqrt(float x) { return x != x ? 0.0f : "),
    "counter": ("[index] + (int)", "[index] - (int)"),
    "partial sums": ("chunk = chunk + part;", "chunk = part;"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_kernel_falls_back_to_mlx_with_one_warning(fault, select_gpu, monkeypatch):
    select_gpu(GPU.backend)
    launch_kernel = mlx_launcher.MlxLauncher.launch_kernel

    def launch_miscompiled(launcher, source, *arguments):
        header = source.header.replace(*FAULTS[fault])
        return launch_kernel(launcher, source.__replace__(header=header), *arguments)

    monkeypatch.setattr(mlx_launcher.MlxLauncher, "launch_kernel", launch_miscompiled)
    body = "param -= sqrt(grad * grad) * step / norm(grad)"
    with pytest.warns(optdsl.OptdslWarning, match="disagreed with NumPy") as caught:
        for _ in range(2):
            assert_auto_matches_numpy(functools.partial(build_optimizer, body), "mlx")
    assert len(caught) == 1


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_kernel_that_fails_at_evaluation_falls_back_to_mlx(error, select_gpu, monkeypatch):
    select_gpu(GPU.backend)

    class FailingMlx:
        def __getattr__(self, name):
            return getattr(mx, name)

        def eval(self, arrays):
            raise error("Thread group size is greater than the maximum allowed")

    monkeypatch.setattr(mlx_launcher, "mx", FailingMlx())
    with pytest.warns(optdsl.OptdslWarning, match="did not compile or run: Thread group"):
        assert_auto_matches_numpy(std.adamw, "mlx")


def test_wrong_branch_kernel_falls_back_to_the_general_one(select_gpu, monkeypatch):
    select_gpu(GPU.backend)
    make_optimizer = functools.partial(build_optimizer, "if step % 2 == 0:\n    param -= grad")
    make_optimizer().explain([mx.ones(shape) for shape in SHAPES])
    monkeypatch.setattr(self_check, "_is_close", lambda *arguments: False)
    with pytest.warns(optdsl.OptdslWarning, match="branches skip no work"):
        assert_auto_matches_numpy(make_optimizer, GPU.backend)


def test_kernel_with_too_many_buffers_falls_back_to_mlx(select_gpu):
    select_gpu("metal")
    states = [f"s{index}" for index in range(16)]
    body = "".join(f"state {s} = {index}\n{s} += grad\n" for index, s in enumerate(states))
    body += f"param -= ({' + '.join(states)}) / 100"
    with pytest.warns(optdsl.OptdslWarning, match="31 buffers"):
        assert_auto_matches_numpy(functools.partial(build_optimizer, body), "mlx")
    with pytest.raises(optdsl.Error, match="31 buffers"):
        build_optimizer(body, backend="metal").apply_gradients([mx.ones(4)], [mx.ones(4)])
