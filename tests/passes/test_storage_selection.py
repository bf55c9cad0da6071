"""The storage that the compiler chooses for each state, and the reasons that `explain` gives."""

import random
from textwrap import indent

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.programs import build_optimizer

SIGNED, UNSIGNED, POSITIVE = "int4_signed", "int4_unsigned", "int4_positive"
SECOND_MOMENT = "state s = 0\ns = beta * s + (1 - beta) * grad^2\n"


def describe_states(optimizer, shape=(8, 16)):
    """Return the dtype and the reason of each tensor state, by the last part of its label."""
    states = optimizer.explain({"w": np.broadcast_to(np.float32(0), shape)}).states
    return {x.name.rpartition("/")[2]: (x.dtype, x.reason) for x in states if x.shape}


def choose_dtype(body, state_dtype="int4", shape=(8, 16), **arguments):
    options = {"state_dtype": state_dtype, "backend": "numpy"}
    optimizer = build_optimizer(body, "beta = 0.9", **arguments, **options)
    return describe_states(optimizer, shape)["s"][0]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ("s = beta * s + (1 - beta) * grad", SIGNED),
        ("s = beta * s - 0.1 * grad", SIGNED),
        ("s = beta * s + (1 - beta) * grad^2", UNSIGNED),
        ("s = beta * s + grad * grad / size", UNSIGNED),
        ("s = beta * s + grad^3", SIGNED),
        ("s = beta * s + grad * param", SIGNED),
        ("s = lerp(s, abs(grad), 1 - beta)", UNSIGNED),
        ("s = lerp(abs(grad), s, 1 - step^-0.8)", UNSIGNED),
        ("s = lerp(s, abs(grad), 1 + beta)", SIGNED),
        ("s -= (s - exp(grad)) / (step + 1)^0.25", UNSIGNED),
        ("s = max(beta * s, grad)", UNSIGNED),
        ("s = min(beta * s, grad)", SIGNED),
        ("s = beta * s + (1 - 2 * beta) * grad^2", SIGNED),
        ("s = beta * s + mean(grad^2, axis = 0) + 0 * abs(grad)", UNSIGNED),
        ("s = beta * s + log(grad^2)", SIGNED),
        ("s = beta * s + layer_index * grad^2", SIGNED),
        ("s = beta * s + (layer_index + 1) / layer_count * grad^2", UNSIGNED),
        ("s = beta * s + (grad^2 if step > 3 else -abs(grad))", SIGNED),
        ("state t = 0\ns = beta * s + t\nt = abs(grad)", UNSIGNED),
        ("state t = 0\nstate u = 0\ns = beta * s + t\nt = sqrt(2) * u\nu = tanh(grad)", SIGNED),
        ("state t = -1\ns = beta * s + t\nt = abs(grad)", SIGNED),
    ],
)
def test_sign_follows_from_update(update, expected):
    assert choose_dtype(f"state s = 0\n{update}\nparam -= s") == expected


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("grad / (sqrt(s) + 1e-8)", POSITIVE),
        ("grad * rsqrt(s + 1e-8)", POSITIVE),
        ("grad * (s + 1e-8)^-0.25", POSITIVE),
        ("grad * log(s + 1e-8)", POSITIVE),
        ("atan2(grad, sqrt(s))", POSITIVE),
        ("grad * sqrt(s)", UNSIGNED),
        ("grad * s^0.25", UNSIGNED),
        ("grad / sum(s)", UNSIGNED),
    ],
)
def test_divisor_is_never_zero(use, expected):
    assert choose_dtype(f"{SECOND_MOMENT}param -= {use}") == expected


def test_divisor_is_found_through_another_state():
    body = f"state delayed = 1\n{SECOND_MOMENT}param -= grad / delayed\ndelayed = s"
    assert choose_dtype(body) == POSITIVE


@pytest.mark.parametrize(
    "body",
    [
        "state s = param\ns = clamp(s - 0.1 * grad, -1, 1)\nparam = sign(s)",
        "state s = param\ns = beta * s - 0.1 * grad\nparam = lerp(param, s, 0.1)",
        "state s = log(abs(param))\ns -= 0.1 * grad\nparam = exp(s) * sign(param)",
        "state s = 0\ns = beta * s - 0.1 * grad\nparam = tanh(s)",
        "state s = 0\ns = lerp(param - 0.1 * grad, s, beta)\nparam = s / (1 - beta^step)",
    ],
)
def test_latent_weights_keep_full_precision(body):
    assert choose_dtype(body) == choose_dtype(body, "bfloat16") == "float32"


def test_momentum_of_latent_weights_is_quantized():
    body = "state z = param\nstate s = 0\ns = beta * s + grad\nz = beta * z - s\nparam = tanh(z)"
    assert choose_dtype(body) == SIGNED


def test_proof_is_not_reused_for_other_arguments():
    rule = optdsl.loads(
        f"optimizer rule(beta):\n{indent(SECOND_MOMENT, '    ')}    param -= s"
    ).rule
    dtypes = [
        describe_states(rule(beta=beta, state_dtype="int4", backend="numpy"))["s"][0]
        for beta in (0.9, -0.5, 0.5, 1.0, -0.5, 0.9)
    ]
    assert dtypes == [UNSIGNED, SIGNED, UNSIGNED, "int8", SIGNED, UNSIGNED]


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [("require 0 <= beta < 1", UNSIGNED), ("require beta >= 0", SIGNED)],
)
def test_scheduled_argument_is_bounded_only_by_requirements(requirement, expected):
    body = f"{requirement}\n{SECOND_MOMENT}param -= s"
    assert choose_dtype(body, beta=lambda step: 0.9) == expected


