"""A state is used only with its own model and optimizer, and a reset forgets the model."""

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.runtime.state.scenarios import RULES, make_tree
from tests.runtime.state.test_invalid_state import apply_step
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import CONFIGS, make_config_mark


@make_config_mark([CONFIGS[0], CONFIGS[-1]])
def test_reset_accepts_state_of_pruned_weights(config):
    optimizer = std.sgd(1, momentum=0.5, backend=config.backend)
    step, ones = config.make_step_function(optimizer), np.ones((4, 3), np.float32)
    step({"w": ones}, {"w": ones})
    flat = {name: x[:2] if x.ndim == 2 else x for name, x in optimizer.state_dict().items()}
    optimizer.state = {}
    optimizer.load_state_dict(flat)
    assert_allclose(step({"w": ones[:2]}, {"w": ones[:2]})["w"], 1 - 1.5)


def test_reset_accepts_argument_that_adds_state():
    optimizer = apply_step(std.sgd(1, backend="numpy"))
    optimizer.state = {}
    optimizer.momentum = 0.5
    assert "a:momentum/velocity" in apply_step(optimizer).state_dict()


def test_shapes_of_other_calls_do_not_constrain_loading():
    optimizer, other = RULES.descend(0.1, backend="numpy"), {"a": np.ones(5, np.float32)}
    optimizer.explain(other)
    optimizer.apply(other, other, optimizer.init_state(other))
    optimizer.load_state_dict(apply_step(RULES.descend(0.1, backend="numpy")).state_dict())
    assert int(apply_step(optimizer).step) == 2


def test_evaluation_of_tree_with_other_names_is_rejected():
    ones = np.ones(2, np.float32)
    model = {"w": ones, "encoder": {"w": ones, "b": ones, "frozen": ones}}
    grads = {"w": ones, "encoder": {"w": ones, "b": ones}}
    optimizer, plain = std.ema(std.sgd(1, backend="numpy"), 0.5), std.sgd(1, backend="numpy")
    plain.apply_gradients(grads, model)
    optimizer.apply_gradients(grads, model)
    for tree in (model["encoder"], {"model": model}, {"other": ones}, ones):
        with pytest.raises(optdsl.Error, match="has no state"):
            optimizer.evaluation_parameters(tree)
        plain.evaluation_parameters(tree)
    weights = optimizer.evaluation_parameters({"encoder": model["encoder"]})["encoder"]
    assert_allclose([weights["b"][0], weights["frozen"][0]], [0.5, 1])


@pytest.mark.parametrize(
    "action",
    [
        lambda inner, path: inner.state,
        lambda inner, path: inner.state_dict(),
        lambda inner, path: inner.save_state(path),
        lambda inner, path: inner.evaluation_parameters(make_tree(0, "ab")),
        lambda inner, path: inner.learning_rate,
        lambda inner, path: setattr(inner, "state", {}),
    ],
)
def test_state_of_wrapped_optimizer_is_rejected(action, tmp_path):
    inner = RULES.descend(std.cosine(0.1, 6), backend="numpy")
    wrapper = apply_step(RULES.every(RULES.every(inner)))
    with pytest.raises(optdsl.Error, match=r"wrapper `every\(every\(descend\)\)`"):
        action(inner, tmp_path / "state")
    action(apply_step(inner), tmp_path / "state")
    assert int(wrapper.step) == 1


def test_state_loaded_into_wrapped_optimizer_is_never_ignored():
    flat = apply_step(RULES.descend(0.1, backend="numpy")).state_dict()
    wrapper = RULES.every(inner := RULES.descend(0.1, backend="numpy"))
    inner.load_state_dict(flat)
    with pytest.raises(optdsl.Error, match=r"wrapper `every\(descend\)`"):
        apply_step(wrapper)
    assert (int(wrapper.step), int(apply_step(inner).step)) == (0, 2)


def test_wrapper_holds_state_only_while_it_exists():
    flat = apply_step(RULES.descend(0.1, backend="numpy")).state_dict()
    wrapper = apply_step(RULES.every(inner := RULES.descend(0.1, backend="numpy")))
    with pytest.raises(optdsl.Error, match=r"wrapper `every\(descend\)`"):
        inner.load_state_dict(flat)
    del wrapper
    assert inner.state == {}
    inner.load_state_dict(flat)


def test_functional_state_of_other_model_is_rejected():
    optimizer, transform = RULES.descend(0.1, backend="numpy"), std.momentum(backend="numpy")
    first, second, both = make_tree(0, "a"), make_tree(0, "b"), make_tree(0, "ab")
    state, transform_state = optimizer.init_state(first), transform.transform(first)[1]
    message = r"no entry for `b`.* no `a`"
    with pytest.raises(optdsl.Error, match=message):
        optimizer.apply(second, second, state)
    with pytest.raises(optdsl.Error, match=message):
        transform.transform(second, transform_state)
    assert optimizer.apply(second, both, state)[1]["step"] == 1
    assert transform.transform(second, transform_state, both)[1]["step"] == 2
