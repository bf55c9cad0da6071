"""A step computes each value once for all parameters, so MLX has no copies to merge."""

import io

import mlx.core as mx

import optdsl

RULE = """
optimizer rule():
    mask = position(eye(1), 1) == 0
    state a = 0
    state b = 0
    state s = 0
    if global_sum(s) > 0:
        a = s * mask
        b = grad * mask
    s = grad - sum(0 * mask) * global_sum(a) * b
    param += s
"""


def test_subgraph_shared_by_parameters_is_traced_once():
    """With a copy for each parameter, MLX 0.32's `compile_simplify` raises an IndexError."""
    optimizer, graph = optdsl.loads(RULE).rule(backend="mlx"), io.StringIO()
    params = {"a": mx.ones((4, 3)), "b": mx.ones((3, 4))}
    optimizer.init(params)

    def update(params):
        results = optimizer.apply_gradients(params, params)
        mx.export_to_dot(graph, *results.values())
        return results

    # The results are not evaluated, which would run a C++ compiler for each fused expression.
    results = mx.compile(update, inputs=optimizer.state, outputs=optimizer.state)(params)
    assert [result.shape for result in results.values()] == [(4, 3), (3, 4)]
    assert [graph.getvalue().count(f'"{name}"') for name in ("Equal", "Greater")] == [1, 1]
