"""An invalid state raises an error that names the entry, and changes nothing."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl import std
from tests.runtime.state.scenarios import LOADING_TRANSFERS, RULES, make_tree, snapshot_arrays
from tests.support.backend_configs import CONFIGS, parametrize_configs, to_mlx

parametrize_loading_transfers = pytest.mark.parametrize("transfer", LOADING_TRANSFERS)


def apply_step(optimizer, params=None):
    params = params or make_tree(0, "ab")
    optimizer.apply_gradients(params, params)
    return optimizer


def assert_action_rejected(optimizer, message, action):
    before = snapshot_arrays(optimizer.state_dict())
    with pytest.raises(optdsl.Error, match=message):
        action()
    assert snapshot_arrays(optimizer.state_dict()) == before


def assert_load_rejected(load, rule):
    """A new optimizer may raise only at its first update, which gives it the parameter shapes."""
    optimizer, params = rule(0.1), make_tree(0, "ab")
    with pytest.raises(optdsl.Error):
        load(optimizer)
        optimizer.update(params, make_tree(1, "ab"))
    assert snapshot_arrays(params) == snapshot_arrays(make_tree(0, "ab"))
    optimizer = apply_step(rule(0.1))
    assert_action_rejected(optimizer, None, lambda: load(optimizer))


@pytest.mark.parametrize("rule", [RULES.descend, RULES.stateless], ids=lambda rule: rule.name)
def test_missing_entry_is_rejected(rule):
    state_dict = apply_step(rule(0.1)).state_dict()
    for removed in [*state_dict, "a", "@travelled" if rule.name == "descend" else "@step"]:
        remaining = {k: x for k, x in state_dict.items() if removed not in (k, k[:1], k[1:])}
        assert_load_rejected(
            lambda optimizer, remaining=remaining: optimizer.load_state_dict(remaining), rule
        )
    leaves = dict(tree_flatten(apply_step(rule(0.1)).state))
    for removed in leaves:
        remaining = tree_unflatten([(k, x) for k, x in leaves.items() if k != removed])
        assert_load_rejected(
            lambda optimizer, remaining=remaining: setattr(optimizer, "state", remaining), rule
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": np.int32(3), "new entry": np.ones(1)}, "format 3.*upgrade"),
        ({"format": np.ones(2)}, "format"),
        ({"rule": np.ones(2, np.complex64)}, "expected `descend`"),
        ({"step": np.int32(-1)}, "`step`"),
        ({"step": 1}, "`step`"),
        ({"count": np.int32(3)}, "`count` is 3"),
        ({"a@step": np.int32(-1)}, "`a@step`"),
        ({"a@step": np.float32(1.5)}, "`step` has dtype float"),
        ({"a@travelled": np.ones(2)}, "`a@travelled`"),
        ({"a@travelled": np.array("x")}, "`travelled` has dtype"),
        ({"a@extra": np.float32(0), "b@extra": np.float32(0)}, "`extra`"),
        ({"a:extra": np.ones((2, 3))}, "`extra`"),
        ({"a:m": np.ones((3, 2))}, r"`a` has the state `m` \(3, 2\)"),
        ({"a:m": np.ones((2, 3), np.uint8)}, "`m` of `a` has dtype uint8"),
        ({"a:m": np.ones((2, 3), np.complex64)}, "`m` of `a` has dtype"),
        ({"a:m": [1.0]}, "`a:m`"),
        ({"other": np.ones(1)}, "`other`"),
        ({3: np.ones(1)}, "`3`"),
    ],
)
def test_invalid_entry_is_rejected(change, message):
    optimizer = apply_step(RULES.descend(0.1))
    state_dict = optimizer.state_dict() | change
    assert_action_rejected(
        apply_step(optimizer), message, lambda: optimizer.load_state_dict(state_dict)
    )
    assert_load_rejected(
        lambda fresh_optimizer: fresh_optimizer.load_state_dict(state_dict), RULES.descend
    )


@pytest.mark.parametrize("state", [3, "text", [1], {"step": mx.array(1), "a": {"m": mx.ones(2)}}])
def test_non_state_object_is_rejected(state):
    optimizer = apply_step(RULES.descend(0.1))
    assert_action_rejected(
        optimizer, "not the state of", lambda: setattr(optimizer, "state", state)
    )
    assert_action_rejected(optimizer, "state", lambda: optimizer.load_state_dict(state))


@parametrize_loading_transfers
def test_state_of_other_rule_is_rejected(transfer, tmp_path):
    source, target = apply_step(RULES.every(RULES.descend(0.1))), RULES.every(RULES.stateless())
    message = r"`every\(descend\)`; expected `every\(stateless\)`"
    assert_action_rejected(target, message, lambda: transfer(source, target, tmp_path))


@parametrize_loading_transfers
@pytest.mark.filterwarnings("error")
def test_settings_requiring_other_states_are_rejected(transfer, tmp_path):
    source, target = apply_step(std.sgd(0.1)), apply_step(std.sgd(0.1, momentum=0.9))
    assert_action_rejected(target, "`a` has the state", lambda: transfer(source, target, tmp_path))


@parametrize_configs
@parametrize_loading_transfers
def test_shape_mismatch_is_rejected_at_first_update(config, transfer, tmp_path):
    source = apply_step(RULES.descend(0.1), {"a": np.ones(1, np.float32)})
    target = transfer(source, RULES.descend(0.1, backend=config.backend), tmp_path)
    step, params = config.make_step_function(target), make_tree(0, "a")
    with pytest.raises(optdsl.Error, match=r"`a` has the state `m` \(1,\)"):
        step(params, params)
    if not config.compiled:
        assert snapshot_arrays(target.state_dict()) == snapshot_arrays(source.state_dict())
    transfer(apply_step(RULES.descend(0.1), params), target, tmp_path)
    step(params, params)
    assert int(target.step) == 2


@parametrize_loading_transfers
def test_state_of_other_model_is_rejected_until_init(transfer, tmp_path):
    target = transfer(apply_step(RULES.descend(0.1)), RULES.descend(0.1), tmp_path)
    params = {"model": make_tree(0, "ab")}
    for _ in range(2):
        assert_action_rejected(
            target, "no entry for `model.a`.* no `a`", lambda: target.update(params, params)
        )
    target.init(params)
    CONFIGS[0].make_step_function(target)(params, params)
    assert int(target.state_dict()["model.a@step"]) == 1


def test_saving_inside_trace_is_rejected():
    optimizer = apply_step(RULES.stateless(), to_mlx(make_tree(0, "a")))
    with pytest.raises(optdsl.Error, match="between steps"):
        mx.compile(optimizer.state_dict, inputs=optimizer.state)()
