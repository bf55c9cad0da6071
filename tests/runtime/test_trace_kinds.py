"""Fused kernels run inside a plain `mx.compile`, and in no other nesting of transformations."""

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from optdsl.arrays.mlx_tracing import get_trace_kind
from optdsl.arrays.protocol import TraceKind
from tests.support.assertions import assert_allclose


def compile_shapeless(function):
    return mx.compile(function, shapeless=True)


def export_to_callback(function):
    return lambda x: mx.export_function(lambda _: None, function, x)


def apply_jvp(function):
    return lambda x: mx.jvp(function, [x], [mx.ones_like(x)])[1][0]


def nest_transformations(function, transformations):
    for transformation in reversed(transformations):
        function = transformation(function)
    return function


@pytest.mark.parametrize(
    ("transformations", "expected"),
    [
        ([mx.compile], TraceKind.COMPILE),
        ([mx.compile, mx.compile], TraceKind.COMPILE),
        ([compile_shapeless], TraceKind.SHAPELESS),
        ([compile_shapeless, mx.compile], TraceKind.SHAPELESS),
        ([export_to_callback, mx.compile], TraceKind.EXPORT),
        ([export_to_callback, mx.grad], TraceKind.TRANSFORM),
        *(
            (order, TraceKind.TRANSFORM)
            for transformation in (mx.grad, mx.vmap, apply_jvp)
            for order in (
                [transformation],
                [mx.compile, transformation],
                [transformation, mx.compile],
            )
        ),
    ],
)
def test_trace_kind_is_detected(transformations, expected):
    kinds = []

    def record_kind(x):
        kinds.append(get_trace_kind())
        return x.sum()

    nest_transformations(record_kind, transformations)(mx.ones(3))
    assert kinds == [expected]


GRAD = np.float32([1, -2, 3])


@pytest.mark.parametrize("owns_state", [False, True])
@pytest.mark.parametrize("compile_index", [None, 0, 1])
@pytest.mark.parametrize(
    ("transformation", "expected"),
    # Two steps of momentum 0.5 at rate 1 move a weight by -2.5 times its gradient.
    [(mx.grad, 12.5 * GRAD), (apply_jvp, 12.5 * GRAD.sum()), (mx.vmap, 6.25 * GRAD**2)],
)
def test_transformed_updates_match_formula(transformation, expected, compile_index, owns_state):
    def compute_loss(grad):
        optimizer, state = std.sgd(1, momentum=0.5), None
        params = [mx.zeros_like(grad)] * 2
        for _ in range(2):
            if owns_state:
                params = optimizer.apply_gradients([grad, grad], params)
            else:
                params, state = optimizer.apply([grad, grad], params, state)
        return mx.sum(params[1] ** 2)

    transformations = [transformation]
    if compile_index is not None:
        transformations.insert(compile_index, mx.compile)
    assert_allclose(nest_transformations(compute_loss, transformations)(mx.array(GRAD)), expected)
