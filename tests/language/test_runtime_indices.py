"""Run-time indices: rows are written in place, and an invalid index skips the step."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import optdsl
from optdsl import std
from optdsl.compiler import PassOptions, make_skippable, plan_model
from optdsl.ir.plan import ExternCall, get_written_buffers
from optdsl.ir.types import resolve_shape
from tests.support.assertions import assert_rejected, snapshot_bytes
from tests.support.backend_configs import BACKENDS, make_config_mark
from tests.support.programs import build_optimizer, emit_optimizer_source, lower_optimizer

WINDOW, SIZE = 100, 1 << 14
NATIVE_PASSES = PassOptions(fused_kernels=True)
DECLARATIONS = "state history = full(0, window, size)\nstate count = 0\n"
ARGUMENTS = f"lr = 0.5, window = {WINDOW}"
WRITE = "history[(step - 1) % window] = grad\n"
READ = "param -= lr * history[step % window]\n"
OLD_ROWS = ("history[0]", "history[step % window]", "history[(step + 1) % window]")
CONDITIONAL_PRODUCT = """
if global_sum(grad) > 0:
    history[count % window] = grad
    count += 1
weights = history @ as_matrix(grad)
param -= lr * as_param(weights.T @ history) / global_norm(history[(count - 1) % window])
"""
HISTORY_RULES = {
    "write, then read": WRITE + READ,
    "read, then write": READ + WRITE,
    "static rows": "param -= lr * history[0]\nhistory[0] = history[1]\nhistory[1] = grad",
    "part of a row": "history[step % window, :5] = 1\n" + READ,
    "late read": "param -= sum(history * global_norm(grad), axis = 0)[0]\n" + WRITE,
    "else": f"if step < 5:\n    count += 1\nelse:\n    {WRITE}{READ}",
    "both branches": f"if step < 5:\n    history[0] = -grad\nelse:\n    {WRITE}{READ}",
    "early return": f"{READ}if step % 2:\n    if norm(grad) > 1:\n        return\n{WRITE}",
    "product": CONDITIONAL_PRODUCT,
}


def build_history_rule(body, **keywords):
    return build_optimizer(DECLARATIONS + body.strip(), ARGUMENTS, **keywords)


def count_written_rows(plan):
    """Count what all stages write, in rows. An update in place writes its second operand."""
    shapes = []
    for stage in plan.stages:
        if isinstance(stage, ExternCall) and stage.is_in_place:
            shapes.append(stage.node.operands[1].shape)
        elif not (isinstance(stage, ExternCall) and stage.is_view):
            shapes += [buffer.shape for buffer in get_written_buffers(stage)]
    return sum(np.prod(resolve_shape(shape, (SIZE,))) for shape in shapes) / SIZE


@pytest.mark.parametrize("is_skippable", [False, True], ids=["plain", "skippable"])
@pytest.mark.parametrize("name", HISTORY_RULES)
def test_plan_never_copies_history(name, is_skippable):
    program = lower_optimizer(build_history_rule(HISTORY_RULES[name]), (SIZE,))
    (plan,) = plan_model((make_skippable(program) if is_skippable else program,), NATIVE_PASSES)
    assert 1 <= count_written_rows(plan) < 12


def test_rows_are_read_without_copies():
    reads = "".join(f"grad -= global_sum(grad * {row}) * {row}\n" for row in OLD_ROWS)
    program = lower_optimizer(build_history_rule(f"{reads}param -= grad\n{WRITE}"), (SIZE,))
    (plan,) = plan_model((program,), NATIVE_PASSES)
    calls = [stage for stage in plan.stages if isinstance(stage, ExternCall)]
    assert [str(call.node.op) for call in calls if not call.is_view] == ["put"]
    assert calls[-1].is_in_place


def test_explain_counts_rows_and_not_history():
    explanation = build_history_rule(WRITE + READ).explain({"w": np.zeros(SIZE, np.float32)})
    assert explanation.bytes_per_element < 4 * 10


def get_history(optimizer):
    """Return the array in the state tree, which for MLX is a flat pack."""
    return next(x for name, x in tree_flatten(optimizer.state) if name.endswith("history"))


@pytest.mark.parametrize("mode", ["numpy", "mlx", "compiled", "compiled with schedule"])
def test_history_keeps_its_buffer(mode):
    xp = np if mode == "numpy" else mx
    lr = std.cosine(0.5, 10) if mode.endswith("schedule") else 0.5
    optimizer = build_history_rule(CONDITIONAL_PRODUCT, lr=lr)
    params = {"w": xp.zeros(SIZE, xp.float32)}

    def run_step(grad):
        optimizer.update(params, {"w": grad})

    if mode.startswith("compiled"):
        trees = [params, optimizer.state]
        run_step = mx.compile(run_step, inputs=trees, outputs=trees)
    addresses = []
    for value in (1, 2, -3, 4, 5):
        run_step(xp.full(SIZE, value, xp.float32))
        mx.eval(params, optimizer.state)
        addresses.append(np.asarray(get_history(optimizer)).ctypes.data)
    assert len(set(addresses[1:])) == 1
    assert np.asarray(get_history(optimizer)).ravel()[: 5 * SIZE : SIZE].tolist() == [1, 2, 4, 5, 0]


@pytest.mark.parametrize(
    ("statements", "is_provable"),
    [
        ("index = (step - 1) % window", True),
        ("index = min(step, window) - 1", True),
        ("index = -1 - floor(step / 3) % window", True),
        ("index = 2 if sum(grad) > 0 else step > 1", True),
        ("count += sum(grad) > 0\nindex = (count - 1) % window", True),
        ("index = count\ncount = (count + 1) % window", True),
        ("index = count\ncount = min(count + 1, window - 1)", True),
        ("index = argsort(sum(history, axis = 1), 0)[0, 0]", True),
        ("index = step - 1", False),
        ("index = min(step, window)", False),
        ("index = -min(step, window + 1)", False),
        ("index = step % (window + 1)", False),
        ("index = (step / 2) % window", False),
        ("index = floor(sum(grad)) % window", False),
        ("index = count\ncount += 1", False),
        ("count += 0.5\nindex = count % window", False),
        ("count = 2 * count + 1\nindex = count % window", False),
    ],
)
def test_only_unprovable_index_is_checked(statements, is_provable):
    optimizer = build_history_rule(f"{statements}\nhistory[index] = grad\n{READ}")
    assert ("nan" not in emit_optimizer_source(optimizer, "ir", (8,))) == is_provable


INDEXED_RULE = """
input index
state history = full(0, 3, 2)
if ndim == 1 and step != 4:
    history[index] = grad
