"""Names, default ranges and scales of arguments."""

import pytest

import optdsl
from optdsl import Error, std
from optdsl.experiments.search.arguments import copy_optimizer
from optdsl.experiments.search.ranges import ArgumentRange, infer_range

RULE = optdsl.loads("""
optimizer mine(lr = 0.1, gain = 2, keep = 0.8, mix = 0, offset = 0, count = 8, power = -1,
               limit = inf, double = 2 * gain):
    require 1 <= gain <= 50 and 0 <= keep < 1 and 0 <= mix <= 1 and count == floor(count)
    param -= min(lr * gain * keep * count * double * abs(grad)^power + mix + offset, limit)
""").mine


@pytest.mark.parametrize(
    ("optimizer", "name", "expected"),
    [
        (RULE(), "lr", ArgumentRange(1e-3, 10)),
        (RULE(), "keep", ArgumentRange(0, 0.98, "complement")),
        (RULE(), "mix", ArgumentRange(0, 1, "linear")),
        (RULE(), "count", ArgumentRange(2, 32, is_integer=True)),
        (RULE(), "power", ArgumentRange(-2, 0, "linear")),
        (RULE(), "double", ArgumentRange(0.04, 400)),
        (std.sgd(), "lr", ArgumentRange(1e-5, 1)),
        (std.sgd(), "momentum", ArgumentRange(0, 0.99, "complement")),
        (std.sgd(), "weight_decay", ArgumentRange(1e-5, 1)),
        (std.lookahead(std.adam()), "inner.beta2", ArgumentRange(0.9, 0.9999, "complement")),
        (std.sgd(std.linear(0, 0.1, 10)), "lr", ArgumentRange(1e-3, 10)),
    ],
)
def test_default_range_follows_value_and_requirements(optimizer, name, expected):
    assert infer_range(optimizer.hyperparameters, name) == expected


@pytest.mark.parametrize(
    ("argument", "requirement", "expected"),
    [
        ("mix = 0.5", "0 <= mix <= 1", ArgumentRange(0, 1, "linear")),
        ("mix = 1", "0 <= mix <= 1", ArgumentRange(0, 1, "linear")),
        ("mix = 0.001", "0 <= mix <= 1", ArgumentRange(1e-5, 0.1)),
        ("lr = 0.5", "0 <= lr <= 1", ArgumentRange(0.005, 1)),
        ("lr = 0.9", "lr >= 0", ArgumentRange(0.009, 90)),
        ("β1 = 0.8", "true", ArgumentRange(0, 0.98, "complement")),
        ("b2 = 0.999", "true", ArgumentRange(0.9, 0.9999, "complement")),
    ],
)
def test_default_range_of_value_up_to_one(argument, requirement, expected):
    name = argument.split()[0]
    source = f"optimizer mine({argument}):\n    require {requirement}\n    param -= {name} * grad"
    assert infer_range(optdsl.loads(source).mine().hyperparameters, name) == expected


def test_default_range_is_clipped_to_requirements():
    argument_range = infer_range(RULE().hyperparameters, "gain")
    assert argument_range.low == 1
    assert 39 < argument_range.high <= 50


@pytest.mark.parametrize("name", ["offset", "limit"])
def test_value_without_scale_needs_range(name):
    with pytest.raises(Error, match=f"`{name}` of `mine` has no default range"):
        infer_range(RULE().hyperparameters, name)


@pytest.mark.parametrize(
    ("name", "bounds", "values"),
    [
        ("lr", (0.01, 1), (0.01, 0.1, 1)),
        ("lr", (1, 2), (1, 1.5, 2)),
        ("lr", (1.0001, 1.0002), (1.0001, 1.00015, 1.0002)),
        ("keep", (0.9, 0.999), (0.9, 0.99, 0.999)),
        ("count", (0.5, 3.4), (1, 2, 3)),
    ],
)
def test_scale_is_inferred_from_bounds(name, bounds, values):
    assert infer_range(RULE().hyperparameters, name, bounds).list_values(3) == values


def test_arguments_of_one_schedule_change_together():
    original = std.sgd(std.warmup_cosine(1, steps=10, warmup=5))
    changed = copy_optimizer(original, {"warmup": 20, "lr.steps": 40, "lr": 2})
    assert (changed.lr(10), original.lr(5)) == (1, 1)
