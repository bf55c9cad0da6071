"""The array adapter for MLX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from optdsl.arrays.mlx_tracing import get_trace_kind
from optdsl.arrays.numpy_adapter import is_torch_tensor, view_mlx_array, view_torch_tensor
from optdsl.arrays.protocol import Array, ArrayLibrary, Device, TraceKind
from optdsl.diagnostics.errors import Error
from optdsl.ir.types import DType

# MLX reports this for the inputs of a finished trace. It also does for inputs of a running trace
# that the loss closes over, because `mx.grad` clears the tracer flag of every array that it visits.
_NO_PRIMITIVE_MESSAGE = "without a primitive"
_ESCAPED_TRACER_MESSAGE = (
    "the state or the model holds arrays of a finished trace, which have no values: a compiled"
    " step either raised an exception, or did not capture them with"
    " inputs=opt.state, outputs=opt.state"
)


class _TransformationDetector:
    """Detects in under a microsecond that no transformation is running. MLX has no such flag.

    A tracer that escaped from a finished transformation counts as traced whenever another one runs,
    and a compiled function calls its Python function again for a traced argument.
    """

    def __init__(self) -> None:
        self._call_count = 0
        self._compiled_counter = mx.compile(self._count_call)
        mx.vjp(self._leak_tracer, [mx.array(0.0)], [mx.array(0.0)])

    def _leak_tracer(self, x: mx.array) -> mx.array:
        self._escaped_tracer = -x
        return x

    def _count_call(self, x: mx.array) -> mx.array:
        self._call_count += 1
        return x

    def may_be_running(self) -> bool:
        if not (previous_count := self._call_count):
            # The first compiled call makes MLX look for a compiler, which costs more than a step.
            self._call_count = 1
            return True
        self._compiled_counter(self._escaped_tracer)
        return self._call_count != previous_count


def attach_derivative_guard(results: Any, sources: Sequence[mx.array], message: str) -> Any:
    """Return the tree `results`, whose derivative with respect to `sources` raises `message`."""

    def reject_derivative(*_: object) -> NoReturn:
        raise Error(message)

    create_guard = mx.custom_function(lambda *_: mx.array(0.0))
    create_guard.vjp(reject_derivative)
    create_guard.jvp(reject_derivative)
    guard: Array = create_guard(*sources)
    # MLX differentiates the last operand first, and only if the derivative depends on it.
    return tree_map(lambda x: mx.where(mx.array(True), x, guard.astype(x.dtype)), results)


def _evaluate_and_retain_graph(arrays: Sequence[Any]) -> None:
    """Evaluate `arrays`, but keep the graph that an enclosing `mx.grad` will differentiate.

    MLX frees the graph of an array that is not marked as traced, and the result of an inner
    `mx.grad` is not. It frees none while it calls a `vjp` function.
    """
    identity = mx.custom_function(lambda x: x)

    @identity.vjp
    def evaluate_arrays(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        mx.eval(arrays)
        return cotangent

    mx.vjp(identity, [mx.array(0.0)], [mx.array(0.0)])


class MlxAdapter:
    name: ArrayLibrary = "mlx"
    module: Any = mx
    types: tuple[type, ...] = (mx.array,)
    is_mutable = False

    def __init__(self) -> None:
        self._probe_input = mx.array([0])
        self.may_be_tracing = _TransformationDetector().may_be_running

    def get_device(self) -> Device:
        if mx.default_device() == mx.cpu:
            return "cpu"
        return "metal" if mx.metal.is_available() else "cuda"

    def locate_arrays(self, arrays: Sequence[Array]) -> Device:
        return self.get_device()

    def get_dtype(self, dtype: DType) -> Any:
        return getattr(mx, dtype)

    def convert_array(self, array: Array) -> Array:
        if isinstance(array, mx.array):
            return array
        if is_torch_tensor(array):
            array = view_torch_tensor(array)
        # MLX rejects negative strides, and converts float64 to float32 unless the dtype is given.
        numpy_array = (
            np.array(array, order="C") if min(array.strides, default=0) < 0 else np.asarray(array)
        )
        return mx.array(numpy_array, mx.float64 if array.dtype == np.float64 else None)

    def copy_array(self, array: Array, dtype: Any = None) -> Array:
        """A shallow copy is a new handle to the same value, so it adds no node to a trace."""
        return array.__copy__() if dtype is None else array.astype(dtype)

    def write_array(self, target: Array, source: Array) -> None:
        raise TypeError("an MLX array cannot be written in place")

    def allocate_like(self, array: Array, dtype: DType) -> Array:
        return mx.zeros(array.shape, self.get_dtype(dtype))

    def view_as_numpy(self, array: Array) -> np.ndarray:
        return view_mlx_array(array)

    def is_traced(self, arrays: Sequence[Any]) -> bool:
        """MLX has no flag for this, but `mx.async_eval` raises for a traced array."""
        try:
            if not self.may_be_tracing():
                mx.async_eval(arrays)  # type: ignore[no-untyped-call]
            else:
                # Under mx.grad an array may be evaluated already, and then `async_eval` accepts it.
                # A backend that read its buffer would silently drop the derivative.
                leaves: list[Any] = []
                tree_map(leaves.append, list(arrays))
                leaves = [leaf for leaf in leaves if isinstance(leaf, mx.array)]
                mx.async_eval(probe := mx.depends(self._probe_input, leaves))  # type: ignore[no-untyped-call]
                # Until it is evaluated, the probe holds references to the leaves' buffers.
                mx.eval(probe)
        except ValueError:
            return True
        except RuntimeError as error:
            if _NO_PRIMITIVE_MESSAGE not in str(error):
                raise
            raise Error(_ESCAPED_TRACER_MESSAGE) from None
        return False

    def get_trace_kind(self) -> TraceKind:
        return get_trace_kind()

    def is_compile_trace(self, arrays: Sequence[Any]) -> bool:
        """Under `mx.grad` arrays have values, and under `mx.compile` they have none."""
        try:
            if get_trace_kind() is TraceKind.TRANSFORM:
                _evaluate_and_retain_graph(arrays)
            else:
                mx.eval(arrays)
        except ValueError:
            return True
        except RuntimeError as error:
            if _NO_PRIMITIVE_MESSAGE not in str(error):
                raise
            return True
        return False

    def slice_rows(self, array: Array, start: int, row_count: int) -> Array:
        # Unlike indexing, this has shape inference for shapeless=True, and does not pin the buffer.
        return mx.slice(array, mx.array([start]), (0,), (row_count, *array.shape[1:]))

    def use_device_of(self, array: Array) -> AbstractContextManager[object]:
        return nullcontext()

    def use_host(self) -> AbstractContextManager[object]:
        return mx.stream(mx.cpu)

    def forbid_derivative(self, result: Array, blocks: Sequence[Array]) -> Array:
        message = (
            'a state with state_dtype="int4" or "int8" has no derivative; use another'
            " `state_dtype`, or apply mx.stop_gradient to the state's arrays between updates"
        )
        return attach_derivative_guard(result, blocks, message)

    def evaluate_arrays(self, arrays: Sequence[Any]) -> None:
        mx.eval(arrays)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        # The fast path attaches a new buffer to each of these handles.
        return mx.broadcast_to(mx.array(0, self.get_dtype(dtype)), shape, stream=mx.cpu).__copy__
