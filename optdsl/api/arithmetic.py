"""Runs the rules of `parameters.opt`, which implement the arithmetic of `Parameters`."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optdsl import compiler
from optdsl.api.rounding_counter import reseed_rounding
from optdsl.arrays.protocol import Array
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.tree import SCALARS, OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree


class Operation:
    """One rule, with the engine that has compiled it for the trees seen so far."""

    def __init__(self, rule_name: str, arguments: Mapping[str, float], options: Options) -> None:
        definition = _load_rules().definitions[rule_name]
        self.engine = Engine(Hyperparameters({"": definition}, arguments), options)
        self.state = OptimizerState(rule_name)
        self.in_place = definition.declaration.kind == "optimizer"
        """Whether it writes NumPy arrays in place. MLX arrays are always replaced."""

    def run_step(self, flattened: FlattenedTree, inputs: Mapping[str, Any]) -> OptimizerState:
        """Replace `flattened.parameters` by the results, and return the step's state."""
        # A state that an error or a trace has passed through cannot be used again.
        state, self.state = self.state, OptimizerState(self.state.rule)
        if self.engine.options.rounding == "stochastic":
            reseed_rounding(self.engine, flattened, state)
        if not self.engine.run_step(flattened, state, inputs, Donation(parameters=self.in_place)):
            self.state = state
        return state

    def get_total(self, state: OptimizerState) -> Array:
        """Return the scalar state `total`, which is equal for all parameters of the latest step."""
        assert self.engine.last_executable
        return state.tree[SCALARS]["total"][self.engine.last_executable.groups[0].slots[0]]


class OperationCache:
    """The operations of one `Parameters` object and of all selections from it."""

    def __init__(self, backend: str) -> None:
        self._options = Options().replace_values(backend=backend)
        self._operations: dict[object, Operation] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OperationCache, (self._options.backend,)

    def get_operation(
        self, rule_name: str, is_stochastic: bool = False, **arguments: float
    ) -> Operation:
        key = (rule_name, is_stochastic, *arguments.values())
        if key not in self._operations:
            rounding = "stochastic" if is_stochastic else "nearest"
            options = self._options.replace_values(rounding=rounding)
            self._operations[key] = Operation(rule_name, arguments, options)
        return self._operations[key]


@functools.cache
def _load_rules() -> compiler.Module:
    return compiler.load_file(Path(__file__).with_name("parameters.opt"))
