"""The `torch` backend against the `numpy` one, and on a device with few capabilities."""

import ml_dtypes
import numpy as np
import pytest

from optdsl import std
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op, OpKind
from tests.backends.torch.rules import (
    BODIES,
    SHAPES,
    assert_trees_close,
    build_rule,
    make_tree,
    run_steps,
)
from tests.support.backend_configs import to_numpy, to_torch
from tests.support.programs import build_optimizer

torch = pytest.importorskip("torch")


class RestrictedDevice(torch.utils._python_dispatch.TorchDispatchMode):
    """Gives the `meta` device the limits of MPS, and counts its transfers to the host.

    `meta` itself rejects reads of values, and operands on the CPU that are not scalars.
    """

    def __init__(self):
        super().__init__()
        self.transfer_count, self.operations = 0, []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        is_copy = function is torch.ops.aten._to_copy.default and arguments[0].is_meta
        if is_copy and keywords.get("device") == torch.device("cpu"):
            self.transfer_count += 1
            return torch.ones(arguments[0].shape, dtype=arguments[0].dtype, device="cpu")
        result = function(*arguments, **keywords)
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert result.dtype not in (torch.float64, torch.uint32, torch.uint16), function
            self.operations.append(function.overloadpacket.__name__)
        return result


def run_restricted_steps(optimizer, dtype=torch.float32, step_count=2, shapes=SHAPES):
    params = {name: torch.empty(x, dtype=dtype, device="meta") for name, x in shapes.items()}
    with RestrictedDevice() as device:
        for _ in range(step_count):
            optimizer.update(params, {name: torch.empty_like(x) for name, x in params.items()})
    assert optimizer.last_backend == "torch"
    return device


@pytest.mark.parametrize("name", BODIES)
def test_operations_match_numpy(name):
    expected = run_steps(build_rule(name, backend="numpy"), dict)
    assert_trees_close(run_steps(build_rule(name, backend="torch"), to_torch), expected, 5e-5)


def test_bodies_use_every_operation():
    used_ops = set()
    for name in BODIES:
        optimizer = build_rule(name, backend="torch")
        run_steps(optimizer, to_torch, {"w": (7, 4)}, ml_dtypes.bfloat16, step_count=1)
        (group,) = optimizer._engine.last_executable.groups
        used_ops |= {node.op for node in group.plan.program.body}
    # Substeps replace the first, and the passes create the others only for other backends.
    used_ops |= {*MODEL_EVALUATION_OPS, Op.COUNT_HIGH, Op.COUNT_LOW, Op.SYMMETRIC_MATMUL}
    assert {op for op in Op if op.kind is not OpKind.LEAF} - used_ops == set()


def test_special_values_match_numpy():
    body = "param = sign(grad) + min(grad, 1e300 * lr) * max(-1, grad) + 1e-30 * lr / grad"
    grads = {"w": np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -3], np.float32)}
    expected = build_optimizer(body, backend="numpy").apply_gradients(grads, grads)
    actual = build_optimizer(body, backend="torch").apply_gradients(*to_torch([grads, grads]))
    np.testing.assert_allclose(actual["w"], expected["w"], rtol=1e-6)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_random_bits_and_quantized_blocks_equal_those_of_numpy(dtype, state_dtype):
    body = """
state m = 0
state v = 0
m = m / 2 + grad * uniform()
v = v / 2 + grad * grad
param -= m / (1 + v)
"""
    actual, expected = (
        run_steps(
            build_optimizer(body, "", backend=backend, seed=3, state_dtype=state_dtype),
            convert_tree,
            {"w": (67, 65)},
            dtype,
        )
        for backend, convert_tree in [("torch", to_torch), ("numpy", dict)]
    )
    assert actual["w:m"].itemsize == (2 if state_dtype == "bfloat16" else 1)
    assert_trees_close(actual, expected)


def test_parameters_and_states_keep_their_memory():
    optimizer, params = std.adamw(backend="torch"), to_torch(make_tree(0, {"w": (2, 3, 4, 5)}))
    params["w"] = params["w"].contiguous(memory_format=torch.channels_last).requires_grad_()

    def run_step():
        optimizer.update(params, {"w": torch.ones(2, 3, 4, 5)})
        tensors = [params["w"], *optimizer.state["parameters"]["/w"].values()]
        return [(x.data_ptr(), x.stride()) for x in tensors]

    before = to_numpy(params)["w"], params["w"].data_ptr(), params["w"].stride()
    layouts = run_step()
    assert run_step() == layouts
    assert layouts[0] == before[1:]
    assert (to_numpy(params)["w"] != before[0]).all()


def test_functional_step_changes_no_argument():
    optimizer, params = std.adamw(backend="torch"), to_torch(make_tree(0))
    _, state = optimizer.apply(params, params, optimizer.init_state(params))
    before = to_numpy([params, state])
    optimizer.apply(params, params, state)
    np.testing.assert_equal(to_numpy([params, state]), before)


@pytest.mark.parametrize(
    ("name", "transfer_count"),
    # Each step reads the scalar state, or copies the four matrices of each parameter for LAPACK.
    [("reductions", 2), ("decompositions", 2 * 4 * len(SHAPES))]
    + [(name, 0) for name in BODIES if name not in ("reductions", "decompositions")],
)
def test_restricted_device_runs_operations(name, transfer_count):
    assert run_restricted_steps(build_rule(name)).transfer_count == transfer_count


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_restricted_device_runs_quantized_state_without_transfers(state_dtype):
    optimizer = std.clipped(std.adamw(), state_dtype=state_dtype)
    device = run_restricted_steps(optimizer, torch.bfloat16, shapes={"w": (64, 128)})
    assert device.transfer_count == 0
    states = [x for x in optimizer.state["parameters"]["/w"].values() if x.numel()]
    assert [(x.device.type, x.dtype) for x in states] == [("meta", torch.uint8)] * 2


def test_branch_on_step_is_skipped():
    body = "if step % 3 == 0:\n    param -= lr * grad @ (grad.T @ grad)"
    device = run_restricted_steps(build_optimizer(body), step_count=4, shapes={"w": (7, 4)})
    assert sum(name.endswith("mm") for name in device.operations) == 2


def test_branch_on_data_skips_decomposition(monkeypatch):
    calls, compute_qr = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda x: calls.append(x) or compute_qr(x))
    body = "if sum(grad) > 0:\n    q, r = qr(grad)\n    param -= lr * q * sum(r)"
    grads = {"a": torch.eye(3), "b": -torch.eye(3)}
    results = build_optimizer(body, backend="torch").apply_gradients(grads, grads)
    assert len(calls) == 1
    assert [results[name][0, 0] for name in "ab"] == [-0.5, -1]


def test_scalars_of_global_reduction_are_computed_once():
    optimizer = build_optimizer("param -= lr * grad * exp(global_sum(sum(grad)))")
    assert run_restricted_steps(optimizer, step_count=1).operations.count("exp") == 1
