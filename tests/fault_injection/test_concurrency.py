"""Threads, forks, and an interpreter without MLX."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import ml_dtypes
import numpy as np
import pytest

import optdsl
from tests.fault_injection.processes import run_script
from tests.support.backend_configs import BackendConfig

RULE = """
optimizer rule(lr = 0.1):
    state m = 0
    m = lerp(m, grad / global_norm(grad) + normal(), 0.1)
    param -= lr * (m / norm(m) + mean(grad, axis = 0) + amax(grad, axis = 1))
"""
NATIVE = BackendConfig("native", "numpy")


def train_and_snapshot(rule, config, seed, shape=(300, 700), dtype=np.float32):
    sample_normal = np.random.default_rng(seed).standard_normal
    params = {name: sample_normal(shape).astype(dtype) for name in "ab"}
    optimizer = rule(lr=0.1 + seed, backend=config.backend, seed=0)
    run_step = config.make_step_function(optimizer)
    for _ in range(4):
        params = run_step(params, params)
    return [np.array(x).tobytes() for x in (params | optimizer.state_dict()).values()]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_results_are_bitwise_equal_for_any_thread_count(dtype, monkeypatch):
    rule, results = optdsl.loads(RULE).rule, []
    for thread_count in (1, 2, 3, 7, 1000):
        monkeypatch.setenv("OPTDSL_NUM_THREADS", str(thread_count))
        results.append(train_and_snapshot(rule, NATIVE, 0, (700, 2100), dtype))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("thread_count", ["0", "-1", "two", "1.5"])
def test_invalid_thread_count_is_rejected(thread_count, monkeypatch):
    monkeypatch.setenv("OPTDSL_NUM_THREADS", thread_count)
    with pytest.raises(optdsl.Error, match="OPTDSL_NUM_THREADS"):
        train_and_snapshot(optdsl.loads(RULE).rule, NATIVE, 0)


@pytest.mark.parametrize(
    "config",
    [
        NATIVE,
        BackendConfig("numpy", "numpy"),
        BackendConfig("native", "mlx"),
        BackendConfig("mlx", "mlx"),
    ],
    ids=str,
)
def test_concurrent_optimizers_match_sequential_ones(config, monkeypatch):
    monkeypatch.setenv("OPTDSL_NUM_THREADS", "3")
    rule, barrier = optdsl.loads(RULE).rule, Barrier(4)
    shape = (300, 700) if config.backend == "native" else (30, 7)

    def train_concurrently(seed):
        barrier.wait()
        return train_and_snapshot(rule, config, seed, shape)

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(train_concurrently, range(4)))
    assert actual == [train_and_snapshot(rule, config, seed, shape) for seed in range(4)]


def test_fork_during_update_in_another_thread_is_safe():
    script = """
import signal, threading
def make_step_function():
    optimizer, param = std.adam(0.25, backend="native"), np.zeros(1 << 20, np.float32)
    grad = np.ones_like(param)
    optimizer.update(param, grad)
    return lambda: optimizer.update(param, grad), param
(run_step, param), (run_background_step, _) = make_step_function(), make_step_function()
finished = threading.Event()
def run_until_finished():
    while not finished.is_set():
        run_background_step()
threading.Thread(target=run_until_finished, daemon=True).start()
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        run_step()
        is_correct = np.allclose(param, -0.5) and check_adam_step(1 << 20) == "native"
        os._exit(0 if is_correct else 1)
    assert os.waitpid(child, 0)[1] == 0
finished.set()
run_step()
np.testing.assert_allclose(param, -0.5, 1e-6)
"""
    run_script(script, OPTDSL_NUM_THREADS=4)


def test_numpy_features_work_without_mlx(tmp_path):
    script = """
import copy, pickle
from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.frontend.lowering.request import Invocation, ParameterSpec
assert [check_adam_step(), check_adam_step(backend="numpy")] == ["native", "numpy"]
params = {"w": std.he_normal(seed=1).sample((4, 3))}
optimizer = std.adamw(std.cosine(0.1, 10))
optimizer.update(params, copy.deepcopy(params))
optimizer.save_state(os.environ["STATE"])
optimizer.load_state(os.environ["STATE"])
pickle.loads(pickle.dumps(optimizer)).apply_gradients(params, params)
str(optimizer.explain(params))
std.momentum().transform(params)
for target in TARGETS:
    emit_source(target, Invocation(std.adam.definition, ()), {}, ParameterSpec("w", (4, 3)))
for backend in ("mlx", "metal", "cuda"):
    try:
        check_adam_step(backend=backend)
    except optdsl.Error as error:
        print("needs MLX" in str(error))
"""
    block_mlx_import = "import sys; sys.modules['mlx'] = sys.modules['mlx.core'] = None"
    assert run_script(script, block_mlx_import, STATE=tmp_path / "state") == "True\n" * 3
