"""Parsing of the RULE argument and of `--set`."""

import math
from pathlib import Path

import pytest

from optdsl import Error, std
from optdsl.cli.options import parse_assignment
from optdsl.cli.rule_reference import build_optimizer, find_rule

RULES = """
optimizer first(lr = 1):
    param -= lr * grad
optimizer twice(inner):
    inner()
    inner()
optimizer last(lr = 1, mode = "plain", flag = false):
    param -= lr * (grad if mode == "plain" or flag else sign(grad))
schedule fall(t, peak):
    return peak / (1 + t)
"""


@pytest.fixture(autouse=True)
def rule_file(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(RULES)


def build_from_options(reference, *assignments):
    return build_optimizer(reference, [parse_assignment(text) for text in assignments])


def test_reference_resolves_file_declaration_and_standard_name():
    names = [find_rule(reference).name for reference in ("rule.opt", "rule.opt:first", "adamw")]
    assert names == ["last", "first", "adamw"]


def test_file_shadows_standard_name_but_directory_does_not(write_file):
    Path("lion").mkdir()
    assert find_rule("lion").name == "lion"
    assert find_rule(write_file(RULES, "adam")).name == "last"
    assert find_rule(write_file(RULES, "a:b")).name == "last"
    assert find_rule("a:b:first").name == "first"


def test_file_without_optimizers_resolves_to_last_rule(write_file):
    text = (
        'use "rule.opt"\nschedule flat(t):\n    return one(t)\ndef one(x):\n    return 1 + 0 * x\n'
    )
    assert find_rule(write_file(text, "flat.opt")).name == "flat"


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("lr=3e-4", "lr", 3e-4),
        ("learning_rate = -2", "lr", -2),
        ("lr=inf", "lr", math.inf),
        ("flag=true", "flag", True),
        ("mode=cosine", "mode", "cosine"),
        ("mode=1", "mode", "1"),
        ("mode='a=b'", "mode", "a=b"),
    ],
)
def test_set_parses_scalar_values(text, name, value):
    assert build_from_options("rule.opt", "lr=5", text).hyper[name] == value


def test_set_parses_options():
    optimizer = build_from_options(
        "sgd", "backend=numpy", "seed=3", 'param_groups={"*bias": {lr: 0}}', "tied=[(a, 'b.w')]"
    )
    assert optimizer.options.get_overrides() == {
        "backend": "numpy",
        "seed": 3,
        "tied": (("a", "b.w"),),
    }
    assert optimizer.param_groups["*bias"]["lr"] == 0


def test_set_resolves_calls_in_library_and_file():
    assert build_from_options("sgd", "lr=cosine(1e-3, steps=500)").hyper["lr"](
        250
    ) == pytest.approx(5e-4)
    optimizer = build_from_options(
        "rule.opt:twice", "inner=adamw(lr=fall(6), amsgrad=true)", "beta1=0.5"
    )
    assert optimizer.hyperparameters.name == "twice(adamw)"
    assert (optimizer.hyper["lr"](2), optimizer.amsgrad, optimizer.beta1) == (2, True, 0.5)
    assert repr(build_from_options("adamw")) == repr(std.adamw())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamww"], "did you mean `adamw`"),
        (["rule.opt:frist"], "did you mean `first`"),
        (["absent.opt"], "cannot read `absent.opt`"),
        (["absent.opt:first"], "cannot read `absent.opt`"),
        (["rule.opt:fall"], "is a schedule, and this command needs an optimizer"),
        (["rule.opt:twice"], "needs `inner`"),
        (["rule.opt:twice", "inner=adamw"], "call it"),
        (["sgd", "momentom=1"], "did you mean `momentum`"),
        (["sgd", "lr=fast"], "must be a number"),
        (["sgd", "lr=nan"], "NaN"),
        (["sgd", "backend=nativ"], "did you mean `native`"),
        (["sgd", "lr=cosin(1, 2)"], "did you mean `cosine`"),
        (["sgd", "lr=cosine(1"], "cannot parse the value"),
        (["sgd", "lr=cosine(**{})"], "cannot parse the value"),
        (["sgd", "lr=" + "(" * 5000], "cannot parse the value"),
        (["sgd", "lr=__import__('math').exp(1)"], "cannot parse the value"),
        (["sgd", "lr=eval('1')"], "there is no rule `eval`"),
    ],
)
def test_invalid_references_and_values_are_rejected(arguments, message):
    with pytest.raises(Error, match=message):
        build_from_options(*arguments)
