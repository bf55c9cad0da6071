"""The names and calls of MLX, PyTorch and optax lead to the same mathematics, or to an error."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn, optimizers

import optdsl
from optdsl import std
from optdsl.compiler import list_rule_arguments
from optdsl.diagnostics.peers.arguments import AMBIGUOUS_POSITIONS, RULE_ARGUMENT_HINTS
from optdsl.diagnostics.peers.rules import EQUIVALENT_CALLS, NAMES_WITHOUT_EQUIVALENT
from optdsl.diagnostics.suggestions import suggest_rule
from tests.diagnostics.record_peers import (
    ARGUMENT_VALUES,
    RECORDING_PATH,
    STEPS,
    list_positional_names,
    list_public_callables,
)
from tests.library.test_migrating import ROWS as VERIFIED_MLX_CALLS

RECORDING = json.loads(RECORDING_PATH.read_text())
MLX_CALLABLES = list_public_callables(optimizers, nn.init)
RULES = {name: std[name] for name in std}
CALLS = [(library, *pair) for library, pairs in EQUIVALENT_CALLS.items() for pair in pairs]


def fold_name(name):
    return name.lower().replace("_", "")


def get_callee_name(call):
    return call.partition("(")[0]


def get_error_message(function, *arguments, **keywords):
    with pytest.raises(optdsl.Error) as error_info:
        function(*arguments, **keywords)
    return str(error_info.value)


def list_suggested_rules(name):
    question = re.search(r"did you mean (.*?)\?", get_error_message(getattr, std, name))
    return re.findall(r"`(\w+)`", question[1]) if question else []


def list_argument_names(rule):
    return [argument.name for argument in list_rule_arguments(rule.definition)]


def test_peer_name_suggests_equivalent_rule_or_nothing():
    for name in {*RECORDING["names"], *MLX_CALLABLES} - RULES.keys():
        expected = [rule for rule in RULES if fold_name(rule) == fold_name(name)] + [
            get_callee_name(call)
            for _, peer_call, call in CALLS
            if fold_name(get_callee_name(peer_call)) == fold_name(name)
        ]
        assert list_suggested_rules(name) == expected[:1], name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("AdamW", ["adamw"]), ("RMSprop", ["rmsprop"]), ("SGD", ["sgd"]), ("adma", ["adam"])],
        *[("cosine_decay", ["cosine"]), ("clip_grad_norm", ["clipped"]), ("cosin", ["cosine"])],
        *[("sgdq", []), ("zadam", []), ("adamz", []), ("nadamw", []), ("lamp", [])],
    ],
)
def test_rule_suggestion(name, expected):
    assert list_suggested_rules(name) == expected


def test_names_without_equivalent_have_no_rule():
    absent_names = set(map(fold_name, NAMES_WITHOUT_EQUIVALENT.split()))
    assert absent_names.intersection(map(fold_name, RULES)) == set()


def test_large_library_does_not_hide_local_names():
    standard_names = [f"rule{index}" for index in range(2000)]
    hint = suggest_rule("my_optimzer", ["my_optimizer"], standard_names, lambda _: True)
    assert hint == "did you mean `my_optimizer`?"


def test_suggestion_states_the_defaults_of_each_peer():
    message = get_error_message(getattr, std, "AdamW")
    assert "MLX's `AdamW(lr)` is `adamw(lr, bias_correction=False)`" in message
    assert "PyTorch's `AdamW(params, lr)` is `adamw(lr)`" in message
    assert "`optdsl.mlx.optimizers.AdamW` takes MLX's arguments" in message


def test_equivalent_calls_match_peers():
    for library, peer_call, call in CALLS:
        kind = RULES[get_callee_name(call)].kind
        if kind == "schedule":
            if library == "MLX":
                peer_schedule = eval(peer_call, {**MLX_CALLABLES, **ARGUMENT_VALUES})
                expected = [float(peer_schedule(mx.array(step))) for step in STEPS]
            else:
                expected = RECORDING["schedules"][peer_call]
            schedule = eval(call, {**RULES, **ARGUMENT_VALUES})
            np.testing.assert_allclose(list(map(schedule, STEPS)), expected, 1e-5, err_msg=call)
        elif library == "MLX" and kind == "initializer":
            values = {"mean": 1, "std": 3, "low": 2, "high": 5, "sparsity": 0.25}
            mx.random.seed(0)
            expected = np.array(eval(peer_call, MLX_CALLABLES | values)(mx.zeros((128, 128))))
            initializer = eval(f"{call[:-1]}, seed=0, backend='numpy')", RULES | values)
            actual = initializer.sample((128, 128))
            assert actual.std() == pytest.approx(expected.std(), rel=0.05), call
            assert abs(actual.mean() - expected.mean()) < 0.05 * expected.std(), call
        elif library == "MLX" and peer_call[0].isupper():
            assert (peer_call, call) in VERIFIED_MLX_CALLS


def test_argument_hints_name_declared_arguments():
    for rule, hints in RULE_ARGUMENT_HINTS.items():
        for keyword, hint in hints.items():
            assert get_error_message(RULES[rule], **{keyword: 1}).endswith(hint)
            if match := re.match(r"use `(\w+)`", hint):
                assert match[1] in list_argument_names(RULES[rule])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("adamw(betas=(0.9, 0.99))", "; use `beta1` and `beta2`$"),
        ("clipped(adamw(), betas=(0.9, 0.99))", "; use `beta1` and `beta2`$"),
        ("adamw(b2=0.99)", "; use `beta2`$"),
        ("adamw(LR=0.1)", "did you mean `lr`"),
        ("adamw(fused=True)", "the option `backend`"),
        ("adamw(beta3=0.9)", "has no argument `beta3`$"),
        ("adamw(eps_root=1e-8)", "has no argument `eps_root`$"),
        ("rmsprop(decay=0.9)", "use `alpha`"),
        ("lookahead(adam(), decay=0.9)", "has no argument `decay`$"),
        ("adamw(model.parameters(), lr=1e-3)", r"type dict;.*`optimizer.update\(model, gradients"),
        ("adamw(iter([weight]), lr=1e-3)", "not the model's parameters"),
        ("adamw([{'params': [weight]}])", "not the model's parameters"),
        ("adamw(model)", "not the model's parameters"),
        ("xavier_uniform(weight)", r"`weight = xavier_uniform\(...\)\(weight\)`"),
        ("step_decay(0.1, 1, 10)", "expected gamma <= 1.*MLX.*gamma = 10"),
        ("step_decay(0.1, 0.9, 10)", "expected step_size >= 1.*MLX.*step_size = 0.9"),
        ("sparse(0.5, 0.0)", "expected 0 < std.*MLX.*std = 0"),
        ("sgd(0.1, 0.9, 1e-4)", "`dampening` .* keyword only.*`weight_decay`.*0.0001"),
        ("muon(0.02, 0.95)", "`weight_decay` .* keyword only.*`momentum`.*0.95"),
        ("adagrad(0.1, 1e-8)", "`lr_decay` .* keyword only.*`eps`"),
        ("kaiming_uniform(0, 'fan_in')", "`gain` .* keyword only.*negative slope"),
        ("he_normal()(weight, 'fan_out')", "pass `mode='fan_out'` to `he_normal`"),
        ("he_normal(mx.float16)", "`gain` must be one real number"),
        ("adam(0.1, [0.9, 0.99])", "`beta1` must be one real number"),
    ],
)
def test_peer_style_call_is_rejected(call, expected):
    names = {"model": nn.Linear(2, 2), "weight": np.zeros((2, 2), np.float32), "mx": mx}
    assert re.search(expected, get_error_message(eval, call, RULES | names))


def test_namesakes_agree_on_every_accepted_position():
    synonyms = {"learning_rate": "lr", "val": "value", "init": "start"}
    # A tuple or a dtype fails the type check.
    non_numeric_names = {"betas", "etas", "ns_coefficients", "dtype", "generator"}
    # The rule's `require` rejects these, or its type check does.
    rejected_by_value = {("step_decay", "decay_rate"), ("sparse", "mean"), ("adafactor", "eps")}
    signatures = [
        *RECORDING["torch_signatures"].items(),
        *((name, list_positional_names(value)) for name, value in MLX_CALLABLES.items()),
    ]
    first_conflicts = {}
    for name, peer_arguments in signatures:
        if (rule := name.lower().rstrip("_")) not in RULES:
            continue
        pairs = zip(peer_arguments, list_argument_names(RULES[rule]), strict=False)
        for index, (peer_argument, argument) in enumerate(pairs):
            if peer_argument in non_numeric_names or (rule, peer_argument) in rejected_by_value:
                break
            if synonyms.get(peer_argument, peer_argument) != argument:
                first_conflicts[rule] = min(index, first_conflicts.get(rule, index))
    assert first_conflicts == {rule: index for rule, (index, _) in AMBIGUOUS_POSITIONS.items()}


def test_user_rule_with_a_standard_name_takes_positional_arguments():
    rules = optdsl.loads("optimizer muon(lr, scale):\n    param -= lr * scale * grad\n")
    assert rules.muon(0.1, 0.95).hyper["scale"] == 0.95
