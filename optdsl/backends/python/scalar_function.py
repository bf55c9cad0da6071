"""Evaluates a program without tensors, such as a schedule, by calling its generated prologue."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optdsl.backends.python.dialects import PythonDialect
from optdsl.backends.python.emitter import emit_module
from optdsl.backends.python.module import load_module
from optdsl.diagnostics.errors import Error
from optdsl.ir.nodes import Program
from optdsl.ir.ops import Op


class PrologueFunction:
    def __init__(
        self, program: Program, dialect: PythonDialect, arguments: Mapping[str, float]
    ) -> None:
        module = emit_module(program, dialect)
        if not module.prologue.outputs:
            raise Error(f"schedule `{program.name}` computes a tensor; expected only scalars")
        namespace, constants = load_module(module.text), module.constants
        with np.errstate(all="ignore"):
            values = namespace[constants.name](
                *[()] * len(constants.implicit_parameters),
                *(arguments[node.label] for node in constants.inputs),
            )
        if not dialect.is_eager:
            # Evaluate now, so that no float64 operation reaches a GPU or a trace.
            namespace["mx"].eval(values)
        constant_values = dict(zip(constants.exports, values, strict=True))
        self._prologue, inputs = namespace[module.prologue.name], module.prologue.inputs
        self._arguments = [constant_values.get(node) for node in inputs]
        self._step_inputs = [
            (index, node.label if node.op is Op.SCHEDULED else None)
            for index, node in enumerate(inputs)
            if node not in constant_values
        ]

    def __call__(self, step: Any, scheduled: Mapping[str, Any]) -> Any:
        arguments = self._arguments.copy()
        for index, key in self._step_inputs:
            arguments[index] = step if key is None else scheduled[key]
        return self._prologue(*arguments)[-1]