param -= sum(history) + 1
"""
INDEX_ERROR = r"update 2 was skipped, because an index is invalid for .*`w`: `history\[index\]`"
PARAMS = {"m": np.zeros((2, 2), np.float32), "w": np.zeros(2, np.float32)}
GRADS = {"m": np.ones((2, 2), np.float32), "w": np.ones(2, np.float32)}


@make_config_mark(BACKENDS[:3])
def test_invalid_index_skips_step_of_every_parameter(config):
    optimizer = build_optimizer(INDEXED_RULE, "", backend=config.backend)
    params, grads = config.copy_arrays(PARAMS), config.copy_arrays(GRADS)
    optimizer.update(params, grads, index=-3)
    for index in (3, -4, 0.5, 1e30):
        with assert_rejected(INDEX_ERROR, optimizer, params):
            optimizer.update(params, grads, index=index)
    # The index of update 4 is in a branch that is not taken.
    for index in (2, -1, 99):
        optimizer.update(params, grads, index=index)
    assert optimizer.state_dict()["w:history"].tolist() == [[1, 1], [0, 0], [1, 1]]


def test_invalid_index_raises_inside_compile():
    optimizer = build_optimizer(INDEXED_RULE, "")
    params, grads = BACKENDS[2].copy_arrays(PARAMS), BACKENDS[2].copy_arrays(GRADS)
    trees = [params, optimizer.state]
    run_step = mx.compile(lambda i: optimizer.update(params, grads, index=i) and None, trees, trees)
    run_step(mx.array(0.0))
    before = snapshot_bytes(params)
    run_step(mx.array(np.nan))
    with pytest.raises(RuntimeError, match=INDEX_ERROR):
        mx.eval(trees)
    assert snapshot_bytes(params) == before


def test_changed_argument_can_invalidate_proof():
    body = "state history = full(0, 3)\nhistory[step % period] = 1\nparam -= sum(history)"
    optimizer, params = build_optimizer(body, "period = 3", backend="numpy"), {"w": np.zeros(2)}
    for _ in range(2):
        optimizer.update(params, {"w": np.ones(2)})
    optimizer.period = 4
    with assert_rejected("an index is invalid", optimizer, params):
        optimizer.update(params, {"w": np.ones(2)})


def test_invalid_index_gives_nan_where_no_step_can_be_skipped():
    optimizer = build_optimizer("param -= grad[step]", "")
    exec(emit_optimizer_source(optimizer, "numpy", (2,)), module := {})
    params, states = [PARAMS["w"]], [module["init"](PARAMS["w"])]
    assert module["apply"](params, [GRADS["w"]], states)[0].tolist() == [-1, -1]
    assert np.isnan(module["apply"](params, [GRADS["w"]], states)[0]).all()
    initializer = optdsl.loads("initializer pick():\n    return param[sum(param)]").pick()
    assert np.isnan(initializer(GRADS["w"])).all()


def test_trace_follows_checked_index():
    optimizer = build_optimizer(INDEXED_RULE, "", backend="numpy")
    assert "history" in repr(optdsl.trace(optimizer, PARAMS, GRADS, steps=1, index=1))


def test_only_full_becomes_fill_value_of_state():
    """Saved states depend on it: another tensor is stored as zeros until its first step."""
    body = "state a = full(2, size)\nstate b = as_param(2)\na += 1\nb += 1\nparam -= a + b"
    program = lower_optimizer(build_optimizer(body, ""), (3,))
    assert {x.label: x.value for x in program.state_nodes if x.is_tensor} == {"a": 2, "b": 0}
