"""The library on the compiled backends: the sampled rules by default, and all if `exhaustive`."""

import contextlib
import functools
from dataclasses import replace

import mlx.core as mx
import numpy as np

from optdsl import std
from optdsl.ir.ops import MODEL_EVALUATION_OPS, OpKind
from optdsl.passes.dead_code import eliminate_dead_code
from tests.library import catalog
from tests.library.comparison import (
    NUMPY_CONFIG,
    assert_matches_reference,
    build_case_optimizer,
    run_case,
)


@contextlib.contextmanager
def disable_mlx_fusion():
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def test_backend_matches_reference(backend_rule_name, config):
    case = catalog.get_representative_case(backend_rule_name)
    if backend_rule_name in catalog.SAMPLED_RULES:
        assert_matches_reference(case, config, np.float32)
        return
    # Each shape can need its own kernels, and on the CPU, MLX compiles each expression that it
    # fuses. So the other rules run unfused on two shapes, against NumPy.
    if not case.shapes and "tall" in case.parameter_names:
        names = [name for name in case.parameter_names if name in ("vector", "tall")]
        case = replace(case, parameter_names=names)
    with disable_mlx_fusion() if config.backend == "mlx" else contextlib.nullcontext():
        actual = run_case(case, config, np.float32)
    expected = run_case(case, NUMPY_CONFIG, np.float64)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=case.float32_tolerance, equal_nan=case.injects_non_finite
    )


def name_operation(node):
    if node.op.kind in (OpKind.ELEMENTWISE, OpKind.EXTERN):
        return node.op.kind.name
    if node.op in MODEL_EVALUATION_OPS:
        return "evaluation"
    return (
        f"{node.op} along axes" if node.op.kind is OpKind.REDUCTION and node.shape else str(node.op)
    )


@functools.cache
def list_operations(rule_name):
    """Name the operations of a rule's backend test that affect its plan, and their kinds.

    Any elementwise operation or extern call is planned like the others, and `tests/language` runs
    each on the backends. So does `tests/runtime/closures` for the evaluations of the model.
    """
    case = catalog.get_representative_case(rule_name)
    optimizer = build_case_optimizer(case, backend="numpy")
    flattened = optimizer._flatten_trainable(case.make_initial_params(np.float32))
    return {
        name_operation(node)
        for parameter in optimizer._engine.specialize_tree(flattened, optimizer._state).parameters
        for node in eliminate_dead_code(parameter.lowered.program).body
    }


def test_sampled_rules_use_all_operations_of_rule(rule_name):
    sampled = [name for name in catalog.SAMPLED_RULES if std[name].kind == "optimizer"]
    missing = list_operations(rule_name).difference(*map(list_operations, sampled))
    assert not missing, f"add `{rule_name}` to `SAMPLED_RULES` in its module of cases"
