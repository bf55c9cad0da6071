import json

import pytest
from PIL import Image

from optdsl.inspection.stability.period import BranchCycle


def test_heavy_ball_has_the_known_limits_and_optimum(run_cli):
    result = json.loads(run_cli("stability", "sgd", "--curvature", 4, "--json").out)
    assert result["radius"] == pytest.approx(1 - 4e-3)
    assert [row["value"] for row in result["rates"]] == [None, 0, 0.2, 0.4, 0.6, 0.8, 0.99]
    for row in result["rates"][1:]:
        momentum = row["value"]
        assert row["max_rate"] * 4 == pytest.approx(2 + 2 * momentum, rel=1e-6)
        # Critical damping is the smallest rate with the radius sqrt(momentum).
        assert row["best_rate"] * 4 == pytest.approx((1 - momentum**0.5) ** 2, rel=1e-4)
        assert row["best_radius"] == pytest.approx(momentum**0.5, abs=1e-6)


def test_plot_is_colored_only_inside_the_boundary(run_cli):
    output = run_cli("stability", "sgd(lr=0.5, momentum=0.81)", "--plot", "region.png").out
    assert "the spectral radius is 0.9, so the error is 10 times smaller after 22 steps" in output
    with Image.open("region.png") as image:
        # At momentum 0.1, the second panel is stable up to half of its width.
        inside, outside = (
            image.getpixel((x * image.width, 0.76 * image.height))[:3] for x in (0.6, 0.82)
        )
    assert len(set(inside)) > 1
    assert len(set(outside)) == 1


def test_rates_that_the_rule_rejects_are_not_stable(run_cli, write_file):
    name = write_file("optimizer mine(rate = 0.1):\n  require rate <= 0.5\n  param -= rate * grad")
    (row,) = json.loads(run_cli("stability", name, "--rate", "rate", "--json").out)["rates"]
    assert row["max_rate"] == pytest.approx(0.5, rel=1e-6)


def test_dependence_on_epsilon_is_reported(run_cli, write_file):
    for divisor, has_note in (("abs(grad) + eps", True), ("1 + eps * grad", False)):
        name = write_file(f"optimizer mine(lr = 1, eps = 0.1):\n  param -= lr * grad / ({divisor})")
        assert ("depend on `eps`" in run_cli("stability", name).out) == has_note


def test_rates_with_one_period_share_a_linearization(run_cli, write_file, monkeypatch):
    calls, find_period = [], BranchCycle.find_period
    monkeypatch.setattr(BranchCycle, "find_period", lambda *x: calls.append(1) or find_period(*x))
    body = "state total = 0\n  total += lr\n  param -= lr * grad if total > 0 else 0"
    name = write_file(f"optimizer mine(lr = 1):\n  {body}")
    (row,) = json.loads(run_cli("stability", name, "--json").out)["rates"]
    assert row["max_rate"] == pytest.approx(2, rel=1e-6)
    assert len(calls) < 20


def test_default_second_argument_is_not_the_rate(run_cli):
    result = json.loads(run_cli("stability", "sgd", "--rate", "momentum", "--json").out)
    assert result["argument"] is None


def test_rule_that_never_converges_has_no_rates(run_cli, write_file):
    name = write_file("optimizer ascent(lr = 0.1):\n  param += lr * grad")
    assert run_cli("stability", name, "--plot", "region.svg").get_row("given").split() == ["-"] * 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["lion"], 1, "lion.opt:7:19 has no derivative"),
        (["momentum"], 1, "is a transform; expected an optimizer"),
        (["sgd", "--param", "lr"], 1, "`lr` is the rate"),
        (["sgd", "--param", "momentun"], 1, "did you mean `momentum`"),
        (["sgd", "--curvature", "0"], 2, "expected a number from"),
    ],
)
def test_invalid_request_is_reported(run_cli, arguments, status, message):
    assert message in run_cli("stability", *arguments, status=status).err
