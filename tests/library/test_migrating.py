"""Each pair of calls in the table of docs/migrating.md, run against MLX's own optimizer."""

import re
from pathlib import Path

import numpy as np
import pytest
from mlx import optimizers

from optdsl import std
from tests.library.cases.core import MATRICES
from tests.library.comparison import NUMPY_CONFIG, run_optimizer
from tests.library.problem import DEFAULT_PARAMETER_NAMES, ComparisonCase, run_descent
from tests.support.backend_configs import to_mlx, to_numpy

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
TABLE = PAGE.partition("| MLX | optdsl |")[2].partition("\n\n")[0].splitlines()[2:]
ROWS = [re.match(r"\| `(.+?)` \| `(.+?)` \|", line).groups() for line in TABLE]
VALUES = {"lr": 0.02, "wd": 0.1}


@pytest.mark.parametrize(("mlx_call", "optdsl_call"), ROWS, ids=[mlx_call for mlx_call, _ in ROWS])
def test_documented_call_matches_mlx(mlx_call, optdsl_call):
    name = optdsl_call.partition("(")[0]
    case = ComparisonCase(
        name, parameter_names=MATRICES[:2] if name == "muon" else DEFAULT_PARAMETER_NAMES
    )
    mlx_optimizer = eval(mlx_call, {**vars(optimizers), **VALUES})
    optimizer = eval(
        optdsl_call,
        {name: lambda *args, **kwargs: std[name](*args, **kwargs, backend="numpy"), **VALUES},
    )

    def run_step(params, grads, *_):
        return to_numpy(mlx_optimizer.apply_gradients(to_mlx(grads), to_mlx(params)))

    actual = run_optimizer(case, optimizer, NUMPY_CONFIG, np.float32)
    np.testing.assert_allclose(
        actual, run_descent(case, run_step, dtype=np.float32), rtol=0, atol=5e-6
    )


def test_migration_table_lists_all_mlx_optimizers():
    classes = {
        name
        for name, value in vars(optimizers).items()
        if isinstance(value, type) and issubclass(value, optimizers.Optimizer)
    }
    listed = {mlx_call.partition("(")[0] for mlx_call, _ in ROWS}
    assert listed == classes - {"Optimizer", "MultiOptimizer"}
