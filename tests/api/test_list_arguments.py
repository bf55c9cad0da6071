"""Lists that Python passes to a rule, assigns, stores in a checkpoint and emits."""

import copy
import pickle

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.backend_configs import CONFIGS, make_config_mark
from tests.support.programs import emit_optimizer_source

RULES = optdsl.loads("""
optimizer polynomial(terms = [[1, 1], [-0.5, 2]], lr = 1):
    require len(terms) > 0
    for coefficient, power in terms:
        param -= lr * coefficient * grad^power

optimizer filtered(decays = [0.5]):
    for decay in decays:
        param -= smooth(grad, decay)

transform smooth(g, decay):
    state m = 0
    m = decay * m + g
    return m

optimizer split(scales = [1], lr = 1):
    param -= grad * (scales[0] if ndim == 2 else lr)

schedule multistep(t, milestones = [], gamma = 0.1):
    value = 1
    for milestone in milestones:
        value *= gamma if t >= milestone else 1
    return value
""")


def run_step(optimizer, names=("w",)):
    """Return the change of each parameter for a gradient of 2."""
    params = {name: np.zeros(2, np.float32) for name in names}
    optimizer.update(params, {name: np.full(2, 2, np.float32) for name in names})
    return [-float(params[name][0]) for name in names]


def test_argument_is_copied_to_nested_tuples():
    terms = [[3, np.float32(1)], (True, 3)]
    optimizer = RULES.polynomial(terms)
    terms[0][0] = 100
    assert optimizer.hyper["terms"] == ((3, 1), (1, 3))
    assert "terms=((3.0, 1.0), (True, 3.0))" in repr(optimizer)
    for clone in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert run_step(clone) == [3 * 2 + 2**3]


@make_config_mark([CONFIGS[0], CONFIGS[-1]])
def test_assignment_reaches_the_next_step(config):
    optimizer = RULES.polynomial([[1, 1]], backend=config.backend)
    step = config.make_step_function(optimizer)
    params, grads = {"w": np.zeros(2, np.float32)}, {"w": np.full(2, 2, np.float32)}
    assert step(params, grads)["w"][0] == -2
    for terms, expected in [([[3, 1]], -6), ([[1, 1], [1, 3]], -10)]:
        optimizer.hyper["terms"] = terms
        assert step(params, grads)["w"][0] == expected


def test_group_and_wrapper_set_a_list():
    groups = {"b": {"terms": [[5, 1]]}}
    optimizer = std.accumulate(RULES.polynomial(), 1, terms=[[1, 3]], param_groups=groups)
    assert run_step(optimizer, ("w", "b")) == [8, 10]
    optimizer.param_groups["b"]["terms"] = [[7, 1]]
    assert run_step(optimizer, ("w", "b")) == [8, 14]


def test_length_that_changes_the_states_is_rejected():
    optimizer = RULES.filtered()
    run_step(optimizer)
    with pytest.raises(optdsl.Error, match="changes which states exist"):
        optimizer.hyper["decays"] = [0.5, 0.5]
    optimizer.hyper["decays"] = [0.25]
    assert run_step(optimizer) == [0.25 * 2 + 2]


def test_checkpoint_restores_an_assigned_list(tmp_path):
    optimizer, restored = RULES.polynomial(), RULES.polynomial()
    run_step(optimizer)
    optimizer.hyper["terms"] = [[4, 1], [True, 2]]
    optimizer.save_state(tmp_path / "state.safetensors")
    restored.load_state(tmp_path / "state.safetensors")
    assert restored.hyper["terms"] == ((4, 1), (1, 2))
    assert run_step(restored) == [12]


def test_schedule_takes_a_list():
    schedule = RULES.multistep([2, 4], gamma=0.5)
    assert [schedule(step) for step in range(6)] == [1, 1, 0.5, 0.5, 0.25, 0.25]


def test_empty_list_does_not_hide_the_arguments_of_its_loop():
    assert RULES.multistep(gamma=0.5)(9) == 1


def test_list_that_a_group_does_not_read_is_rejected():
    optimizer = RULES.split(param_groups={"b": {"scales": [2]}})
    with pytest.raises(optdsl.Error, match=r"`scales` = \(2.0,\) in the group `b`.*no effect"):
        run_step(optimizer, ("w", "b"))
    matrices = {"w": np.zeros((2, 2), np.float32)}
    RULES.split(param_groups={"w": {"scales": [2]}}).update(matrices, {"w": matrices["w"] + 1})
    assert matrices["w"][0, 0] == -2


def test_emitted_module_contains_the_list():
    module = {}
    exec(emit_optimizer_source(RULES.polynomial([[3, 1], [1, 3]]), "numpy"), module)
    param = np.zeros((4, 3), np.float32)
    (result,) = module["apply"]([param], [param + 2], [module["init"](param)], lr=2)
    np.testing.assert_array_equal(result, param - 2 * (3 * 2 + 2**3))


def make_cyclic_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"terms": 1}, "`terms` must be a list or a tuple, not int"),
        ({"terms": np.ones((1, 2))}, "`terms` must be a list or a tuple, not ndarray"),
        ({"terms": [[1, None]]}, r"`terms\[0\]\[1\]` must be one real number, not NoneType"),
        ({"terms": [[1, abs]]}, r"`terms\[0\]\[1\]` must be one real number"),
        ({"terms": [[np.nan, 1]]}, r"`terms\[0\]\[0\]` cannot be NaN"),
        ({"terms": [[1, 1]] * 1001}, "the list `terms` has more than 1,000 elements"),
        ({"terms": [[[1] * 1000] * 1000] * 1000}, "more than 10,000 elements"),
        ({"terms": make_cyclic_list()}, "the list `terms` nests more than 8 deep"),
        ({"terms": [[1, 2, 3]]}, "expected 2 values to unpack, found 3"),
        ({"terms": []}, r"does not hold \(terms = \[\]\)"),
        ({"lr": [1]}, "`lr` must be one real number, not list"),
    ],
)
def test_invalid_list_is_rejected(keywords, message):
    with pytest.raises(optdsl.Error, match=message):
        RULES.polynomial(**keywords)
