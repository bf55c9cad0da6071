"""Generates an array function for an `ExternCall`, the stage that kernels delegate to a library."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from optdsl.arrays.protocol import Array
from optdsl.backends.python.dialects import PythonDialect
from optdsl.backends.python.function_emitter import FunctionEmitter, GeneratedFunction
from optdsl.backends.python.module import assemble_module, load_module
from optdsl.ir.nodes import Node, Program
from optdsl.ir.plan import ExternCall
from optdsl.ir.types import resolve_shape


@dataclass(frozen=True)
class StageFunction:
    function: GeneratedFunction
    implementation: Callable[..., tuple[Array, ...]]
    reshaped_inputs: Collection[Node] = ()
    """The operands whose buffers have another shape, with as many elements."""

    def __call__(
        self, values: Mapping[Node, Array], shape: Any = None, random_key: Array = None
    ) -> tuple[Array, ...]:
        names = self.function.implicit_parameters
        implicit = [shape if name == "shape" else random_key for name in names]
        operands = (
            values[node].reshape(len(values[node]), *resolve_shape(node.shape, shape))
            if node in self.reshaped_inputs
            else values[node]
            for node in self.function.inputs
        )
        return self.implementation(*implicit, *operands)


def _load_stage_function(
    program: Program, dialect: PythonDialect, function: GeneratedFunction
) -> StageFunction:
    text = assemble_module(
        dialect, program.compute_dtype, f"A stage of `{program.name}`.", [function.text]
    )
    return StageFunction(function, load_module(text)[function.name])


def create_extern_function(
    program: Program, stage: ExternCall, dialect: PythonDialect
) -> StageFunction:
    """Return a function that computes the stage's results from operands stacked along axis 0."""
    results = list(stage.results)
    function = FunctionEmitter(program, dialect).emit_tensor_function(
        "run_stage", results, (), results, is_stacked=True
    )
    reshaped_inputs = {node for node, buffer in stage.loads.items() if buffer.shape != node.shape}
    return replace(
        _load_stage_function(program, dialect, function), reshaped_inputs=reshaped_inputs
    )
