"""The optimization passes, the IR verifier and the planner."""

from collections import Counter
from dataclasses import replace

import pytest

from optdsl.ir.nodes import Node, Output, make_constant, make_elementwise
from optdsl.ir.ops import Op
from optdsl.ir.plan import GlobalReduction, ScalarStage, get_read_buffers, get_written_buffers
from optdsl.ir.printer import format_program
from optdsl.ir.types import DType, Type
from optdsl.ir.verify import verify_program
from optdsl.passes.pipeline import PassOptions, run_passes, select_passes
from optdsl.planner.fusion import plan_programs
from tests.support.programs import (
    RULES_DIRECTORY,
    build_optimizer,
    load_conformance_rule,
    lower_optimizer,
)


def optimize_body(body, shape=(4, 3), **options):
    return run_passes(lower_optimizer(build_optimizer(body), shape), PassOptions(**options))


def count_tensor_ops(program):
    return Counter(str(node.op) for node in program.body if node.is_tensor and node.operands)


def build_plan(optimizer):
    return plan_programs([run_passes(lower_optimizer(optimizer), PassOptions())])[0]


@pytest.mark.parametrize("name", sorted(path.stem for path in RULES_DIRECTORY.iterdir()))
@pytest.mark.parametrize("shape", [(4, 3), (3, 3), (5, 2, 1, 2)])
def test_passes_preserve_valid_ir(name, shape):
    program = lower_optimizer(load_conformance_rule(name), shape, dtype=DType.BFLOAT16)
    verify_program(program)
    for run_pass in select_passes(PassOptions(float32_scalars=True, stochastic_rounding=True)):
        verify_program(program := run_pass(program))


def test_infinite_bounds_are_folded():
    program = optimize_body("param = min(inf, clamp(grad, -inf, inf), param)")
    assert count_tensor_ops(program) == {"minimum": 1}


def test_final_transpose_does_not_split_kernel():
    plan = build_plan(build_optimizer("param -= lr * (grad.T @ param @ grad.T).T"))
    assert len(plan.get_kernels()) == 1


def test_verifier_rejects_invalid_programs():
    program = optimize_body("param -= lr * grad")
    param, boolean = program.outputs[-1].target, make_constant(1, is_boolean=True)
    invalid_programs = {
        "before one of its operands": replace(program, body=program.body[::-1]),
        "invalid operand types": replace(
            program, body=(*program.body, boolean, make_elementwise(Op.EXP, boolean))
        ),
        "not computed": replace(program, outputs=(Output(param, make_constant(1)),)),
        "wrong shape": replace(
            program, body=(*program.body, boolean), outputs=(Output(param, boolean),)
        ),
        "not in `state_nodes`": replace(program, body=(*program.body, Node(Op.STATE, type=Type()))),
    }
    for message, invalid_program in invalid_programs.items():
        with pytest.raises(AssertionError, match=message):
            verify_program(invalid_program)


def test_constants_fold_except_zero_times_tensor():
    program = optimize_body("param = (2 + 3 * 4) * (1 * grad + 0) + 0 * param")
    assert count_tensor_ops(program) == {"multiply": 2, "add": 1}
    assert {node.value for node in program.get_leaves(Op.CONSTANT)} >= {14, 0}


def test_common_subexpressions_merge_except_random_samples():
    program = optimize_body("param = exp(grad) * exp(grad) + uniform() - uniform()")
    assert (count_tensor_ops(program)["exp"], count_tensor_ops(program)["uniform"]) == (1, 2)


def test_dead_code_and_dead_states_are_removed():
    body = "state a = 0\nstate b = 0\nstate c = 0\nc += tanh(grad)\na += b\nb = grad\nparam -= a"
    program = optimize_body(body)
    assert [leaf.label for leaf in program.state_nodes] == ["step", "a", "b"]
    assert "tanh" not in count_tensor_ops(program)


@pytest.mark.parametrize(
    ("exponent", "ops"),
    [
        ("2", {"multiply": 1}),
        ("5", {"multiply": 3}),
        ("-2", {"divide": 1, "multiply": 1}),
        ("(1 / 2)", {"sqrt": 1}),
        ("-0.5", {"rsqrt": 1}),
        ("2.5", {"power": 1}),
        ("lr", {"power": 1}),
    ],
)
def test_small_powers_become_multiplications(exponent, ops):
    assert count_tensor_ops(optimize_body(f"param = grad^{exponent}")) == ops


def test_only_bias_corrections_are_inverted():
    assert count_tensor_ops(optimize_body("param = grad / (1 - lr^step)")) == {"multiply": 1}
    assert count_tensor_ops(optimize_body("param = grad / step")) == {"divide": 1}


def test_transposes_cancel_through_elementwise_ops():
    program = optimize_body("x = grad.T\nparam -= (x / norm(x)).T")
    assert "transpose" not in count_tensor_ops(program)


def test_elementwise_rule_has_same_program_for_all_ranks():
    body = "state m = 0\nm += grad / size\nparam -= m"
    assert (
        len({format_program(optimize_body(body, shape)) for shape in [(5,), (4, 3), (2, 1, 3)]})
        == 1
    )


def test_scalars_are_hoisted_into_prologue():
    prologue, kernel = build_plan(build_optimizer("param -= lr * (1 - 0.9^step) * grad")).stages
    assert isinstance(prologue, ScalarStage)
    assert Op.POWER in {node.op for node in prologue.body}
    assert [node.op for node in kernel.collect_body()] == [Op.MULTIPLY, Op.SUBTRACT]


def test_independent_reductions_share_kernel_and_global_stage():
    plan = build_plan(load_conformance_rule("prodigy"))
    assert [len(kernel.reductions) for kernel in plan.get_kernels()] == [2, 0]
    assert [len(stage.nodes) for stage in plan.stages if isinstance(stage, GlobalReduction)] == [2]


def test_reduction_is_delayed_to_kernel_that_reads_same_tensor():
    body = "g = grad / global_norm(grad)\nparam -= g * norm(param) / norm(g + param)"
    loads = [
        {buffer.key for buffer in get_read_buffers(kernel)}
        for kernel in build_plan(build_optimizer(body)).get_kernels()
    ]
    assert loads == [{"grad"}, {"grad", "param"}, {"grad", "param"}]


def test_state_with_live_old_value_is_stored_last():
    body = "state m = 0\nold = m\nm += grad\nparam -= old / norm(m)"
    first, last = build_plan(build_optimizer(body)).get_kernels()
    assert not get_written_buffers(first)
    assert {buffer.key for buffer in get_written_buffers(last)} == {"param", "state:m"}


def test_reduction_for_next_step_needs_no_extra_kernel():
    (kernel,) = build_plan(
        build_optimizer("state n = 1\nparam -= grad / n\nn = norm(grad)")
    ).get_kernels()
    assert kernel.reductions
    assert [buffer.key for buffer in get_written_buffers(kernel)] == ["param"]


def test_reduction_chain_is_not_recomputed():
    plan = build_plan(
        build_optimizer("x = grad\nrepeat 200:\n    x = tanh(x) / norm(x)\nparam -= x")
    )
    assert max(len(kernel.collect_body()) for kernel in plan.get_kernels()) < 20


def test_untaken_branch_has_no_loads_or_stores():
    (kernel,) = build_plan(load_conformance_rule("accumulate")).get_kernels()
    specialized = kernel.specialize_branches({kernel.collect_conditions()[0]: False})
    assert {buffer.key for buffer in get_read_buffers(specialized)} == {
        "grad",
        "state:accumulate/total",
    }
    assert [buffer.key for buffer in get_written_buffers(specialized)] == ["state:accumulate/total"]
