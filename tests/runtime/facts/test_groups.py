"""Groups whose key is a function, and groups that set `state_dtype`."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import optdsl
from optdsl import std

SHAPES = {"bias": (3,), "weight": (64, 4)}


def is_vector(name, parameter):
    return parameter.ndim < 2


def create_tree(value=0.0):
    return {name: np.full(shape, value, np.float32) for name, shape in SHAPES.items()}


def measure_rates(optimizer, params=None):
    """Return the learning rate that `optimizer`, an SGD, applies to each parameter."""
    results = optimizer.apply_gradients(create_tree(-1), params or create_tree())
    return {name: x.flat[0] for name, x in results.items()}


def create_sgd(groups):
    return std.sgd(1, param_groups=groups, backend="numpy")


def test_functions_and_globs_apply_in_order():
    groups = {"*": {"lr": 2}, is_vector: {"lr": 3}, (lambda name, x: False): {"lr": 4}}
    assert measure_rates(create_sgd(groups)) == {"bias": 3, "weight": 2}
    groups = {(lambda name, x: True): {"lr": 2}, "b*": {"lr": 3}}
    assert measure_rates(create_sgd(groups)) == {"bias": 3, "weight": 2}


def test_function_is_called_once_for_each_parameter():
    names = []
    optimizer = create_sgd({(lambda name, x: names.append(name)): {"lr": 2}})
    for _ in range(3):
        measure_rates(optimizer)
    assert names == list(SHAPES)


def test_assignment_reaches_wrapper_and_resumed_run():
    def create_optimizers():
        keys = [(lambda name, x: x.ndim == 1), (lambda name, x: x.ndim == 2)]
        inner = create_sgd({keys[0]: {"lr": 2}})
        return keys, inner, std.clipped(inner, 1e9, param_groups={keys[1]: {"lr": 3}})

    keys, inner, wrapper = create_optimizers()
    assert list(wrapper.param_groups) == keys
    assert measure_rates(wrapper) == {"bias": 2, "weight": 3}
    inner.param_groups[keys[0]]["lr"] = 5
    wrapper.param_groups[keys[1]]["lr"] = 7
    keys, inner, resumed = create_optimizers()
    resumed.load_state_dict(wrapper.state_dict())
    assert measure_rates(resumed) == measure_rates(wrapper) == {"bias": 5, "weight": 7}
    assert inner.param_groups[keys[0]]["lr"] == 5


def test_lambdas_of_two_wrapped_optimizers_stay_distinct():
    rules = optdsl.loads("optimizer both(first, second):\n    first()\n    second()")
    first = create_sgd({(lambda name, x: x.ndim == 1): {"lr": 2}})
    second = create_sgd({(key := lambda name, x: x.ndim == 2): {"lr": 10}})
    wrapper = rules.both(first, second)
    second.param_groups[key]["lr"] = 20
    assert measure_rates(wrapper) == {"bias": 3, "weight": 21}


def test_named_function_is_pickled_and_lambda_keeps_its_outcomes():
    optimizer = pickle.loads(pickle.dumps(create_sgd({is_vector: {"lr": 2}})))
    assert measure_rates(optimizer) == {"bias": 2, "weight": 1}
    optimizer = copy.deepcopy(create_sgd({(lambda name, x: x.ndim < 2): {"lr": 2}}))
    with pytest.raises(optdsl.Error, match="cannot be pickled"):
        pickle.dumps(optimizer)
    expected = measure_rates(optimizer)
    optimizer = pickle.loads(pickle.dumps(optimizer))
    assert measure_rates(optimizer) == expected
    with pytest.raises(optdsl.Error, match="no outcome for `other`"):
        optimizer.init({"other": np.zeros(2, np.float32)})


def test_failing_function_and_unread_override_are_reported():
    with pytest.raises(optdsl.Error, match=r"`<lambda>`.*for `bias`; expected a function of \(n"):
        measure_rates(create_sgd({(lambda name: True): {"lr": 2}}))
    optimizer = std.muon_adamw(param_groups={is_vector: {"weight_decay": 0}})
    with pytest.raises(optdsl.Error, match=r"`<is_vector>`.*`adam_weight_decay`"):
        optimizer.explain(create_tree())


def test_group_state_dtype_matches_separate_optimizers(tmp_path):
    def create_adam(**options):
        return std.adam(0.1, backend="numpy", **options)

    def create_grouped_adam():
        return create_adam(
            state_dtype="int8", param_groups={is_vector: {"state_dtype": np.float32}}
        )

    optimizer, params, expected = create_grouped_adam(), create_tree(), create_tree()
    references = {"bias": create_adam(), "weight": create_adam(state_dtype="int8")}
    random = np.random.default_rng(0)
    for _ in range(3):
        grads = {name: random.normal(size=x).astype(np.float32) for name, x in SHAPES.items()}
        optimizer.update(params, grads)
        optimizer.save_state(tmp_path / "state")
        (optimizer := create_grouped_adam()).load_state(tmp_path / "state")
        for name, reference in references.items():
            reference.update({name: expected[name]}, {name: grads[name]})
            np.testing.assert_array_equal(params[name], expected[name])
    dtypes = {state.shape: state.dtype for state in optimizer.explain(params).states if state.shape}
    assert dtypes == {(3,): "float32", (64, 4): "int8"}
    assert optimizer.param_groups[is_vector]["state_dtype"] == "float32"
    with pytest.raises(optdsl.Error, match="`state_dtype` cannot be assigned"):
        optimizer.param_groups[is_vector]["state_dtype"] = "int8"


def test_state_dtype_accepts_dtype_objects():
    mx = pytest.importorskip("mlx.core")
    for dtype in (mx.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)):
        assert std.adam(state_dtype=dtype).options.state_dtype == "bfloat16"
    assert std.adam(state_dtype=mx.int8).options.state_dtype == "int8"
    with pytest.raises(optdsl.Error, match=r"`state_dtype` cannot be .*float16"):
        std.adam(state_dtype=mx.float16)
