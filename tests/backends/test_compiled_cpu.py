"""Steps that `mx.compile` runs on the CPU: their values, and the `mlx` backend's loops."""

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from tests.emulator import graph
from tests.support.assertions import assert_allclose, run_reference_adamw
from tests.support.programs import build_optimizer

RULES = {
    "momentum": lambda **options: std.sgd(0.1, momentum=0.9, dampening=0.5, **options),
    "lion": lambda **options: std.clipped(std.lion(0.1), **options),
    "adamw": lambda **options: std.clipped(std.adamw(0.1), **options),
    "adadelta": lambda **options: std.clipped(std.adadelta(), **options),
}
SMALL_SHAPE, LARGE_SHAPE = (5, 30), (4096, 2048)


@pytest.fixture(autouse=True)
def cpu_stream():
    with mx.stream(mx.cpu):
        yield


def compile_step(optimizer, params):
    state = [params, optimizer.state]
    return mx.compile(lambda grads: optimizer.update(params, grads), inputs=state, outputs=state)


def convert_to_mlx(tree):
    return {name: mx.array(x) for name, x in tree.items()}


def list_tensor_loops(optimizer, shape):
    """Return the operations of a compiled step that write a full tensor, for two parameters."""
    params = {"a": mx.ones(shape), "b": mx.ones(shape)}
    optimizer.init(params)
    grads = {"a": mx.ones(shape), "b": mx.ones(shape)}

    def run_step(grads, params, state):
        # `mx.compile(inputs=optimizer.state)` substitutes its tracers in the same manner.
        optimizer.state.update(state)
        return optimizer.apply_gradients(grads, params), optimizer.state

    nodes = graph.list_fused_primitives(run_step, grads, params, optimizer.state)
    full_size_nodes = [node for node in nodes if node.outputs[0].size == params["a"].size]
    return [node for node in full_size_nodes if node.name not in ("Transpose", "Reshape")]


@pytest.mark.parametrize("rule", RULES)
def test_compiled_step_matches_numpy_for_small_and_large_tensors(rule):
    rng = np.random.default_rng(0)

    def make_tree():
        shapes = {"a": LARGE_SHAPE, "b": SMALL_SHAPE, "c": ()}
        return {name: rng.uniform(1, 2, shape).astype("f") for name, shape in shapes.items()}

    expected, reference = make_tree(), RULES[rule](backend="numpy")
    actual, optimizer = convert_to_mlx(expected), RULES[rule]()
    optimizer.init(actual)
    run_step = compile_step(optimizer, actual)
    for grads in (make_tree(), make_tree(), make_tree()):
        reference.update(expected, grads)
        run_step(convert_to_mlx(grads))
    for name in expected:
        assert_allclose(actual[name], expected[name])


@pytest.mark.parametrize(("rule", "sum_count"), [("momentum", 0), ("lion", 2)])
def test_small_tensor_has_one_loop_besides_its_sum_of_squares(rule, sum_count):
    assert len(list_tensor_loops(RULES[rule](backend="mlx"), SMALL_SHAPE)) == 2 + sum_count


def test_scalar_arithmetic_on_reduction_is_not_fused_into_loop():
    optimizer = build_optimizer("param -= lr * tanh(amax(grad)) * grad", backend="mlx")
    assert not any("Tanh" in node.name for node in list_tensor_loops(optimizer, SMALL_SHAPE))


def test_edited_step_counters_apply_per_parameter():
    # Sorting by name and sorting by size give different orders.
    params, optimizer = {"a": mx.zeros(3), "b": mx.zeros(1), "c": mx.zeros(2)}, std.adamw(0.1)
    optimizer.init(params)
    run_step = compile_step(optimizer, params)
    grads = {name: mx.ones_like(param) for name, param in params.items()}
    run_step({name: 0 * x for name, x in grads.items()})
    optimizer.state["numbers"]["step"] = mx.array([4, 0, 0, 0, 2, 0])[::2]
    run_step(grads)
    for name, count in {"a": 4, "b": 0, "c": 2}.items():
        assert_allclose(params[name], run_reference_adamw(0, [0] * count + [1], 0.1))
