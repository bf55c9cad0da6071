"""`optdsl.stability`, against known radii and against runs that start near the minimum."""

import numpy as np
import pytest

import optdsl
from optdsl import std


def build_optimizer(*lines):
    body = "".join(f"\n    {line}" for line in lines)
    return optdsl.loads(f"optimizer mine(lr = 0.1):{body}").mine()


@pytest.mark.parametrize("momentum", [0, 0.3, 0.9, 0.99])
def test_heavy_ball_has_the_known_boundary(momentum):
    optimizer, boundary = std.sgd(lr=0.1, momentum=momentum), (2 + 2 * momentum) / 0.1
    below, at, above = optdsl.stability(optimizer, boundary * np.array([1 - 1e-6, 1, 1 + 1e-6]))
    assert below < 1 < above
    assert at == pytest.approx(1, abs=1e-9)


def test_heavy_ball_has_the_roots_of_its_characteristic_polynomial():
    curvatures = np.geomspace(1e-3, 100, 20).reshape(4, 5)
    expected = [abs(np.roots([1, 0.1 * x - 1.5, 0.5])).max() for x in curvatures.flat]
    actual = optdsl.stability(std.sgd(lr=0.1, momentum=0.5), curvatures)
    np.testing.assert_allclose(actual, np.reshape(expected, (4, 5)), rtol=1e-12)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (std.sgd(lr=0.1, weight_decay=0.5), 1 - 0.1 * 2.5),
        (std.lookahead(std.sgd(lr=0.1), k=5, alpha=0.5), (0.5 + 0.5 * 0.8**5) ** (1 / 5)),
        (std.accumulate(std.sgd(lr=0.1), k=3), 0.8 ** (1 / 3)),
        # The accumulator and the average do not feed back, so their eigenvalues do not count.
        (std.adagrad(lr=0.1, initial_accumulator_value=4, eps=0), 0.9),
        (std.ema(std.sgd(lr=0.1)), 0.8),
        (build_optimizer("param -= lr * gradient_at(param - 0.2 * grad)"), 1 - 0.2 * 0.6),
        (build_optimizer("param -= lr * tanh(3 * grad) * exp(param + 1)"), 0.6 * np.e - 1),
        (build_optimizer("param -= lr * grad * min(1, 5 / global_norm(grad))"), 0.8),
        (build_optimizer("param -= lr * (grad + grad * abs(grad))"), 0.8),
        # The error stops at a multiple of the initial one, unless a sum of gradients cancels that.
        (build_optimizer("state w = param", "param -= lr * (grad + param - w)"), 1),
        (build_optimizer("state w = param", "state s = 0", "s += grad", "param = w - lr * s"), 0.8),
        # The newest point's share of the average tends to 0.
        (std.schedule_free_sgd(lr=0.1), 1),
        (build_optimizer("state s = 0", "s += 2", "param -= lr * grad * s / step"), 0.6),
        (build_optimizer("input hessian like param", "param -= lr * grad / hessian"), 0.9),
    ],
    ids=repr,
)
def test_radius_matches_formula(optimizer, expected):
    assert optdsl.stability(optimizer, 2) == pytest.approx(expected, rel=1e-8)


def test_step_selects_the_values_of_schedules_and_counters():
    scheduled = std.sgd(lr=std.linear(0.5, 0, 10))
    assert optdsl.stability(scheduled, 1, step=5) == pytest.approx(0.75)
    with pytest.raises(optdsl.Error, match=r"`lr` is a schedule.*`step`"):
        optdsl.stability(scheduled, 1)
    decaying = build_optimizer("param -= lr * grad / step")
    assert optdsl.stability(decaying, 1, step=3) == pytest.approx(1 - 0.1 / 4)


DELAYED = ("state past = full(0, 3)", "past[step % 3] = sum(grad)", "param -= lr * mean(past)")


@pytest.mark.parametrize(
    "optimizer",
    [
        std.sgd(lr=0.01, momentum=0.5, nesterov=True),
        std.adamw(lr=0.01, beta1=0.5, beta2=0.9, eps=0.5),
        std.adamax(lr=0.01, beta1=0.5, beta2=0.9, eps=0.5),
        std.nadam(lr=0.01, beta1=0.5, beta2=0.9, eps=0.5, momentum_decay=10),
        std.adamod(lr=0.01, beta1=0.5, beta2=0.9, beta3=0.5, eps=0.5),
        std.laprop(lr=0.01, beta1=0.5, beta2=0.9, eps=0.5),
        build_optimizer(*DELAYED),
    ],
    ids=repr,
)
def test_radius_is_the_decay_rate_of_a_run(optimizer):
    params, weights = {"weight": np.full((1, 1), 1e-9)}, []
    optimizer = optdsl.Optimizer(
        optimizer.hyperparameters, optimizer.options.replace_values(backend="numpy")
    )
    for _ in range(331):
        optimizer.update(params, {"weight": params["weight"].copy()})
        weights.append(params["weight"].item())
    expected = (weights[330] / weights[300]) ** (1 / 30)
    assert optdsl.stability(optimizer, 1) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["param -= lr * sign(grad)"], r"`sign\(grad\)` at .*:2:\d+ has no derivative"),
        (["u = abs(grad)", "param -= lr * u"], r"`abs\(grad\)` at .*:2:\d+ has no derivative"),
        (["u = sqrt(grad^2)", "param -= lr * u"], r"`sqrt\(grad\^2\)` at .*:2:"),
        (["param -= lr * grad / norm(grad)"], r"`lr \* grad / norm\(grad\)` at .*:2:"),
        (["param -= lr * grad * (grad > 0)"], r"`\(grad > 0\)` at .*:2:"),
        (["state m = 0", "param -= lr * m", "m = max(grad, 0)"], r"`max\(grad, 0\)` at .*:4:"),
        (["param -= lr * grad + normal()"], r"`normal\(\)` at .*:2:\d+ is random"),
        (["param -= lr * (grad + 1)"], r":2:\d+ moves a weight that is at the minimum"),
        (["input scale", "param -= lr * scale * grad"], r":3:\d+ reads the input `scale`"),
        (["if step % 300 == 0:", "    param -= lr * grad"], r":2:\d+ does not repeat within"),
    ],
)
def test_rule_without_linearization_names_the_line(lines, message):
    with pytest.raises(optdsl.Error, match=f"`mine` cannot be linearized: .*{message}"):
        optdsl.stability(build_optimizer(*lines), 1)


@pytest.mark.parametrize(
    "arguments", [(std.sgd, 1), (std.sgd(), np.nan), (std.sgd(), "1"), (std.cosine(1, 9), 1)]
)
def test_invalid_arguments_raise(arguments):
    with pytest.raises(optdsl.Error, match=r"takes an optimizer|`curvature` must be"):
        optdsl.stability(*arguments)
