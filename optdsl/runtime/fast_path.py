"""Repeats an eager step without walking its trees in Python, while their structure is unchanged.

The fast path only checks that keys, shapes and dtypes match the recorded `TreeSpec`. On a mismatch,
an aliased buffer or a traced array, `Engine` validates and runs the step.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from optdsl.arrays.protocol import Array
from optdsl.backends.base import FastPathRunner, OperandPath, RecordedTrees
from optdsl.diagnostics.errors import Error, UnavailableError
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import GRAD, PARAM, RESULT, Executable
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.tree_spec import Tree, TreeSpec, flatten_tree, unflatten_tree

# The index of each tree in `RecordedTrees.trees`.
_GRADIENTS, _MODEL, _STATE, _RESULTS, _FIRST_INPUT = range(5)


class StepSpecs(NamedTuple):
    """The paths of a step's gradients and parameters, in the same order.

    A tree is complete if a leaf that is added to it would have to take part in the step. In an
    update every gradient takes part, but a parameter without a gradient does not.
    """

    gradients: TreeSpec
    parameters: TreeSpec
    are_gradients_complete: bool = True
    are_parameters_complete: bool = False


class FastPath:
    """Holds at most one recorded step of `engine`, and decides when to record another."""

    def __init__(self, engine: Engine, in_place: bool, counts_steps: bool = False) -> None:
        self._engine, self._in_place, self._counts_steps = engine, in_place, counts_steps
        self._recording: _Recording | None = None
        self._previous_executable: Executable | None = None
        self._repeat_count = 0

    def try_run_step(
        self, gradients: Tree, model: Tree, state: OptimizerState, inputs: Mapping[str, Any]
    ) -> tuple[TreeSpec, list[Array]] | None:
        """Return the gradients' spec and the new arrays, of which a step in place has none.

        Returns None, having changed nothing, if the engine must run the step.
        """
        if (recording := self._recording) is None:
            return None
        results = recording.try_run_step(gradients, model, state, inputs, self._counts_steps)
        if results is None:
            return None
        self._previous_executable = None
        return recording.gradient_spec, results

    def record_step(
        self,
        gradients: Tree,
        model: Tree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        specs: StepSpecs,
    ) -> None:
        """Record the step that the engine has just run, if it repeats the one before."""
        executable = self._engine.last_executable
        is_repeat = executable is self._previous_executable
        self._repeat_count = self._repeat_count + 1 if is_repeat else 0
        self._previous_executable = executable
        # Recording only at powers of two bounds the cost for trees that never match.
        if self._repeat_count.bit_count() == 1:
            with suppress(UnavailableError, RecursionError):
                trees = [gradients, model, state.tree]
                self._recording = _Recording(self._engine, trees, inputs, specs, self._in_place)


class _Recording:
    """The engine's latest step, and the backend's guard for its trees."""

    def __init__(
        self,
        engine: Engine,
        trees: list[Tree],
        inputs: Mapping[str, Any],
        specs: StepSpecs,
        in_place: bool,
    ) -> None:
        specialization, executable = engine.last_specialization, engine.last_executable
        if not specialization or not executable:
            raise UnavailableError("the step has updated no parameter")
        if (
            executable.mode.process_group
            or executable.mode.override
            or executable.finite_check
            or engine.resolver.reads_siblings
            or executable.step_inputs.has_converted_tensors
        ):
            raise UnavailableError("the step needs more than the arrays that it is given")
        if not isinstance(executable.runner, FastPathRunner):
            raise UnavailableError("the runner has no fast path")
        self.gradient_spec = specs.gradients
        self._engine, self._hyperparameters = engine, engine.hyperparameters
        self._specialization, self._executable = specialization, executable
        self._state_version = executable.state_version
        self._has_input_defaults = bool(engine.defaulted_inputs)
        self._given_inputs = engine.select_given_inputs(inputs)
        self._adapter, self._step_inputs = executable.adapter, executable.step_inputs
        self._default_device = self._adapter.get_device()
        self._allocators = [] if in_place else self._list_allocators()
        trees = self._extend_trees(trees, inputs)
        self._step = executable.runner.record_step(self._locate_operands(trees, specs))

    def _list_allocators(self) -> list[Callable[[], Array]]:
        """Return a function for each leaf that allocates its result."""
        dtypes = {
            index: group.result_node.storage.array_dtype
            for group in self._executable.groups
            if group.result_node and group.result_node.storage
            for index in group.indices
        }
        specs = self._specialization.specs
        if len(dtypes) < len(specs):
            raise UnavailableError("some parameters are passed through")
        return [self._adapter.make_allocator(s.shape, dtypes[i]) for i, s in enumerate(specs)]

    def _extend_trees(self, trees: list[Tree], inputs: Mapping[str, Any]) -> list[Tree]:
        """Return `trees` followed by new arrays for the results, and by the tensor inputs."""
        results = [allocate() for allocate in self._allocators]
        return [*trees, results, *map(inputs.get, self._step_inputs.tensor_keys)]

    def _locate_operands(self, trees: list[Tree], specs: StepSpecs) -> RecordedTrees:
        def list_paths(tree_index: int, spec: TreeSpec) -> list[OperandPath]:
            return [(tree_index, *path) for path in spec.paths]

        paths = {
            GRAD: list_paths(_GRADIENTS, specs.gradients),
            PARAM: list_paths(_MODEL, specs.parameters),
        }
        for tree_index, key in enumerate(self._step_inputs.tensor_keys.values(), _FIRST_INPUT):
            paths[key] = list_paths(tree_index, specs.gradients)
        state_spec, _ = flatten_tree(trees[_STATE])
        state_paths = unflatten_tree(state_spec, list_paths(_STATE, state_spec))
        tensors = [
            group.gather_tensors(paths, state_paths)
            | {RESULT: [(_RESULTS, index) for index in group.indices]}
            for group in self._executable.groups
        ]
        complete_trees = [
            *[_GRADIENTS] * specs.are_gradients_complete,
            *[_MODEL] * specs.are_parameters_complete,
            *range(_FIRST_INPUT, len(trees)),
        ]
        vectors = self._executable.gather_vectors(state_paths)
        return RecordedTrees(trees, complete_trees, tensors, vectors, paths[GRAD] + paths[PARAM])

    def try_run_step(
        self,
        gradients: Tree,
        model: Tree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        counts_step: bool,
    ) -> list[Array] | None:
        adapter, engine, step_inputs = self._adapter, self._engine, self._step_inputs
        if state.version is not self._state_version or adapter.may_be_tracing():
            return None
        if self._has_input_defaults and engine.select_given_inputs(inputs) != self._given_inputs:
            return None
        if engine.hyperparameters is not self._hyperparameters:
            # A change that alters the code replaces every specialization.
            if self._specialization not in engine.specializations:
                return None
            self._hyperparameters = engine.hyperparameters
        if adapter.get_device() != self._default_device:
            return None
        trees = self._extend_trees([gradients, model, state.tree], inputs)
        if not (arrays := self._step.find_arrays(trees, self._evaluate_arrays)):
            return None
        scalar_inputs = step_inputs.empty_scalars
        if inputs or not step_inputs.is_empty:
            del arrays
            scalar_inputs = step_inputs.collect_scalars(inputs, self._hyperparameters, state)
            # A schedule is an arbitrary function, and may have kept a reference to an array.
            if not (arrays := self._step.find_arrays(trees, self._evaluate_arrays)):
                return None
        constants = self._executable.get_constants(self._hyperparameters)
        # Deferring handlers takes as long as a small step, so `commit` is a function written in C.
        if not self._step.is_atomic or self._executable.source_replicas:
            engine.signals.defer_handlers()
        next_step = state.compute_next_step() if counts_step else state.tree["step"]
        commit = partial(state.tree.__setitem__, "step", next_step)
        if not self._step.try_run_step(arrays, constants, scalar_inputs, commit):
            return None
        if self._executable.source_replicas:
            self._executable.synchronize_replicas(state)
        engine.last_executable = self._executable
        results: list[Array] = trees[_RESULTS]
        return results

    def _evaluate_arrays(self, arrays: list[Array]) -> None:
        # Arrays of a finished trace stay lazy, and the engine then reports them.
        with suppress(Error):
            if not self._adapter.is_traced(arrays):
                self._adapter.evaluate_arrays(arrays)
