"""What the recorded cases do not show of the rules that evaluate the model."""

import numpy as np
import pytest

from optdsl import std
from optdsl.experiments.problems.surfaces import SURFACES


def test_lbfgs_solves_rosenbrock():
    surface, point = SURFACES["rosenbrock"], np.array([-1.2, 1.0])
    optimizer = std.lbfgs(history_size=4, backend="numpy")

    def closure():
        return surface.loss(*point), np.array(surface.gradient(*point))

    for _ in range(70):
        loss, gradient = closure()
        optimizer.update(point, gradient, closure=closure, loss=loss)
    np.testing.assert_allclose(point, [1, 1], atol=1e-6)


@pytest.mark.parametrize("trial_loss", [2.0, np.nan])
def test_failed_line_search_takes_shortest_step(trial_loss):
    point, trials = np.zeros(1), []
    optimizer = std.lbfgs(history_size=2, max_backtracking_steps=3, backend="numpy")

    def closure():
        trials.append(point[0])
        return trial_loss, np.ones(1)

    optimizer.update(point, np.ones(1), closure=closure, loss=1.0)
    assert (trials, point[0]) == ([-1, -0.5, -0.25], -0.125)


def test_lbfgs_writes_one_row_of_each_history():
    explanation = std.lbfgs(history_size=6, backend="numpy").explain({"w": np.zeros(64, "f")})
    writes = [stage.bytes_per_element for stage in explanation.stages if stage.work == "put"]
    np.testing.assert_allclose(writes, [8, 8], atol=0.1)


@pytest.mark.parametrize(
    ("optimizer", "call_count"),
    [
        (std.looksam(std.sgd(), k=3, backend="numpy"), 3),
        (std.sophiah(update_period=4, backend="numpy"), 2 * 2),
    ],
    ids=["looksam", "sophiah"],
)
def test_periodic_rule_skips_evaluations(optimizer, call_count):
    point, calls = np.ones(2), []

    def closure():
        calls.append(None)
        return 0, point

    for _ in range(7):
        optimizer.update(point, point.copy(), closure=closure)
    assert len(calls) == call_count
