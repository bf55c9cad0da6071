"""Collects what a step needs besides gradients: the rule's inputs and its schedules' values."""

__lazy_modules__ = ["optdsl.runtime.facts.siblings"]

import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array, ArrayAdapter, is_real_scalar
from optdsl.backends.base import Backend, ParameterGroup
from optdsl.backends.registry import create_scalar_function
from optdsl.compiler import (
    PassOptions,
    build_requirement_program,
    list_declared_inputs,
    plan_model,
    report_failed_requirement,
)
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.nodes import Node, collect_ancestors
from optdsl.ir.ops import Op
from optdsl.runtime.facts.siblings import collect_sibling_tensors
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.schedules import (
    evaluate_schedule,
    get_step_count,
    guard_switch_points,
    remove_negative_rounding_error,
)
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import TracedValue, convert_to_float
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.step_errors import MessagePart, StepFailure
from optdsl.runtime.step_function import accepts_int_step
from optdsl.runtime.validation import describe_parameter, validate_matching_array
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves


class StepInputs:
    def __init__(
        self,
        parameters: Sequence[SpecializedParameter],
        groups: Sequence[ParameterGroup],
        adapter: ArrayAdapter,
        backend: Backend,
        is_traced: bool,
        is_evaluation: bool,
        is_lazy: bool,
    ) -> None:
        self._parameters, self._groups, self._adapter = parameters, groups, adapter
        self._is_traced, self._is_evaluation = is_traced, is_evaluation
        self._takes_lazy_scalars = is_traced or is_lazy or backend.array_libraries == ("mlx",)
        rules = () if is_evaluation else dict.fromkeys(p.lowered for p in parameters)
        self._is_tensor = {name: flag for rule in rules for name, flag in rule.inputs.items()}
        """For each input that the step needs, whether it is a tensor."""
        self.tensor_keys = {
            name: f"{Op.INPUT}:{name}" for name, is_tensor in self._is_tensor.items() if is_tensor
        }
        """The leaf key of each tensor input, by name."""
        self.reads_siblings = any(rule.siblings for rule in rules)
        parameters_by_index = {parameter.index: parameter for parameter in parameters}
        group_rows = [[parameters_by_index[index] for index in group.indices] for group in groups]
        self._group_rows = group_rows
        self._step_counters = [
            {key: label for row in rows for key, label in row.lowered.step_counters.items()}
            for rows in group_rows
        ]
        self._checked_parameters = list(map(_select_checked_parameters, group_rows))
        self.empty_scalars: list[dict[str, Any]] = [{} for _ in groups]
        self.is_empty = not self._is_tensor and not any(self._step_counters)
        checks = [check for rule in rules for check in rule.step_checks]
        checked_nodes = collect_ancestors(checks)
        self._checked_keys = {node.label for node in checked_nodes if node.op is Op.SCHEDULED}
        self.checks_read_arguments = any(node.op is Op.ARGUMENT for node in checked_nodes)
        """`check_traced_schedules` puts the value of an unscheduled argument into the trace."""
        self.has_converted_tensors = False
        """An input of the latest step did not have the dtype that the kernels read."""

    def collect_tensors(
        self, inputs: Mapping[str, Any], flattened: FlattenedTree, hyperparameters: Hyperparameters
    ) -> dict[str, list[Array]]:
        """Return the arrays of each tensor input by leaf key, in the order of the parameters."""
        siblings = {}
        if self.reads_siblings:
            siblings = collect_sibling_tensors(self._parameters, flattened, self._adapter)
        if not self.tensor_keys:
            return siblings
        inputs = self._validate_names(inputs, hyperparameters)
        self.has_converted_tensors = False
        return siblings | {
            key: self._list_tensors(name, inputs[name], flattened)
            for name, key in self.tensor_keys.items()
        }

    def collect_scalars(
        self, inputs: Mapping[str, Any], hyperparameters: Hyperparameters, state: OptimizerState
    ) -> list[dict[str, Any]]:
        """Return each group's scalar inputs and scheduled arguments, by leaf key."""
        if self.is_empty and not inputs:
            return self.empty_scalars
        inputs = self._validate_names(inputs, hyperparameters)
        scalars = {
            f"{Op.INPUT}:{name}": self.convert_scalar(inputs[name], f"the input `{name}`")
            for name, is_tensor in self._is_tensor.items()
            if not is_tensor
        }
        value_cache: dict[object, Any] = {}
        # On a GPU, reading a schedule's value would wait for the whole backward pass.
        with nullcontext() if self._is_traced else self._adapter.use_host():
            return [
                scalars | self._evaluate_schedules(index, hyperparameters, state, value_cache)
                for index in range(len(self._groups))
            ]

    def check_traced_schedules(
        self, scalars: list[dict[str, Any]], hyperparameters: Hyperparameters, step: Array
    ) -> StepFailure:
        """Return, as MLX operations, the checks that `collect_scalars` makes of an eager step."""
        xp, tests = self._adapter.module, {}
        groups = zip(
            self._groups, scalars, self._step_counters, self._checked_parameters, strict=True
        )
        for group, group_scalars, keys, parameters in groups:
            values = {key: xp.asarray(group_scalars[f"{Op.SCHEDULED}:{key}"]) for key in keys}
            schedules = hyperparameters.get_values(group.globs)
            for key, value in values.items():
                tests[f"the schedule of `{key}` returned NaN", id(schedules[key])] = xp.isnan(value)
            arguments = hyperparameters.get_numeric_values(group.globs)
            for parameter in parameters:
                for check in parameter.lowered.step_checks:
                    program = build_requirement_program(
                        check, parameter.spec.add_layer_values(arguments), parameter.spec.shape
                    )
                    (plan,) = plan_model((program,), PassOptions(float32_scalars=True))
                    has_failed = create_scalar_function(plan, {}, "mlx")(step, values)
                    tests[_describe_requirement(check), len(tests)] = xp.asarray(has_failed) != 0
        # Elementwise operations, unlike a reduction, fuse with those of the schedules.
        status = xp.array(0, xp.int32)
        for number, test in reversed(list(enumerate(tests.values(), 1))):
            status = xp.where(test, number, status)
        reasons = ["", *(f" was skipped, because {reason}" for reason, _ in tests)]
        message = [
            MessagePart(["update "]),
            MessagePart([], step + 1),
            MessagePart(reasons, status),
        ]
        return StepFailure(status != 0, message)

    def _validate_names(
        self, inputs: Mapping[str, Any], hyperparameters: Hyperparameters
    ) -> Mapping[str, Any]:
        """Return `inputs` under normalized names. Raises for an unknown or a missing one."""
        expected_names = self._is_tensor.keys()
        if inputs.keys() == expected_names:
            return inputs
        inputs = {unicodedata.normalize("NFKC", name): value for name, value in inputs.items()}
        rule_name = hyperparameters.name
        # An input of a branch that these hyperparameters make dead is not an error.
        if extra_names := inputs.keys() - expected_names:
            declared_names = list_declared_inputs(list(hyperparameters.definitions.values()))
            for name in extra_names - declared_names:
                message = f"`{rule_name}` has no input `{name}`"
                raise make_unknown_name_error(message, name, declared_names)
        for name in expected_names - inputs.keys():
            raise Error(f"`{rule_name}` needs the input `{name}`, as in update(..., {name}=...)")
        return inputs

    def convert_scalar(self, value: Any, description: str) -> Any:
        adapter = get_adapter(value)
        if (
            self._takes_lazy_scalars
            and adapter
            and not adapter.is_mutable
            and is_real_scalar(value)
        ):
            # It may be lazy, or part of a trace.
            return value.reshape(())
        return convert_to_float(value, description)

    def _list_tensors(self, name: str, tree: Any, flattened: FlattenedTree) -> list[Array]:
        input_leaves = pair_leaves(tree, flattened.model, f"input `{name}`")
        tensors_by_name = dict(zip(input_leaves.spec.names, input_leaves.gradients, strict=True))
        tensors: list[Array] = [None] * len(flattened.parameters)
        for parameter in self._parameters:
            if name not in parameter.lowered.inputs:
                continue
            spec, array = parameter.spec, flattened.parameters[parameter.index]
            description = f"the input `{name}` of {describe_parameter(spec.name)}"
            if (tensor := tensors_by_name.get(spec.name)) is None:
                raise Error(f"{description} is missing")
            expected_dtype = spec.input_dtype or spec.compute_dtype
            if validate_matching_array(tensor, array, self._adapter, description) != expected_dtype:
                tensor = self._adapter.copy_array(tensor, self._adapter.get_dtype(expected_dtype))
                self.has_converted_tensors = True
            tensors[parameter.index] = tensor
        return tensors

    def _evaluate_schedules(
        self,
        group_index: int,
        hyperparameters: Hyperparameters,
        state: OptimizerState,
        value_cache: dict[object, Any],
    ) -> dict[str, Any]:
        """`value_cache` lets the groups of one step share a call of each schedule."""
        globs = self._groups[group_index].globs
        arguments: dict[str, Any] = hyperparameters.get_values(globs)
        values = {}
        for key, counter_label in self._step_counters[group_index].items():
            schedule = arguments[key]
            assert callable(schedule)
            if (cache_key := (id(schedule), counter_label)) not in value_cache:
                step = get_step_count(state, counter_label)
                if self._is_evaluation:
                    # The weights came from the latest update's value, not from the next one's.
                    step = self._adapter.module.maximum(step - 1, 0)
                value_cache[cache_key] = evaluate_schedule(schedule, key, step, self._is_traced)
            values[key] = value_cache[cache_key]
            if key in self._checked_keys and not accepts_int_step(schedule):
                values[key] = remove_negative_rounding_error(values[key])
        for key in (key for key in values if isinstance(arguments[key], TracedValue)):
            numbers = hyperparameters.get_numeric_values(globs)
            values[key] = guard_switch_points(key, values, numbers, self._group_rows[group_index])
        for parameter in () if self._is_traced else self._checked_parameters[group_index]:
            lowered, spec, step_values = parameter.lowered, parameter.spec, arguments | values
            if not lowered.check_guards(
                lowered.step_checks, spec.add_layer_values(step_values), spec.shape
            ):
                invocation = hyperparameters.resolve_group(globs).invocation
                report_failed_requirement(invocation, step_values, spec)
        return {f"{Op.SCHEDULED}:{key}": value for key, value in values.items()}


def _describe_requirement(check: Node) -> str:
    keys = [f"`{node.label}`" for node in collect_ancestors([check]) if node.op is Op.SCHEDULED]
    requirement = (
        f"`{' '.join(check.span.text.split())}` at {check.span}" if check.span else "a `require`"
    )
    return f"the schedule of {' or '.join(keys)} fails {requirement}"


def _select_checked_parameters(
    parameters: Sequence[SpecializedParameter],
) -> list[SpecializedParameter]:
    """Return one parameter for each outcome that the requirements on schedules could have."""
    distinct = {}
    for parameter in parameters:
        if checks := parameter.lowered.step_checks:
            ops, spec = {node.op for node in collect_ancestors(checks)}, parameter.spec
            shape = spec.shape if Op.LENGTH in ops else ()
            distinct[parameter.lowered, shape, Op.LAYER in ops and spec.layer_index] = parameter
    return list(distinct.values())
