"""A parameter keeps its facts when one call sees its module and another only its array."""

import pickle

import numpy as np
import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl import std
from tests.runtime.facts.models import RULES, create_gradients, create_model, flatten_arrays


def create_optimizer(**options):
    return std.muon_adamw(0.1, ns_steps=1, **{"backend": "numpy", **options})


def assert_trees_close(actual, expected):
    actual = flatten_arrays(actual)
    for name, array in flatten_arrays(expected).items():
        np.testing.assert_allclose(actual[name], array, atol=1e-5, err_msg=name)


@pytest.fixture(scope="module")
def expected_weights():
    """The weights after two updates that both see the modules."""
    model, optimizer = create_model(), create_optimizer()
    for _ in range(2):
        optimizer.update(model, create_gradients(model))
    return model.parameters()


def copy_by_file(optimizer, path):
    optimizer.save_state(path)
    (copy := create_optimizer()).load_state(path)
    return copy


def copy_by_tree(optimizer, path):
    (copy := create_optimizer()).state = tree_unflatten(tree_flatten(optimizer.state))
    return copy


@pytest.mark.parametrize(
    "resume",
    [lambda x, _: x, lambda x, _: pickle.loads(pickle.dumps(x)), copy_by_file, copy_by_tree],
    ids=["same", "pickle", "file", "tree"],
)
def test_plain_tree_continues_with_facts_of_modules(resume, expected_weights, tmp_path):
    model, optimizer = create_model(), create_optimizer()
    optimizer.update(model, create_gradients(model))
    optimizer = resume(optimizer, tmp_path / "state.safetensors")
    actual = optimizer.apply_gradients(create_gradients(model), model.parameters())
    assert_trees_close(actual, expected_weights)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_init_on_plain_tree_defers_to_modules(is_compiled, expected_weights):
    model, optimizer = create_model(), create_optimizer(backend="auto" if is_compiled else "numpy")
    optimizer.init(model.trainable_parameters())

    def run_step(gradients):
        optimizer.update(model, gradients)

    if is_compiled:
        state = [model.state, optimizer.state]
        run_step = mx.compile(run_step, inputs=state, outputs=state)
    for _ in range(2):
        run_step(create_gradients(model))
    assert_trees_close(model.parameters(), expected_weights)


def test_functional_state_carries_facts(expected_weights):
    model = create_model()
    params, state = model.parameters(), create_optimizer().init_state(model)
    for _ in range(2):
        params, state = create_optimizer().apply(create_gradients(model), params, state)
    assert_trees_close(params, expected_weights)


def test_modules_continue_with_facts_of_plain_tree():
    model, optimizer = create_model(), RULES.add_facts(backend="numpy")
    before = flatten_arrays(model.parameters())
    model.update(optimizer.apply_gradients(create_gradients(model), model.parameters()))
    model.layers.pop()
    resumed = RULES.add_facts(backend="numpy")
    resumed.load_state_dict(optimizer.state_dict())
    resumed.update(model, create_gradients(model))
    for name, array in flatten_arrays(model.parameters()).items():
        np.testing.assert_allclose(array - before[name], 400, rtol=1e-6, err_msg=name)


def test_loading_and_reset_replace_facts_of_running_optimizer():
    def run_step(optimizer, has_modules):
        model = create_model()
        params = model if has_modules else model.parameters()
        result = optimizer.apply_gradients(create_gradients(model), params)
        return round((result["table"]["weight"] - model.table.weight).mean().item())

    first, second = (RULES.add_facts(backend="numpy") for _ in range(2))
    assert (run_step(first, True), run_step(second, False)) == (210, 200)
    second.load_state_dict(first.state_dict())
    first.state = {}
    assert (run_step(first, False), run_step(second, False)) == (200, 210)


def test_trace_and_explain_see_modules():
    model = create_model()
    rows = optdsl.trace(RULES.add_facts(), model, create_gradients(model), steps=1).rows
    change = rows["table.weight"][-1].steps[0].mean - model.table.weight.mean().item()
    assert change == pytest.approx(210)
    states = create_optimizer().explain(model).states
    assert sum(state.parameters for state in states if state.name == "muon/m") == 4


def test_rule_that_reads_no_fact_records_none():
    model, optimizer = create_model(), std.adamw(backend="numpy")
    optimizer.update(model, create_gradients(model))
    assert "facts" not in optimizer.state


@pytest.mark.parametrize("text", ["[]", '{"roles":{"/w":"tail"}}', '{"batch_axes":{"/w":-1}}', "{"])
def test_invalid_record_is_rejected(text):
    model, optimizer = create_model(), RULES.add_facts(backend="numpy")
    optimizer.init(model)
    with pytest.raises(optdsl.Error, match="the state's `facts` is"):
        optimizer.state = {**optimizer.state, "facts": {text: np.zeros(0, np.uint8)}}
