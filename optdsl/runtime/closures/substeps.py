"""Runs the substeps of one update, and evaluates the model between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from optdsl.arrays.protocol import Array
from optdsl.compiler.substeps.split import IS_REACHED_KEY, ProgramVariant, Substep, split_programs
from optdsl.diagnostics.errors import Error
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op
from optdsl.runtime.closures.evaluator import ModelEvaluator, check_closure
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.parameters import ProgramOverride, SpecializedParameter
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.state.registers import Registers
from optdsl.runtime.state.tree import OptimizerState, copy_dicts
from optdsl.trees.flattened_tree import FlattenedTree

_SUBSTEPS = WeakKeyDictionary[Specialization, Sequence[tuple[Substep, ProgramOverride]]]()


def run_with_closure(
    engine: Engine,
    flattened: FlattenedTree,
    state: OptimizerState,
    inputs: Mapping[str, Any],
    donation: Donation,
    closure: Callable[..., Any] | None,
) -> bool:
    """Like `Engine.run_step`, for a rule that may evaluate the model. The caller holds the lock."""
    if engine.is_in_closure:
        raise Error("`closure` must not update with the optimizer that has called it")
    specialization = (
        engine.specialize_tree(flattened, state, inputs) if flattened.parameters else None
    )
    if not specialization or not list_substeps(specialization):
        return engine.run_step(flattened, state, inputs, donation)
    engine.validate_step(specialization, flattened, state, donation, is_evaluation=False)
    runner = _SubstepRunner(engine, specialization, flattened, state, inputs, donation)
    return runner.run_update(closure)


def list_substeps(specialization: Specialization) -> Sequence[tuple[Substep, ProgramOverride]]:
    """Return each substep with its programs, or none if no program evaluates the model."""
    if specialization not in _SUBSTEPS:
        # Every rank must order the evaluations alike.
        parameters = sorted(specialization.parameters, key=lambda parameter: parameter.key)
        variants = {p.spec.name: _get_variant(p) for p in parameters}
        indices = {variant: i for i, variant in enumerate(dict.fromkeys(variants.values()))}
        is_split = any(v.program.get_leaves(*MODEL_EVALUATION_OPS) for v in indices)
        substeps, registers = split_programs(tuple(indices)) if is_split else (), Registers()
        overrides = {
            substep.programs: ProgramOverride(
                {name: substep.programs[indices[variant]] for name, variant in variants.items()},
                registers,
                is_final=substep.site is None,
            )
            for substep in substeps
        }
        _SUBSTEPS[specialization] = [(substep, overrides[substep.programs]) for substep in substeps]
    return _SUBSTEPS[specialization]


def _get_variant(parameter: SpecializedParameter) -> ProgramVariant:
    spec = parameter.spec
    return ProgramVariant(parameter.lowered.program, spec.dtype, spec.scalar_dtype)


class _SubstepRunner:
    """Holds the arguments of one update."""

    def __init__(
        self,
        engine: Engine,
        specialization: Specialization,
        flattened: FlattenedTree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        donation: Donation,
    ) -> None:
        self._engine, self._specialization, self._flattened = engine, specialization, flattened
        self._state, self._inputs, self._donation = state, inputs, donation
        *self._substeps, (_, self._final) = list_substeps(specialization)
        assert self._final.registers
        self._registers = self._final.registers
        self._idle_programs: ProgramOverride | None = None
        """A condition that was false and changed no register, as after a line search has ended."""

    def run_update(self, closure: Callable[..., Any] | None) -> bool:
        """Return whether the update is being traced."""
        try:
            if self._substeps:
                self._run_evaluations(self._create_evaluator(closure))
            return self._run_programs(self._final, self._flattened, self._donation)
        finally:
            self._registers.release_registers()

    def _create_evaluator(self, closure: Callable[..., Any] | None) -> ModelEvaluator:
        engine, takes_parameters = self._engine, not self._donation.parameters
        if closure is None:
            site = self._substeps[0][0].site
            assert site
            usage = "f(parameters)" if takes_parameters else "f()"
            raise Error(
                f"`{engine.hyperparameters.name}` evaluates the model, with `{site.call.op}` at"
                f" {site.call.span}; pass closure=f, where {usage} returns (loss, gradients), or"
                " call `minimize`"
            )
        check_closure(closure, takes_parameters)
        flattened = self._flattened
        if flattened.adapter.is_mutable:
            # The closure may write its gradients into the same buffers.
            flattened.gradients = list(map(flattened.adapter.copy_array, flattened.gradients))
        specs = self._specialization.specs
        return ModelEvaluator(
            closure, takes_parameters, flattened, specs, engine.options, engine.signals
        )

    def _run_evaluations(self, evaluator: ModelEvaluator) -> None:
        """Change no state. The substeps only allocate it, which an error undoes."""
        state, is_skipped = self._state, False
        version, previous_tree = state.version, copy_dicts(state.tree)
        try:
            for substep, programs in self._substeps:
                if substep.is_condition:
                    is_skipped = not self._test_condition(substep, programs, is_skipped)
                elif is_skipped and substep.site and substep.site.is_conditional:
                    # No branch that is taken reads these results.
                    self._store_results(substep, 0.0, self._flattened.gradients)
                else:
                    is_skipped, self._idle_programs = False, None
                    self._evaluate_model(evaluator, substep, self._compute_points(programs)[0])
                self._registers.release_registers(substep.live_keys)
        except BaseException:
            if state.version is not version:
                state.replace_tree(previous_tree)
            raise

    def _compute_points(self, programs: ProgramOverride) -> tuple[list[Array], bool]:
        """Also return whether they are being traced."""
        points = replace(self._flattened, parameters=list(self._flattened.parameters))
        is_traced = self._run_programs(programs, points, Donation(state=self._donation.state))
        return points.parameters, is_traced

    def _test_condition(
        self, substep: Substep, programs: ProgramOverride, follows_skipped: bool
    ) -> bool:
        """Return whether the next evaluation is needed, as it always is in a trace."""
        if programs is self._idle_programs:
            return False
        self._idle_programs, registers = None, self._registers
        before = registers.read_vectors() if follows_skipped else None
        if self._compute_points(programs)[1]:
            return True
        if self._is_true_on_any_rank(
            any((after := registers.read_vectors()).get(IS_REACHED_KEY, ()))
        ):
            return True
        outputs = (output for program in substep.programs for output in program.outputs)
        if follows_skipped and not any(output.target.is_tensor for output in outputs):
            assert before is not None
            has_changed = any(
                before.get(key) != after[key] for key in after.keys() - {IS_REACHED_KEY}
            )
            self._idle_programs = None if self._is_true_on_any_rank(has_changed) else programs
        return False

    def _run_programs(
        self, programs: ProgramOverride, flattened: FlattenedTree, donation: Donation
    ) -> bool:
        engine = self._engine
        arguments = (self._specialization, flattened, self._state, self._inputs, donation)
        with engine.report_errors():
            if programs.is_final:
                return engine.run_programs(*arguments, False, programs)
            # Signal handlers must be restored before the closure runs.
            return engine.signals.run_atomically(engine.run_programs, *arguments, False, programs)

    def _is_true_on_any_rank(self, flag: bool) -> bool:
        sharding = self._engine.sharding
        return sharding.is_true_on_any_rank(flag) if sharding else flag

    def _evaluate_model(
        self, evaluator: ModelEvaluator, substep: Substep, points: list[Array]
    ) -> None:
        loss = None
        with self._engine.report_errors(), self._guard_optimizer():
            if Op.HESSIAN_PRODUCT in substep.result_keys:
                tensors = evaluator.compute_hessian_product(points)
            else:
                needs_gradients = Op.GRADIENT_AT in substep.result_keys
                loss, tensors = evaluator.evaluate_model(points, needs_gradients)
        self._store_results(substep, loss, tensors)

    def _store_results(self, substep: Substep, loss: Any, tensors: Sequence[Array]) -> None:
        for op, key in substep.result_keys.items():
            if op is Op.LOSS_AT:
                self._registers.losses[key] = loss
            else:
                names = self._flattened.spec.names
                self._registers.tensors[key] = dict(zip(names, tensors, strict=True))

    @contextmanager
    def _guard_optimizer(self) -> Iterator[None]:
        """Raise if the closure changes what the earlier substeps have read."""
        engine, state = self._engine, self._state
        hyperparameters, version = engine.hyperparameters, state.version
        try:
            engine.is_in_closure = True
            yield
        finally:
            engine.is_in_closure = False
        if engine.hyperparameters is not hyperparameters or state.version is not version:
            raise Error("`closure` must not change the optimizer's arguments or state")
