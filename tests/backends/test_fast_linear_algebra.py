"""The routines that replace slow NumPy calls: blocked factorizations, products and row copies."""

import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends.native.batches.batch_runner import BatchRunner
from optdsl.backends.native.batches.narrow_products import NarrowMultiplier
from optdsl.backends.native.step import build_libraries
from optdsl.backends.python.prelude.linear_algebra import compute_qr, solve_triangular_system
from optdsl.backends.python.prelude.numpy_arrays import multiply_symmetric


def draw_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def list_layouts(x):
    """Arrays with the shape of `x`: contiguous, transposed, strided, reversed and broadcast."""
    strided = np.repeat(np.repeat(x, 2, -1), 3, -2)[:, ::3, ::2]
    return [x, x.mT.copy().mT, strided, x[:, ::-1, ::-1], np.broadcast_to(x[:1], x.shape)]


@pytest.mark.parametrize(
    ("stack_size", "row_count", "depth", "column_count"),
    [(70, 8, 1024, 8), (3, 5, 300, 13), (9, 16, 3, 267), (9, 259, 9, 2)],
)
def test_narrow_product_accepts_any_strides(stack_size, row_count, depth, column_count):
    multiplier = NarrowMultiplier(build_libraries([])[0])
    for left in list_layouts(draw_normal(stack_size, row_count, depth)):
        for right in list_layouts(draw_normal(stack_size, depth, column_count)):
            expected = left.astype(np.float64) @ right
            np.testing.assert_allclose(multiplier.multiply_stacks(left, right), expected, atol=2e-4)


def test_native_muon_multiplies_adapters_in_c(monkeypatch):
    stack_sizes, multiply_stacks = [], NarrowMultiplier.multiply_stacks

    def record_call(self, left, right):
        stack_sizes.append(len(left))
        return multiply_stacks(self, left, right)

    monkeypatch.setattr(NarrowMultiplier, "multiply_stacks", record_call)
    grads = list(draw_normal(9, 70, 6))
    actual, expected = (
        std.muon(lr=1, backend=backend).apply_gradients(grads, list(np.zeros_like(grads)))
        for backend in ("native", "numpy")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert set(stack_sizes) == {9}


@pytest.mark.parametrize(("side", "depth"), [(300, 8), (300, 130), (40, 130)])
def test_symmetric_product_of_a_view_and_of_a_copy(side, depth):
    x = draw_normal(2, side, depth)
    for right in (x.mT, x.mT.copy()):
        expected = x.astype(np.float64) @ right
        np.testing.assert_allclose(multiply_symmetric(x, right), expected, atol=2e-4)


@pytest.mark.parametrize("shape", [(2, 150, 150), (130, 200), (200, 130)])
@pytest.mark.parametrize("rank", [0, 5, 200])
def test_blocked_qr_is_orthogonal_at_any_rank(shape, rank):
    x = draw_normal(*shape[:-1], rank) @ draw_normal(rank, shape[-1]) / 16
    q, r = compute_qr(x)
    assert q.dtype == r.dtype == np.float32
    np.testing.assert_allclose(q @ r, x, atol=2e-5)
    np.testing.assert_allclose(q.mT @ q - np.eye(q.shape[-1]), 0, atol=1e-5)
    assert np.array_equal(r, np.triu(r)) and (np.diagonal(r, 0, -2, -1) >= 0).all()


@pytest.mark.parametrize("is_upper", [False, True])
@pytest.mark.parametrize("column_count", [3, 140])
def test_blocked_triangular_solver_matches_general_solver(is_upper, column_count):
    a = draw_normal(2, 101, 101) + 12 * np.eye(101, dtype=np.float32)
    b = draw_normal(2, 101, column_count)
    expected = np.linalg.solve((np.triu(a) if is_upper else np.tril(a)).astype(np.float64), b)
    actual = solve_triangular_system(a, b, is_upper)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("row", ["grad", "2 * grad"])
def test_native_history_copies_rows_without_array_views(monkeypatch, row):
    rules = optdsl.loads(f"""
optimizer delayed():
    state history = full(0, 3, shape(param))
    param = history[(step - 2) % 3]
    history[step % 3] = {row}
""")
    monkeypatch.delattr(BatchRunner, "_call_for_each_parameter")
    optimizer, params = rules.delayed(backend="native"), list(np.zeros((5, 4, 6), np.float32))
    grads = draw_normal(6, 5, 4, 6)
    for step_grads in grads:
        optimizer.update(params, list(step_grads))
    np.testing.assert_array_equal(params, grads[-3] * (1 if row == "grad" else 2))
