"""The commands supply a closure to the rules that evaluate the model."""

import json

import pytest

from optdsl import std
from optdsl.experiments.problems.surface_problem import SurfaceProblem
from optdsl.experiments.problems.surfaces import SURFACES


def test_trace_evaluates_quadratic(run_cli):
    result = run_cli("trace", "sam", "--set", "inner=sgd(0.1)", "--set", "rho=5", "--param", "3,4")
    assert "[6 8]" in result.out


@pytest.mark.parametrize("backend", ["numpy", "mlx"])
def test_surface_gives_hessian_products(backend):
    """On a separable quadratic, AdaHessian's first step at a rate of 1 is Newton's."""
    problem = SurfaceProblem(SURFACES["quadratic"], step_count=1)
    result = problem.run_optimizer(std.adahessian(lr=1, backend=backend), seed=0)
    assert result.losses[1] < 1e-9 * result.losses[0]


@pytest.mark.exhaustive
def test_train_and_bench_supply_closure(run_cli):
    assert "held-out loss" in run_cli("train", "adahessian", "--steps", "3").out
    arguments = ("--shape", "8x8", "--peer", "stream", "--seconds", "0.01", "--json")
    assert json.loads(run_cli("bench", "sam", "--set", "inner=sgd()", *arguments).out)
