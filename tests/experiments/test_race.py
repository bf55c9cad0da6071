"""`optdsl.race`."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import optdsl
from optdsl import Error, std
from optdsl.experiments.search.race import build_log_sweep

STEP_COUNT = 20
METRIC_RULE = (
    "optimizer mine(lr = 0.01):\n    metric peak = amax(abs(grad))\n    param -= lr * grad"
)


def race_quadratic(optimizers, **keywords):
    return optdsl.race(optimizers, "quadratic", **{"steps": STEP_COUNT, "seeds": 1, **keywords})


def compute_sgd_loss(rates):
    """The quadratic's loss after SGD, which multiplies each coordinate by 1 - lr * curvature."""
    rates = np.broadcast_to(rates, STEP_COUNT)
    x, y = -4 * np.prod(1 - rates), np.prod(1 - 50 * rates)
    return (x**2 + 50 * y**2) / 2


def test_race_ranks_optimizers_and_rules():
    report = race_quadratic({"diverging": std.sgd(1), "slow": std.sgd, "fast": std.sgd(0.03)})
    assert [(result.label, result.index, result.status) for result in report] == [
        ("fast", 2, "finished"),
        ("slow", 1, "finished"),
        ("diverging", 0, "diverged"),
    ]
    losses = [report.best.loss, report["slow"].loss]
    assert losses == pytest.approx([compute_sgd_loss(0.03), compute_sgd_loss(0.001)])


def test_default_labels_are_distinct_calls():
    report = race_quadratic([std.sgd(), std.sgd, std.sgd(0.03, momentum=0.5)], steps=1)
    assert {result.label for result in report} == {"sgd", "sgd #2", "sgd(lr=0.03, momentum=0.5)"}


def test_race_does_not_change_callers_optimizers():
    calls = []
    inner = std.adam(0.1, param_groups={lambda name, _: calls.append(name): {"lr": 0.5}})
    fresh, used = std.lookahead(inner), std.sgd(0.03, momentum=0.5, backend="numpy")
    used.update(np.ones(3), np.ones(3))
    state = used.state_dict()
    report = race_quadratic({"fresh": fresh, "used": used}, sweep={"lr": (0.001, 0.03, 2)})
    assert (fresh.step, fresh.lr, inner.lr, fresh.options.backend) == (0, 0.1, 0.1, "auto")
    np.testing.assert_equal(used.state_dict(), state)
    assert report["used"].loss == race_quadratic(std.sgd(0.03, momentum=0.5)).best.loss
    call_count = len(calls)
    fresh.init({"point": np.ones(2)})
    assert len(calls) == call_count + 1


@pytest.mark.parametrize("name", ["lr", "lr.peak", "peak", "inner.learning_rate"])
def test_sweep_varies_scheduled_rate(name):
    optimizer = std.lookahead(std.sgd(std.cosine(1, STEP_COUNT)), k=1, alpha=1)
    trials = race_quadratic(optimizer, sweep={name: (0.01, 0.03, 2)}).best.trials
    shape = (1 + np.cos(np.pi * np.arange(STEP_COUNT) / STEP_COUNT)) / 2
    expected = [compute_sgd_loss(peak * shape) for peak in (0.01, 0.03)]
    assert [trial.loss for trial in trials] == pytest.approx(expected)


def test_sweep_rounds_integer_argument():
    trials = race_quadratic(std.lookahead(std.sgd()), sweep={"k": (1, 4, 9)}, steps=1).best.trials
    assert [trial.values["k"] for trial in trials] == [1, 2, 3, 4]


def test_explicit_options_override_problem_defaults():
    optimizers = {"default": std.sgd(0.03), "float32": std.sgd(0.03, backend="mlx")}
    report, expected = race_quadratic(optimizers), compute_sgd_loss(0.03)
    assert report["default"].loss == pytest.approx(expected, rel=1e-12)
    assert 1e-12 < abs(report["float32"].loss / expected - 1) < 1e-5


def test_metrics_are_recorded_at_each_step():
    document = race_quadratic(optdsl.loads(METRIC_RULE).mine, steps=3).to_dict()
    (run,) = json.loads(json.dumps(document, allow_nan=False))["results"][0]["runs"]
    assert run["metrics"] == {"peak": pytest.approx([50, 25, 12.5])}


def test_notebook_display_escapes_text():
    label, tags, texts = '<script>alert("$x$")</script> & <b>', set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    report = race_quadratic({label: std.sgd(0.03)})
    parser.feed(report._repr_html_())
    assert label in texts
    assert {"table", "img"} <= tags and "script" not in tags
    assert f"{label}  {compute_sgd_loss(0.03):.3g}" in repr(report)


def test_plot_is_saved_by_suffix(tmp_path):
    report = race_quadratic(std.sgd, seeds=2)
    report.save_plot(tmp_path / "race.svg")
    assert b"<svg" in (tmp_path / "race.svg").read_bytes()
    with pytest.raises(Error, match=r"to end in \.png or \.svg or \.gif"):
        report.save_plot(tmp_path / "race.jpg")


def test_race_imports_only_what_it_needs():
    script = (
        "import sys, optdsl; print(*sys.modules); sys.modules['optuna'] = None\n"
        "optdsl.race(optdsl.std.sgd, steps=1, sweep={'lr': (1e-4, 1e-3)}); print(*sys.modules)"
    )
    before, after = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "optdsl.experiments" not in before
    assert not {"optdsl.cli", "typer", "matplotlib", "mlx", "rich"} & set(after.split())


@pytest.mark.parametrize(
    ("optimizers", "keywords", "message"),
    [
        (std.he_normal, {}, "not the initializer `he_normal`"),
        ([std.he_normal()], {}, "must be optimizers"),
        ("sgd", {}, "such as std.adamw.*got 'sgd'"),
        ([], {}, "at least one optimizer"),
        (std.sgd, {"seeds": 0}, "`seeds` must be an integer of at least 1, got 0"),
        (std.sgd, {"steps": 1.5}, "`steps` must be an integer of at least 1, got 1.5"),
        (std.sgd, {"sweep": ("lr", 1, 2)}, "`sweep` must map one name to a range"),
        (std.sgd, {"sweep": {"lr": 1}}, r"expected \(low, high\)"),
        (std.sgd(lambda step: 0.1), {"sweep": {"lr": (1, 2)}}, "is a function without arguments"),
    ],
)
def test_invalid_arguments_are_rejected(optimizers, keywords, message):
    with pytest.raises(Error, match=message):
        race_quadratic(optimizers, **keywords)


def test_log_sweep_has_two_values_per_decade():
    sweep = build_log_sweep("learning_rate", 0.01, 1)
    assert (sweep.name, sweep.values) == ("lr", (0.01, 0.0316, 0.1, 0.316, 1))


@pytest.mark.parametrize(
    ("arguments", "message"), [((1, 0.1), "got low=1 and high=0.1"), ((1, 2, 1), "count from 2")]
)
def test_log_sweep_rejects_invalid_range(arguments, message):
    with pytest.raises(Error, match=message):
        build_log_sweep("lr", *arguments)
