"""Reshapes cost no pass over memory, and fusing them keeps the results."""

import random

import numpy as np
import pytest

from optdsl.compiler.specialize import plan_model
from optdsl.ir.plan import ExternCall, get_written_buffers
from optdsl.ir.types import DType, resolve_shape
from optdsl.passes.pipeline import PassOptions
from tests.support.backend_configs import BACKENDS, GPU
from tests.support.programs import build_optimizer, emit_optimizer_source, lower_optimizer

NORMALIZED_BLOCKS = """
state m = 0
m = 0.9 * m + grad
blocks = reshape(m, 3, -1, cols(m))
param -= lr * as_param(blocks / norm(blocks, axis = [-2, -1]))
"""
OUTER_PRODUCT = """
v = sum(grad, axis = 1)
param += reshape(v, -1, 1) * reshape(v, 1, -1) + v
"""
STORED_PRODUCT_OPERAND = """
state m = 0
m = 0.9 * m + grad
blocks = reshape(m, 3, -1, cols(m))
param -= as_param(blocks @ blocks.T @ blocks / norm(blocks, axis = [-2, -1]) / sum(m @ m.T))
"""


def plan_body(body, shape, **attributes):
    program = lower_optimizer(build_optimizer(body), shape, **attributes)
    return plan_model((program,), PassOptions(fused_kernels=True, stochastic_rounding=True))[0]


def count_full_passes(plan, shape):
    """Return the number of kernels, and of temporaries, with as many elements as the parameter."""
    shapes = [kernel.shape for kernel in plan.get_kernels()]
    temporaries = [b.shape for s in plan.stages for b in get_written_buffers(s) if b.is_temporary]
    return tuple(
        sum(np.prod(resolve_shape(x, shape)) == np.prod(shape) for x in items)
        for items in (shapes, temporaries)
    )


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (NORMALIZED_BLOCKS, (12, 5)),
        (
            NORMALIZED_BLOCKS.replace("norm(blocks,", "rms(blocks, axis = -1) / norm(blocks,"),
            (9, 5),
        ),
        ("param -= grad / rms(grad, axis = [1, 2, 3])", (5, 3, 3, 4)),
        ("param -= grad / amax(grad, axis = [0, 2])", (5, 3, 3, 4)),
        ("x = as_matrix(grad)\nparam -= as_param(x - mean(x, axis = 1))", (5, 3, 3, 4)),
    ],
)
def test_reduction_of_reshaped_tensor_takes_two_passes_and_no_copy(body, shape, dtype):
    plan = plan_body(body, shape, dtype=dtype, grad_dtype=dtype)
    assert count_full_passes(plan, shape) == (2, 0)
    assert not any(isinstance(stage, ExternCall) for stage in plan.stages)


def test_transposed_batch_is_normalized_without_a_transposed_copy():
    body = "x = grad.T\nx /= norm(x, axis = [-2, -1])\nparam -= (x @ x.T @ x).T"
    first, *_ = plan_body(body, (2, 5, 3)).get_kernels()
    assert ([buffer.key for buffer in first.loads.values()], first.stores) == (["grad"], ())
    grad = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    step = BACKENDS[0].make_step_function(build_optimizer(body, backend="numpy"))
    x = grad / np.linalg.matrix_norm(grad, keepdims=True)
    np.testing.assert_allclose(step({"w": 0 * grad}, {"w": grad})["w"], -x @ x.mT @ x, atol=1e-6)


def test_triangle_is_computed_inside_the_kernel():
    assert len(plan_body("param -= triu(grad)", (2, 5, 4)).stages) == 1


def test_elementwise_rule_with_reshapes_is_flattened():
    plan = plan_body("param -= as_param(abs(reshape(grad, 2, -1)))", (4, 3))
    assert plan.program.is_flattened


def test_new_size_emits_the_same_c_source():
    optimizer = build_optimizer(NORMALIZED_BLOCKS.replace("norm", "rms"))
    assert len({emit_optimizer_source(optimizer, "c", x) for x in [(6, 5), (3072, 1024)]}) == 1


def run_steps(body, shape, config, **options):
    generator = np.random.default_rng(0)
    optimizer = build_optimizer(body, backend=config.backend, seed=0, **options)
    step = config.make_step_function(optimizer)
    params = {name: generator.normal(size=shape).astype(np.float32) for name in "ab"}
    for _ in range(3):
        params = step(params, {n: generator.normal(size=shape).astype(np.float32) for n in params})
    return np.stack(list(params.values()))


def check_against_numpy_backend(body, shape, config, tolerance=1e-4, **options):
    expected, actual = (run_steps(body, shape, x, **options) for x in (BACKENDS[0], config))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@pytest.mark.parametrize(
    "config", [BACKENDS[1], pytest.param(GPU, marks=pytest.mark.exhaustive)], ids=str
)
@pytest.mark.parametrize("body", [OUTER_PRODUCT, STORED_PRODUCT_OPERAND], ids=["outer", "stored"])
def test_kernels_read_one_buffer_in_several_shapes(body, config):
    check_against_numpy_backend(body, (6, 6), config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [BACKENDS[1], GPU], ids=str)
def test_reshaped_state_can_be_quantized(config):
    check_against_numpy_backend(NORMALIZED_BLOCKS, (96, 64), config, 1e-2, state_dtype="int8")


SIZES = [
    "shape(param)",
    "2, -1, cols(param)",
    "3, -1",
    "rows(param), -1, 2",
    "2, rows(param) / 2, 2, -1",
    "4, 1, 3, 8",
    "-1",
]
TERMS = [
    "x * {y}",
    "x + normal_like",
    "x - mean({y}, axis = {axes})",
    "x / (1 + norm(x, axis = {axes}))",
    "x if amax({y}, axis = {axes}) > 0.9 else {y}",
    "x if step % 2 == 0 else {y}",
    "x + (position(x, -1) > 0) / (1 + rms({y}))",
    "x + reshape(swap_axes({y}, 0, -1), shape(x))",
    "x @ (x.T @ {y}) / 50 if len(shape(x)) > 1 else x",
]


def generate_body(seed):
    """Return statements that each reshape a variable, and combine it with another."""
    generator, names = random.Random(seed), ["param", "grad", "m", "v", "u"]
    lines = ["state m = param", "state v = as_param(0)", "u = grad"]
    for target in [*generator.choices(names, k=5), "param"]:
        sizes = generator.choice(SIZES)
        rank = 2 if sizes == SIZES[0] else sizes.count(",") + 1
        term = generator.choice(TERMS).format(
            y=f"reshape({generator.choice(names)}, {sizes})",
            axes=generator.sample(range(rank), generator.randint(1, rank)),
        )
        term = term.replace("normal_like", "reshape(uniform(), shape(x))")
        lines.append(f"x = reshape({generator.choice(names)} + {target}, {sizes})")
        lines.append(f"{target} = as_param(tanh({term}))")
    return "\n".join([*lines, "param += 0.1 * (m + v + u)"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(24))
def test_native_backend_agrees_on_random_reshapes(seed):
    check_against_numpy_backend(generate_body(seed), (12, 8), BACKENDS[1], 1e-3)
