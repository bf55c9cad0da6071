"""What the substeps of an update compute, carry and share."""

from collections import Counter
from unittest import mock

import numpy as np

from optdsl.backends.native.emitter import emit_c_source
from optdsl.compiler import PassOptions, plan_model
from optdsl.compiler.substeps.split import ProgramVariant, split_programs
from optdsl.ir.ops import PRODUCT_OPS, Op
from optdsl.ir.types import DType
from optdsl.runtime.executable import Executable
from tests.runtime.closures.problem import Run, compute_loss_and_gradients, make_weights
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, emit_optimizer_source, lower_optimizer

SEARCH = """
d = grad @ grad.T @ grad / global_norm(grad)
t = 1
is_accepted = false
repeat trials:
    if not is_accepted:
        is_accepted = loss_at(param - t * d) < 1
        t = t if is_accepted else t / 2
param -= t * d
"""


def plan_substeps(body, arguments="lr = 1"):
    program = lower_optimizer(build_optimizer(body, arguments))
    substeps = split_programs((ProgramVariant(program, DType.FLOAT32, DType.FLOAT32),))
    return substeps, [plan_model(substep.programs, PassOptions())[0] for substep in substeps]


def test_line_search_computes_its_direction_once():
    _, plans = plan_substeps(SEARCH, "trials = 6")
    counts = Counter(node.op for plan in plans for node in plan.program.body)
    assert (sum(counts[op] for op in PRODUCT_OPS), counts[Op.GLOBAL_SUM]) == (2, 1)
    assert all(len(plan.get_kernels()) <= 1 for plan in plans[1:])


def test_further_trials_compile_no_further_kernels():
    def count_sources(trial_count):
        return len(set(map(emit_c_source, plan_substeps(SEARCH, f"trials = {trial_count}")[1])))

    assert count_sources(12) == count_sources(5)


def test_trials_after_line_search_has_ended_run_no_programs():
    def count_substeps(trial_count):
        optimizer = build_optimizer(SEARCH, f"trials = {trial_count}", backend="numpy")
        with mock.patch.object(
            Executable, "run_step", autospec=True, side_effect=Executable.run_step
        ) as spy:
            optimizer.update(np.ones((2, 2)), np.ones((2, 2)), closure=lambda: (0, None))
        return spy.call_count

    assert count_substeps(30) == count_substeps(7)


def test_losses_are_not_split_like_counters():
    substeps, _ = plan_substeps(SEARCH, "trials = 3")
    for substep in substeps:
        (plan,) = plan_model(substep.programs, PassOptions(float32_scalars=True))
        assert not plan.program.get_leaves(Op.COUNT_HIGH, Op.COUNT_LOW)


def test_state_of_evaluated_gradients_can_have_low_precision():
    body = "state m = 0\nm = 0.9 * m + gradient_at(2 * param)\nparam -= m"
    explanation = build_optimizer(body, state_dtype="bfloat16").explain({"w": np.zeros(8, "f")})
    assert [state.dtype for state in explanation.states if state.name == "m"] == ["bfloat16"]


def test_cheap_tensor_is_not_carried_and_results_are_released():
    substeps, _ = plan_substeps("repeat 3:\n    grad = gradient_at(param + grad)\nparam -= grad")
    assert [len(substep.live_keys) for substep in substeps] == [1, 1, 1, 0]


def test_carried_value_stays_under_its_branch():
    body = """
state q = 0 * grad
if step % 4 == 1:
    p = grad @ grad.T @ grad
    q = p * gradient_at(param + p)
param -= q
"""
    _, (condition, *others) = plan_substeps(body)
    products = [
        s
        for s in condition.stages
        if getattr(s, "node", s) in condition.program.get_leaves(*PRODUCT_OPS)
    ]
    assert len(products) == 2 and all(stage.predicate for stage in products)
    assert not any(plan.program.get_leaves(*PRODUCT_OPS) for plan in others)


def test_carried_matrix_keeps_its_shape():
    body = """
g = as_matrix(grad).T
d = g @ g.T @ g
param = gradient_at(as_param(d.T)) + as_param(2 * d.T)
"""
    weights = {"kernel": np.random.default_rng(0).uniform(-1, 1, (2, 3, 2)).astype(np.float32)}
    g = compute_loss_and_gradients(weights)[1]["kernel"].reshape(2, 6)
    point = (g @ g.T @ g).reshape(2, 3, 2)
    expected = compute_loss_and_gradients({"kernel": point})[1]["kernel"] + 2 * point
    for config in (BackendConfig("numpy", "numpy"), BackendConfig("native", "mlx")):
        run = Run(build_optimizer(body, backend=config.backend), config, weights)
        assert_allclose(run.run_steps(1), expected.ravel(), atol=1e-6)


def test_registers_are_not_part_of_state():
    body = "param -= global_norm(grad) * gradient_at(param / global_norm(grad))"
    run = Run(build_optimizer(body, backend="numpy"), BackendConfig("numpy", "numpy"))
    run.run_steps(1)
    assert list(run.optimizer.state["numbers"]) == ["step"]
    assert run.optimizer.state.keys() == run.optimizer.init_state(make_weights()).keys()


def test_ir_listing_shows_each_substep():
    listing = emit_optimizer_source(build_optimizer("param -= gradient_at(2 * param)"), "ir")
    assert listing.count("program rule") == 2
    assert "input:register-gradient_at-0 = gradient_at(result)" in listing
