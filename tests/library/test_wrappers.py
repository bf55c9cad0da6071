"""The wrappers, against optax and PyTorch, and nested in any order in rule source and Python."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optdsl
from optdsl import std
from tests.library.cases.core import WRAPPERS
from tests.library.comparison import (
    NUMPY_CONFIG,
    assert_matches_reference,
    parametrize_cases,
    run_optimizer,
)
from tests.library.problem import ComparisonCase, run_descent
from tests.support.backend_configs import ALL_BACKENDS

ARGUMENTS = {
    "accumulate": {"k": 2},
    "clipped": {"max_norm": 1.5},
    "ema": {"decay": 0.7},
    "lookahead": {"k": 3, "alpha": 0.6},
    "skip_nonfinite": {},
}
# Every fifth permutation still has each wrapper at each index, and each pair in both orders.
ORDERS = list(itertools.permutations(ARGUMENTS))[::5]


@parametrize_cases([case for case in WRAPPERS if len(case.wrappers) > 2])
@pytest.mark.parametrize("config", ALL_BACKENDS, ids=str)
def test_all_backends_match_reference(case, config):
    assert_matches_reference(case, config, np.float32)


class ReferenceWrapper:
    """The wrappers as Python objects on one vector of all the weights, around heavy-ball SGD."""

    def __init__(self, order, w):
        self.name, self.call_count = order[0] if order else "sgd", 0
        self.inner = ReferenceWrapper(order[1:], w) if order else None
        self.state = w if self.name in ("ema", "lookahead") else 0

    def update(self, w, g):
        self.call_count += 1
        match self.name:
            case "sgd":
                self.state = 0.5 * self.state + g
                return w - 0.1 * self.state
            case "clipped":
                return self.inner.update(w, g * np.minimum(1, 1.5 / (np.linalg.norm(g) + 1e-6)))
            case "skip_nonfinite":
                return self.inner.update(w, g) if np.isfinite(g).all() else w
            case "accumulate":
                previous_grad, self.state = self.state, g
                return w if self.call_count % 2 else self.inner.update(w, (previous_grad + g) / 2)
        w = self.inner.update(w, g)
        if self.name == "ema":
            self.state = 0.7 * self.state + 0.3 * w
        elif self.call_count % 3 == 0:
            w = self.state = 0.4 * self.state + 0.6 * w
        return w

    def get_evaluation_weights(self):
        return (
            self.state if self.name in ("ema", "lookahead") else self.inner.get_evaluation_weights()
        )


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_nesting_order_from_python_and_rule_source(order):
    def concatenate_tree(tree):
        return np.concatenate([tree["pair"], tree["vector"]])

    def split_weights(w):
        return {"pair": w[:2], "vector": w[2:]}

    case = ComparisonCase("sgd", parameter_names=("pair", "vector"), injects_non_finite=True)
    reference = ReferenceWrapper(order, concatenate_tree(case.make_initial_params()))
    with np.errstate(invalid="ignore"):
        expected = run_descent(
            case,
            lambda params, grads, *_: split_weights(
                reference.update(concatenate_tree(params), concatenate_tree(grads))
            ),
            lambda _: split_weights(reference.get_evaluation_weights()),
        )
    assert np.isfinite(expected).all()

    from_python, text = std.sgd(0.1, 0.5, backend="numpy"), "sgd(0.1, 0.5)"
    for name in reversed(order):
        from_python = std[name](from_python, **ARGUMENTS[name])
        text = f"{name}({', '.join([text, *map(str, ARGUMENTS[name].values())])})"
    from_source = optdsl.loads(f"optimizer stack():\n    {text}\n").stack(backend="numpy")
    for optimizer in (from_python, from_source):
        actual = run_optimizer(case, optimizer, NUMPY_CONFIG, np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def compute_final_weight(optimizer, *grads, dtype=np.float32):
    param = np.zeros(1, dtype)
    for grad in grads:
        optimizer.update(param, np.full(1, grad, dtype))
    return float(param[0])


def make_unit_sgd():
    return std.sgd(lr=1, backend="numpy")


def test_clipping_inside_accumulation_clips_mean():
    optimizer = std.accumulate(std.clipped(make_unit_sgd()), k=2)
    assert compute_final_weight(optimizer, 10, -8) == pytest.approx(-1, abs=2e-6)


def test_bfloat16_gradients_accumulate_in_float32():
    assert (
        compute_final_weight(std.accumulate(make_unit_sgd(), k=512), *[1] * 512, dtype=bfloat16)
        == -1
    )


def test_accumulate_averages_correctly_after_k_changes():
    optimizer = std.accumulate(make_unit_sgd(), k=2)
    assert compute_final_weight(optimizer, 1, 1) == -1
    optimizer.hyper["k"] = 3
    assert compute_final_weight(optimizer, 1, 1) == 0
    assert compute_final_weight(optimizer, 4) == -2


def test_schedule_inside_accumulation_counts_updates():
    optimizer = std.accumulate(std.sgd(lr=lambda t: 10.0**t, backend="numpy"), k=2)
    assert compute_final_weight(optimizer, *[1] * 6) == -111


def test_skipped_step_preserves_weights_and_inner_state():
    optimizer = std.skip_nonfinite(std.adamw(backend="numpy"))
    params = {"a": np.ones(2), "b": np.ones(2)}

    def take_snapshot():
        inner = {key: x for key, x in optimizer.state_dict().items() if "inner/" in key}
        return {key: x.tolist() for key, x in (inner | params).items()}

    optimizer.update(params, {"a": np.ones(2), "b": np.ones(2)})
    before = take_snapshot()
    optimizer.update(params, {"a": np.ones(2), "b": np.array([1, np.inf])})
    assert take_snapshot() == before


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("accumulate", {"k": 0}),
        ("accumulate", {"k": 2.5}),
        ("lookahead", {"alpha": 1.5}),
        ("ema", {"decay": 1.5}),
        ("clipped", {"max_norm": -1}),
        ("skip_nonfinite", {"patience": -1}),
    ],
)
def test_out_of_range_values_are_rejected(name, arguments):
    with pytest.raises(optdsl.Error, match="does not hold"):
        std[name](make_unit_sgd(), **arguments)
