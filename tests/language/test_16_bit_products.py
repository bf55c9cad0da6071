"""`matmul(a, b, dtype)`, which lets MLX multiply in 16 bits."""

import numpy as np
import pytest

import optdsl
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.ir.plan import get_written_buffers
from optdsl.ir.types import DType
from optdsl.passes.pipeline import PassOptions, run_passes
from optdsl.planner.fusion import plan_programs
from tests.support.backend_configs import BACKENDS
from tests.support.programs import build_optimizer, lower_optimizer

BODY = """
x = param + grad
gram = matmul(x, x.T, "{0}")
param = matmul(gram * lr, x, "{0}") + gram @ grad
"""


@pytest.mark.parametrize("config", BACKENDS, ids=str)
def test_operands_and_result_are_rounded_only_by_mlx(config):
    def round_value(x):
        dtype = NUMPY.get_dtype(DType.BFLOAT16) if config.library == "mlx" else np.float32
        return x.astype(dtype).astype(np.float32)

    # Each product has one term, so the order of its sum does not matter.
    param, grad = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32) * np.eye(3)
    param, grad = param.astype(np.float32), grad.astype(np.float32)
    x = round_value(param + grad)
    gram = round_value(x @ x.T)
    expected = round_value(round_value(gram / 2) @ x) + gram @ grad
    optimizer = build_optimizer(BODY.format("bfloat16"), backend=config.backend)
    actual = config.make_step_function(optimizer)({"w": param}, {"w": grad})["w"]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_temporaries_are_stored_in_16_bits_unless_a_wider_product_reads_them():
    program = lower_optimizer(build_optimizer(BODY.format("float16")))
    (plan,) = plan_programs([run_passes(program, PassOptions(optimize=False, mlx_products=True))])
    buffers = (buffer for stage in plan.stages for buffer in get_written_buffers(stage))
    dtypes = [str(buffer.dtype) for buffer in buffers if buffer.is_temporary]
    # Only `gram` and `gram @ grad` are wide.
    assert sorted(dtypes) == ["float16"] * 4 + ["float32"] * 2


@pytest.mark.parametrize(("dtype", "actual"), [('"int8"', '"int8"'), ("16", "a scalar")])
def test_unknown_dtype_is_rejected(dtype, actual):
    optimizer = build_optimizer(f"param = matmul(param, grad, {dtype})")
    with pytest.raises(optdsl.RuleError, match=f'or "bfloat16", not {actual}'):
        optimizer.update(np.eye(2), np.eye(2))
