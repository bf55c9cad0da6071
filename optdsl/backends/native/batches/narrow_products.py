"""Computes a batch of small products, such as the Gram matrices of adapters, on the thread pool.

NumPy would call BLAS for one matrix after another, and each is too small for BLAS to use threads.
"""

import ctypes
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from optdsl.backends.native.thread_pool import (
    count_useful_threads,
    get_function_address,
    get_thread_count,
)
from optdsl.backends.native.toolchain import compile_libraries, read_prelude
from optdsl.backends.python.stages import StageFunction
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import ExternCall
from optdsl.ir.types import DType, resolve_shape

# For a larger result, BLAS on one thread is as fast as the C code on two.
_MAX_RESULT_SIDE = 16
# With fewer matrices, the gain does not justify compiling a library.
_MIN_STACK_SIZE = 8
_PRODUCT_STRUCT = struct.Struct("15q")
"""The fields of `Product` in prelude/narrow_product.c."""


def replace_narrow_products(
    functions: Mapping[ExternCall, StageFunction],
    shape: tuple[int, ...],
    stack_size: int,
    runtime: ctypes.CDLL,
) -> Mapping[ExternCall, StageFunction]:
    """Return `functions` for a batch of `stack_size` parameters of `shape`, computed in float32."""
    calls = [call for call in functions if _is_narrow_product(call, shape)]
    if not calls or stack_size < _MIN_STACK_SIZE:
        return functions
    multiplier = NarrowMultiplier(runtime)
    return {
        **functions,
        **{call: multiplier.replace_product(functions[call], call.node) for call in calls},
    }


def _is_narrow_product(call: ExternCall, shape: tuple[int, ...]) -> bool:
    node = call.node
    if node.op not in (Op.MATMUL, Op.SYMMETRIC_MATMUL) or len(node.shape) != 2:
        return False
    lengths = resolve_shape(node.shape, shape)
    are_float32 = all(buffer.dtype is DType.FLOAT32 for buffer in call.loads.values())
    # BLAS has routines for a vector operand, on which the C code would waste most lanes.
    return are_float32 and min(lengths) > 1 and max(lengths) <= _MAX_RESULT_SIDE


class NarrowMultiplier:
    def __init__(self, runtime: ctypes.CDLL) -> None:
        (library,) = compile_libraries([read_prelude("operands.h", "narrow_product.c")])
        self._c_function = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(("od_multiply_narrow", library))
        self._pool_address = get_function_address(runtime.od_run_batches)
        self._thread_count = get_thread_count()

    def replace_product(self, function: StageFunction, node: Node) -> StageFunction:
        """Return `function`, which computes the product `node`, with the C implementation."""
        left, right = (function.function.inputs.index(operand) for operand in node.operands)
        offset = len(function.function.implicit_parameters)

        def run_stage(*arguments: Any) -> tuple[np.ndarray]:
            return (self.multiply_stacks(arguments[offset + left], arguments[offset + right]),)

        return replace(function, implementation=run_stage)

    def multiply_stacks(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return `left @ right` for two float32 stacks of equal size, with any strides."""
        (stack_size, row_count, depth), column_count = left.shape, right.shape[2]
        result = np.empty((stack_size, row_count, column_count), np.float32)
        element_count = max(left.size, right.size, result.size)
        thread_count = min(self._thread_count, count_useful_threads(element_count))
        self._c_function(
            _PRODUCT_STRUCT.pack(
                *(self._pool_address, thread_count, *result.shape, depth),
                *(left.ctypes.data, *left.strides, right.ctypes.data, *right.strides),
                result.ctypes.data,
            )
        )
        return result
