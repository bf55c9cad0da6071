"""Rule bodies that together use every operation of the IR on a matrix, and a way to run them."""

import numpy as np

from tests.support.backend_configs import to_numpy
from tests.support.programs import build_optimizer

BODIES = {
    "arithmetic": """
x = exp(grad) + expm1(grad) - log(1 + abs(grad)) + log1p(grad * grad) + sin(grad) * cos(grad)
x += tanh(grad) + erf(grad) + erfinv(grad / 8) + atan2(grad, lr) + rsqrt(2 + abs(grad))
x += floor(grad) + ceil(grad) + round(grad) + sign(grad) + grad % lr + lr ^ grad + lr / (8 - grad)
x += min(grad, lr) + max(lr, grad) + sqrt(abs(-grad)) + abs(grad) ^ lr + (grad < lr) + (grad <= 0)
is_selected = (grad > 0 and step >= 2) or not (grad != param or isfinite(grad)) or grad == 1
param -= lr * (x if is_selected or grad >= 1 else step)
""",
    "reductions": """
state total = 0
state row_sums = 0
total += sum(grad) + amax(grad) * amin(grad)
row_sums += sum(grad, axis = 1) + amax(grad, axis = 1)
x = row_sums + amin(grad, axis = 0) * sum(grad, axis = 0) + total
param -= lr * x / global_norm(grad) + global_max(amax(grad)) / global_sum(size)
""",
    "branches": """
state previous = 0
state m = 0
if step % 2 == 0:
    m += grad
if sum(grad) > 0:
    m *= lr
old = previous
previous = param
param -= lr * m + old / 8
""",
    "samples": "param += uniform() + normal() + normal(rows(grad), 1, key = step + 7)",
    "products": """
x = grad / norm(grad)
repeat 3:
    x = 1.5 * x - 0.5 * (x @ x.T) @ x
param -= lr * x / rms(x) + triu(x)
""",
    "decompositions": """
gram = grad.T @ grad + eye(cols(grad)) + diag(sum(grad * grad, axis = 0))
q, r = qr(grad)
w, vectors = eigh(gram)
u, s, vt = svd(grad)
factor = cholesky(gram)
x = solve_triangular(factor, grad.T, upper = false)
x += solve_triangular(factor.T, grad.T, upper = true)
param -= lr * (q @ r + x.T) + sum(q) + sum(vectors * w) + sum(u * s) + sum(vt)
""",
    "indexing": """
state history = full(0, 3, size)
history[step % 3] = reshape(grad, -1)
x = sort(grad, axis = 0) + argsort(grad, axis = 1) + sort_rank(grad, axis = 0) + grad[::-1]
x[:, ::-2] = concatenate([grad, x], axis = 0)[rows(grad):, ::2]
y = swap_axes(reshape(concatenate([x, grad], axis = 1), rows(grad), 2, -1), 0, 1)
param -= lr * (y[0] + as_param(history[(step + 2) % 3]))
""",
}
SHAPES = {"tall": (7, 4), "square": (4, 4), "wide": (2, 6), "row": (1, 4)}


def build_rule(name, **options):
    return build_optimizer(BODIES[name], seed=0, **options)


def make_tree(seed, shapes=SHAPES, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: random.uniform(-2, 2, shape).astype(dtype) for name, shape in shapes.items()}


def run_steps(optimizer, convert_tree, shapes=SHAPES, dtype=np.float32, step_count=3):
    """Return the parameters and the state after some steps, as NumPy arrays."""
    params = convert_tree(make_tree(0, shapes, dtype))
    for step in range(step_count):
        optimizer.update(params, convert_tree(make_tree(1 + step, shapes, dtype)))
    state = {name: x for name, x in optimizer.state_dict().items() if name != "checksums"}
    return to_numpy(params | state)


def assert_trees_close(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].dtype == array.dtype, name
        pair = actual[name].astype(np.float64), array.astype(np.float64)
        np.testing.assert_allclose(*pair, tolerance, tolerance, False, name, strict=True)