def make_expression(generator, depth):
    if depth == 0:
        return generator.choice(["s", "t", "grad", "grad^2", "beta", "1 / step", "-0.5", "2"])
    template = generator.choice(
        [
            *("{} + {}", "{} - {}", "{} * {}", "{} / {}", "max({}, {})", "min({}, {})", "abs({})"),
            *("lerp({}, {}, {})", "sqrt({})", "exp(-{})", "tanh({})", "log({})", "log1p({})"),
            *("{}^2", "{}^beta", "sum({} + 0 * grad^2)", "{} if grad > 0 else {}"),
        ]
    )
    operands = (f"({make_expression(generator, generator.randrange(depth))})" for _ in range(3))
    return template.format(*operands)


def test_unsigned_states_of_random_rules_are_never_negative():
    generator, proof_count = random.Random(0), 0
    grads = np.random.default_rng(0).standard_normal((4, 8, 16), np.float32) * 2
    for _ in range(40):
        updates = (f"{name} = ({make_expression(generator, 3)}) + 0 * grad^2" for name in "st")
        body = "\n".join(["state s = 0\nstate t = 0.5", *updates, "param -= s + t"])
        beta = generator.choice([0.3, 1, 2, -0.5])
        optimizer, quantized = (
            build_optimizer(body, f"beta = {beta}", state_dtype=dtype, backend="numpy")
            for dtype in ("float32", "int4")
        )
        choices = describe_states(quantized)
        names = [name for name, (dtype, _) in choices.items() if dtype in (UNSIGNED, POSITIVE)]
        proof_count += len(names)
        for grad in grads if names else ():
            optimizer.update({"w": np.ones_like(grad)}, {"w": grad})
            assert not any((optimizer.state_dict()[f"w:{name}"] < 0).any() for name in names), body
    assert proof_count > 10


@pytest.mark.parametrize(
    ("rule_name", "arguments", "name", "dtype", "reason"),
    [
        ("adamw", {}, "m", SIGNED, "may be negative"),
        ("adamw", {}, "v", POSITIVE, "is a divisor"),
        ("lion", {}, "m", SIGNED, "may be negative"),
        ("muon", {}, "m", "int8", "is orthogonalized or decomposed"),
        ("adadelta", {}, "u", UNSIGNED, "never negative"),
        ("adam", {"amsgrad": True}, "v_max", "int8", "running sum or extremum"),
        ("adagrad", {}, "squares", "int8", "running sum or extremum"),
        ("ademamix", {}, "slow", "int8", "decay of at least 0.995"),
        ("adan", {}, "previous", "int8", "operand of a difference"),
        ("rprop", {}, "direction", "int8", "is a mask"),
        ("rprop", {}, "gain", "int8", "differs between elements"),
        ("soap", {}, "m", "int8", "basis or a preconditioner"),
        ("sophiah", {}, "h", "int8", "divisor that may be negative"),
        ("prodigy", {}, "start", "float32", "copy of the weights"),
        ("msamlaprop", {}, "z", "float32", "copy of the weights"),
        ("madgrad", {}, "s", "float32", "from which the weights are recomputed"),
        ("adafactor", {}, "row", "float32", "is small"),
        ("galore", {}, "m", SIGNED, "may be negative"),
        ("galore", {}, "p", "float32", "result of a matrix decomposition"),
        ("galore", {"rank": 4}, "m", "float32", "is small"),
        ("apollo", {}, "v", POSITIVE, "is a divisor"),
        ("shampoo", {}, "gram", "float32", "feeds a matrix decomposition"),
        ("dash", {}, "gram", "float32", "Gram matrix"),
        ("psgdpro", {}, "q0", "float32", "not a moving average"),
    ],
)
def test_library_state_has_expected_storage(rule_name, arguments, name, dtype, reason):
    optimizer = std[rule_name](**arguments, state_dtype="int4", backend="numpy")
    actual_dtype, actual_reason = describe_states(optimizer, (512, 768))[name]
    assert actual_dtype == dtype and reason in actual_reason


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_counters_and_indices_are_exact(state_dtype):
    for update in ("s += grad > 0", "s = sort_rank(grad, -1) if step % 2 == 0 else s"):
        assert choose_dtype(f"state s = 0\n{update}\nparam -= s", state_dtype) == "float32"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((4096, 256), "int8"), ((4095, 256), "float32"), ((4096, 257), "float32")],
)
def test_factored_state_is_quantized_only_if_large(shape, expected):
    optimizer = std.adafactor(state_dtype="int4", backend="numpy")
    states = optimizer.explain({"w": np.broadcast_to(np.float32(0), shape)}).states
    assert [state.dtype for state in states if state.shape == (shape[0], 1)] == [expected]


def test_group_selects_int4():
    optimizer = std.lion(param_groups={"large": {"state_dtype": "int4"}}, backend="numpy")
    states = optimizer.explain(
        {"large": np.zeros((2, 128)), "small": np.zeros(3, np.float32)}
    ).states
    assert {(x.dtype, x.bytes) for x in states if x.shape} == {(SIGNED, 2 * 68), ("float32", 12)}


def test_explanation_gives_reasons_only_under_state_dtype():
    params = {"w": np.zeros((8, 16), np.float32)}
    text = str(std.lookahead(std.adamw(), state_dtype="int8", backend="numpy").explain(params))
    assert "slow is float32, because it is a copy of the weights" in text
    assert "because" not in str(std.lookahead(std.adamw(), backend="numpy").explain(params))
