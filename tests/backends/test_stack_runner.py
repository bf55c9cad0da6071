"""The native backend runs a large stack of independent matrices in chunks."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16

from optdsl.backends.native.batches.stack_runner import select_chunk_shape
from optdsl.compiler.specialize import plan_model
from optdsl.passes.pipeline import PassOptions
from tests.support.backend_configs import BACKENDS, CONFIGS, make_config_mark
from tests.support.programs import build_optimizer, lower_optimizer

SHAPE = (8, 8, 1 << 15)
BODY = """
state m = 0
state total = 0
total += step
m = 0.5 * m + grad
param -= total / length(param, 0) * ((m @ m.T / size + eye(8)) @ m)
"""


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("grad / norm(grad, axis = [1, 2])", (2, 8, 1 << 15)),
        ("grad / norm(grad)", None),
        ("grad / global_sum(1)", None),
        ("grad - mean(grad, axis = 0)", None),
        ("grad * position(grad, 0)", None),
        ("uniform()", None),
        ("swap_axes(grad, 0, 1)", None),
        ("grad[::-1]", None),
        ("as_param(reshape(grad, 4, -1) / sum(reshape(grad, 4, -1), axis = 1))", None),
        ("as_param(as_matrix(grad) @ as_matrix(grad).T @ as_matrix(grad))", None),
    ],
)
def test_only_independent_matrices_are_split(term, expected):
    program = lower_optimizer(build_optimizer(f"param -= grad @ grad.T @ ({term})"), SHAPE)
    (plan,) = plan_model((program,), PassOptions(fused_kernels=True))
    assert select_chunk_shape(plan.program, SHAPE) == expected


def run_steps(config, **options):
    generator = np.random.default_rng(0)
    step = config.make_step_function(build_optimizer(BODY, backend=config.backend, **options))
    params = {name: np.zeros(SHAPE, np.float32) for name in "ab"}
    for _ in range(3):
        params = step(params, {n: generator.standard_normal(SHAPE, np.float32) for n in params})
    return np.stack(list(params.values()))


@make_config_mark([BACKENDS[1], pytest.param(CONFIGS[-1], marks=pytest.mark.exhaustive)])
def test_chunks_give_the_result_of_the_whole_stack(config):
    np.testing.assert_allclose(run_steps(config), run_steps(BACKENDS[0]), atol=1e-5, rtol=1e-4)


@pytest.mark.exhaustive
def test_chunks_read_and_write_quantized_state():
    actual, expected = (run_steps(config, state_dtype="int8") for config in BACKENDS[1::-1])
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_chunks_use_the_random_bits_and_the_layer_of_the_whole_stack():
    # The product is exact, so the rounded results are equal only if their random bits are.
    body = "param = (1 + layer_index) * (round(4 * uniform(8, 8)) @ grad) / 4096 + 1"
    grad = np.random.default_rng(0).integers(8, size=(4, *SHAPE[1:])).astype(bfloat16)
    grads = dict.fromkeys(["layers.0.weight", "layers.1.weight"], grad)
    actual, expected = (
        build_optimizer(body, backend=backend, seed=0).apply_gradients(grads, grads)
        for backend in ("native", "numpy")
    )
    for name in grads:
        assert np.array_equal(actual[name], expected[name])


def test_temporaries_are_smaller_than_the_stack():
    optimizer = build_optimizer(BODY, backend="native")
    params, grads = ({"w": np.ones((32, *SHAPE[1:]), np.float32)} for _ in range(2))
    optimizer.update(params, grads)
    tracemalloc.start()
    optimizer.update(params, grads)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < params["w"].nbytes / 4
