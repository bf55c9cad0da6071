"""Kernels read the rows of a history in place, and a loop over them reloads only a few."""

import numpy as np
import pytest

from optdsl.backends.native.batches.batch_runner import BatchRunner
from optdsl.compiler import PassOptions, plan_model
from tests.support.programs import build_optimizer, lower_optimizer

HISTORY = "state history = full(0, 3, shape(param))\n"
PROJECTION_LOOP = """
state history = full(0, {row_count}, size)
q = grad
for age in range({row_count}):
    row = history[(step + age) % {row_count}]
    q -= global_sum(row * q) * row
param -= q
history[step % {row_count}] = grad
"""


def run_steps(body, backend, shape=(4, 6)):
    """Return five parameters, which `native` runs as one batch, after six steps."""
    optimizer = build_optimizer(body.strip(), "", backend=backend)
    params = list(np.zeros((5, *shape), np.float32))
    for grads in np.random.default_rng(0).normal(0, 0.1, (6, 5, *shape)).astype(np.float32):
        optimizer.update(params, list(grads))
    return np.array(params)


def test_rows_and_reshaped_gradients_are_not_copied(monkeypatch):
    gathered_sizes, gather_stack = [], BatchRunner._gather_stack

    def record_gather(runner, buffer, addresses):
        stacked = gather_stack(runner, buffer, addresses)
        gathered_sizes.append(stacked.size)
        return stacked

    monkeypatch.setattr(BatchRunner, "_gather_stack", record_gather)
    body = HISTORY + "param -= history[step % 3]\nhistory[step % 3] = grad"
    np.testing.assert_array_equal(run_steps(body, "native"), run_steps(body, "numpy"))
    assert gathered_sizes == []


@pytest.mark.parametrize(
    "body",
    [
        "old = history[step % 3]\nhistory[step % 3] = grad\nparam -= old * history[step % 3]",
        "history[step % 3] = grad\nhistory[0] = history[step % 3]\nparam -= history[0]",
        "param -= history[step % 3] @ (grad.T @ grad)\nhistory[step % 3] = grad",
    ],
    ids=["read after overwrite", "row to row", "product"],
)
def test_rows_that_need_a_copy_match_numpy(body):
    expected = run_steps(HISTORY + body, "numpy")
    assert expected.all()
    np.testing.assert_allclose(run_steps(HISTORY + body, "native"), expected, atol=1e-6)


def test_loop_over_rows_matches_numpy():
    body = PROJECTION_LOOP.format(row_count=5)
    actual, expected = (run_steps(body, backend, (24,)) for backend in ("native", "numpy"))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_loads_per_kernel_do_not_grow_with_the_history():
    def count_most_loads(row_count):
        optimizer = build_optimizer(PROJECTION_LOOP.format(row_count=row_count), "")
        (plan,) = plan_model((lower_optimizer(optimizer, (24,)),), PassOptions(fused_kernels=True))
        return max(len(kernel.loads) for kernel in plan.get_kernels())

    assert count_most_loads(18) == count_most_loads(6)
