"""The protocol of a user's problem."""

import math
import random
import sys

import numpy as np
import pytest

import optdsl
from optdsl import Error, std


class Parabola:
    """The loss is w^2 / 2 - 5, from w = 2."""

    steps = 4

    def build_model(self, seed):
        return {"w": np.array([2.0])}

    def compute_loss_and_gradients(self, model, batch):
        return model["w"][0] ** 2 / 2 - 5, {"w": model["w"].copy()}


def create_problem(**members):
    return type("Custom", (Parabola,), members)()


def test_negative_losses_are_ranked_and_plotted(tmp_path):
    report = optdsl.race({"slow": std.sgd(0.1), "fast": std.sgd(0.5)}, Parabola)
    expected = [(2 * (1 - lr) ** 4) ** 2 / 2 - 5 for lr in (0.5, 0.1)]
    assert [result.loss for result in report] == pytest.approx(expected)
    assert "fast  -4.99" in repr(report)
    report.save_plot(tmp_path / "race.svg")
    assert "−4" in (tmp_path / "race.svg").read_text(encoding="utf-8")


def test_closure_rule_evaluates_same_batch():
    """SAM takes the gradient at w + rho, of the loss batch * w^2 / 2."""
    problem = create_problem(
        sample_batch=lambda _, rng: rng.uniform(1, 2),
        compute_loss_and_gradients=lambda _, model, batch: (1.0, {"w": batch * model["w"]}),
        evaluate_model=lambda _, model: model["w"],
    )
    expected = 2.0
    for batch in np.random.default_rng(7).uniform(1, 2, 4):
        expected -= 0.1 * batch * (expected + 0.5)
    report = optdsl.race(std.sam(std.sgd(0.1), rho=0.5), problem, seed=7)
    assert report.best.loss == pytest.approx(expected)


def test_schedule_free_rule_is_ranked_by_evaluation_weights():
    """With a gradient of 1, three steps train at -0.21 and evaluate at -0.20."""
    problem = create_problem(
        compute_loss_and_gradients=lambda _, model, batch: (model["w"][0], {"w": np.ones(1)})
    )
    report = optdsl.race(std.schedule_free_sgd(lr=0.1, momentum=0.9), problem, steps=3)
    assert report.best.loss == pytest.approx(2 - 0.2)


def test_inputs_come_from_methods_or_defaults():
    rule = optdsl.loads(
        "optimizer mine():\n    input heat\n    input scale = 2\n    param -= heat * scale * grad"
    ).mine
    problem = create_problem(compute_heat=lambda *_: 0.25)
    assert optdsl.race(rule, problem, steps=1).best.loss == 1 / 2 - 5
    assert "no method `compute_heat(model, batch)`" in repr(optdsl.race(rule, Parabola))


def test_mlx_module_is_differentiated_and_evaluated_without_dropout():
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")

    class Network:
        def build_model(self, seed):
            return nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.5))

        def compute_loss(self, model, batch):
            return model.layers[0].weight.sum()

        def evaluate_model(self, model):
            return model(mx.ones((1, 1)))

    mx.random.seed(3)
    expected = nn.Linear(1, 1, bias=False).weight.item() - 0.2
    report = optdsl.race(std.sgd(0.1, backend="native"), Network, steps=2, seed=3)
    assert report.best.loss == pytest.approx(expected, abs=1e-6)


def test_overflow_in_problem_counts_as_divergence():
    problem = create_problem(evaluate_model=lambda _, model: math.exp(-1000 * model["w"][0]))
    report = optdsl.race({"stable": std.sgd(0.1), "large": std.sgd(2)}, problem, steps=1)
    assert [result.status for result in report] == ["finished", "diverged"]


SHARED_MODEL = {"w": np.array([2.0])}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"build_model": None}, "`Custom` lacks the first"),
        ({"compute_loss_and_gradients": None}, "`Custom` lacks the second"),
        ({"steps": 0}, "`Custom.steps` must be an integer of at least 1, got 0"),
        ({"build_model": lambda *_: None}, "`Custom.build_model` must return an MLX module"),
        ({"build_model": lambda *_: SHARED_MODEL}, "other weights than at its first call"),
        ({"compute_loss_and_gradients": None, "compute_loss": max}, "cannot be differentiated"),
        ({"compute_loss_and_gradients": lambda *_: 1.0}, r"tuple \(loss, gradients\), got 1.0"),
        ({"compute_loss_and_gradients": lambda *_: (np.ones(2), {})}, "one real number"),
        ({"compute_loss_and_gradients": lambda *_: (math.nan, {})}, "finite loss before"),
        ({"evaluate_model": lambda *_: {"error": 1}}, r"got the keys \['error'\]"),
        ({"sample_batch": lambda *_: 1 / 0}, r"ZeroDivisionError.*\n.*test_problems.py:\d+: "),
    ],
)
def test_invalid_problem_ends_race(members, message):
    with pytest.raises(Error, match=message):
        optdsl.race([std.sgd(0.1), std.sgd(0.2)], create_problem(**members))


def test_problem_file_imports_its_package(tmp_path, monkeypatch):
    """The file has a BOM, CRLF line endings, a dataclass and a `__main__` guard."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    (package := tmp_path / "my models" / "problem_package").mkdir(parents=True)
    (package / "__init__.py").write_text("START = 2.0")
    (package / "curve.py").write_text("SLOPE = 3.0")
    source = """from __future__ import annotations
import dataclasses, numpy as np
from problem_package import START
from .curve import SLOPE
@dataclasses.dataclass
class Line:
    steps: int = 1
    def build_model(self, seed): return {"w": np.array([START])}
    def compute_loss_and_gradients(self, model, batch): return model["w"], {"w": np.full(1, SLOPE)}
if __name__ == "__main__": raise SystemExit
"""
    (package / "task.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    report = optdsl.race(std.sgd(0.5, backend="numpy"), f"{package / 'task.py'}:Line")
    assert report.best.loss == 2 - 0.5 * 3


def test_random_data_is_repeatable_and_independent_of_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (path := tmp_path / "task.py").write_text("""import random, numpy as np
SCALE = np.random.uniform(1, 2)
class Task:
    def __init__(self): self.target, self.scale = np.random.normal(size=1), random.random() * SCALE
    def build_model(self, seed): return {"w": np.random.normal(size=1)}
    def compute_loss_and_gradients(self, model, batch):
        return self.scale * abs(model["w"] - self.target), {"w": np.zeros(1)}
""")
    losses = []
    for seed in (1, 2):
        np.random.seed(seed)
        random.seed(seed)
        losses.append(optdsl.race(std.sgd(backend="numpy"), f"{path}:Task", steps=1).best.loss)
    assert losses[0] == losses[1] > 0
