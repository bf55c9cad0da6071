"""The `mlx` backend's runner."""

from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.mlx_adapter import attach_derivative_guard
from optdsl.arrays.protocol import Array, TraceKind
from optdsl.backends.base import Operands, ParameterGroup
from optdsl.backends.python.dialects import DIFFERENTIABLE_MLX, MLX
from optdsl.backends.python.emitter import GeneratedModule, emit_module
from optdsl.backends.python.runner import ArrayRunner
from optdsl.ir.host_scalars import find_host_scalars
from optdsl.ir.nodes import Node, Program
from optdsl.passes.derivative_masks import mask_derivatives


class MlxRunner(ArrayRunner):
    name, dialect, library = "mlx", MLX, mx

    def __init__(self, groups: Sequence[ParameterGroup], trace: TraceKind) -> None:
        self._compiled, self._trace = mx.compile(self.run_tensor_updates), trace
        self._host_scalars = set[Node]()
        super().__init__(groups)
        for namespace in self._namespaces:
            namespace[factorize_without_derivative.__name__] = factorize_without_derivative

    def generate_module(self, program: Program) -> GeneratedModule:
        if self._trace is TraceKind.TRANSFORM:
            module = emit_module(mask_derivatives(program), DIFFERENTIABLE_MLX)
        else:
            module = super().generate_module(program)
        self._host_scalars |= find_host_scalars(module.program)
        return module

    def split_scalars(
        self, node: Node, value: Array, indices: list[int], operands: Operands
    ) -> Sequence[Array]:
        is_host_condition = node.type.is_boolean and node in self._host_scalars
        if is_host_condition and not operands.is_traced:
            scalars = _evaluate_condition(value, len(indices))
        elif value.ndim == 0:
            return [value] * len(indices)
        else:
            scalars = _split_vector(value, self._trace)
        return [scalars[index] for index in indices]

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        constants = super().precompute_constants(arguments)
        # Evaluate now, so that no float64 operation reaches a GPU or a trace.
        mx.eval(constants)
        return constants

    def run_update(self, operands: Operands) -> None:
        scalars = self.run_prologues(operands)
        if not operands.is_traced and not operands.process_group and _is_on_gpu():
            results = self._compiled(operands.tensors, scalars)
        else:
            results = self.run_tensor_updates(operands.tensors, scalars, operands.process_group)
        self.store_results(operands, results)


def factorize_without_derivative(
    factorize: Callable[[mx.array], Array], matrix: mx.array, location: str
) -> Array:
    """Return `factorize(matrix)`. Unlike MLX's error, that of its derivative has the `location`."""
    if load_adapter("mlx").is_compile_trace([matrix]):
        # `mx.export_function` cannot write a custom function.
        return factorize(matrix)
    message = (
        f"MLX cannot differentiate the decomposition or triangular solve at {location}; apply"
        " mx.stop_gradient to the gradients and the states that it reads"
    )
    return attach_derivative_guard(factorize(mx.stop_gradient(matrix)), [matrix], message)


def _split_vector(vector: Array, trace: TraceKind) -> list[Array]:
    """A strided view is the cheapest, but has neither a `vmap` rule nor shape inference."""
    if trace is TraceKind.SHAPELESS:
        return [mx.take(vector, mx.array(index)) for index in range(len(vector))]
    if trace is TraceKind.TRANSFORM:
        # Each output of an MLX operation lists all the others, so one split would be quadratic.
        return [
            x for start in range(0, len(vector), 32) for x in mx.unstack(vector[start : start + 32])
        ]
    return [mx.as_strided(vector, (), (), offset) for offset in range(len(vector))]


def _evaluate_condition(condition: Array, count: int) -> list[Array]:
    outcomes = mx.broadcast_to(condition, (count,)).tolist()
    assert isinstance(outcomes, list)
    return outcomes


def _is_on_gpu() -> bool:
    """On the CPU, mx.compile runs a C++ compiler for each kernel, and `native` is faster."""
    return bool(mx.default_device() == mx.gpu)
