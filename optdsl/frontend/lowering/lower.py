"""The entry points of lowering."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering import lists
from optdsl.frontend.lowering.context import CallFrame, LoweringContext
from optdsl.frontend.lowering.expressions import lower_expression
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.request import (
    Invocation,
    LoweredRule,
    NumericArgument,
    ParameterSpec,
)
from optdsl.frontend.lowering.state_table import PARAM
from optdsl.frontend.lowering.statements import inline_call
from optdsl.frontend.lowering.tensors.index_checks import add_index_checks
from optdsl.frontend.lowering.values import Closure, FatalLoweringError, LoweringError, Value
from optdsl.frontend.nested_lists import ListArgument
from optdsl.ir.nodes import Node, Output, Program, collect_ancestors
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import DType, Shape, Type

_PLACEHOLDER_PARAMETER = ParameterSpec("weight", (4, 3))
_MAX_ATTEMPTS = 16

type _ContextHook = Callable[[LoweringContext], None] | None


def lower_rule(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    parameter_spec: ParameterSpec,
    known_binding_time: BindingTime = BindingTime.ATTRIBUTE,
    prepare_context: _ContextHook = None,
) -> LoweredRule:
    """Lower `invocation` for one parameter, or raise `RuleError`.

    `argument_values` holds the values of the numeric arguments, including the scheduled ones if
    `known_binding_time` is `BindingTime.SCHEDULED`. `prepare_context` may instrument each attempt.
    """
    context, results, _ = _lower_to_fixed_point(
        invocation, argument_values, parameter_spec, known_binding_time, prepare_context
    )
    if context.diagnostics:
        raise RuleError(_annotate_diagnostics(context))
    graph, state_table = context.graph, context.state_table
    outputs = state_table.build_outputs()
    state_outputs = [output for output in outputs if output.target.op in (Op.STATE, Op.COUNT)]
    program = Program(
        name=invocation.definition.declaration.name.text,
        compute_dtype=parameter_spec.compute_dtype,
        example_shape=parameter_spec.shape,
        body=tuple(graph.nodes),
        outputs=tuple(state_outputs + results if results else outputs),
        names=graph.names,
        state_nodes=tuple(output.target for output in state_outputs),
    )
    pinned_keys = {context.update_counter.key, *state_table.pinned_keys}
    step_counters = context.read_schedule_counters | context.step_counters
    pinned_keys |= {f"{Op.COUNT}:{label}" for label in step_counters.values()}
    evaluation_program = None
    if context.evaluation_value:
        body = collect_ancestors([context.evaluation_value])
        pinned_keys |= {node.key for node in body if node.op in (Op.STATE, Op.COUNT)}
        target = _make_result_leaf(graph.shape, parameter_spec.dtype)
        output = Output(target, context.evaluation_value)
        evaluation_program = replace(program, body=tuple(body), outputs=(output,))
        evaluation_program, _ = add_index_checks(graph, evaluation_program, outputs)
    program, index_checks = add_index_checks(
        graph, replace(program, pinned_keys=frozenset(pinned_keys)), outputs
    )
    return LoweredRule(
        program=program,
        index_checks=index_checks,
        evaluation_program=evaluation_program,
        guards=graph.guards,
        glob_matches=context.glob_matches,
        siblings=context.siblings,
        step_checks=tuple(context.step_checks),
        step_counters=step_counters,
        inputs={name: leaf.is_tensor for name, leaf in context.inputs.items()},
        param_values=frozenset(state_table.param_values),
        assignments=tuple(context.assignments),
        calls=tuple(context.calls),
    )


def validate_by_lowering(
    invocation: Invocation, argument_values: Mapping[str, float], parameter_spec: ParameterSpec
) -> tuple[list[Diagnostic], int]:
    """Return the diagnostics that `lower_rule` would raise, and the inlined size in expressions."""
    context, _, total_size = _lower_to_fixed_point(
        invocation, argument_values, parameter_spec, BindingTime.ATTRIBUTE
    )
    return _annotate_diagnostics(context), total_size


def check_arguments(invocation: Invocation, argument_values: Mapping[str, float]) -> None:
    """Raise `RuleError` for arguments that are invalid for every parameter.

    Checking ends at the first static decision that depends on a parameter attribute.
    """
    context, _ = _lower_once(
        invocation, argument_values, _PLACEHOLDER_PARAMETER, BindingTime.ARGUMENT, {}
    )
    codes = (Code.REQUIRE_FAILED, Code.BAD_ARGUMENTS, Code.BAD_COUNT, Code.NOT_STATIC)
    if errors := [diagnostic for diagnostic in context.diagnostics if diagnostic.code in codes]:
        raise RuleError(errors)


def evaluate_defaults(
    invocation: Invocation, argument_values: Mapping[str, float]
) -> dict[str, float | str | ListArgument]:
    """Return the values of the defaults that depend on nothing except other arguments."""
    graph = GraphBuilder(_PLACEHOLDER_PARAMETER, argument_values, BindingTime.ARGUMENT)
    context = LoweringContext(graph, "def", {}, inline_call)
    frame = CallFrame(invocation.definition, "", None, 0, context.update_counter)
    arguments = _make_closure(graph, invocation).arguments
    context.frames.append(frame)
    defaults: dict[str, float | str | ListArgument] = {}
    for parameter in invocation.definition.declaration.parameters:
        name = parameter.name.text
        if name in arguments:
            frame.variables[name] = arguments[name]
        elif parameter.default:
            with suppress(FatalLoweringError), context.recover_from_errors():
                value = frame.variables[name] = lower_expression(context, parameter.default)
                if evaluated := lists.evaluate_list(graph, (value,)):
                    defaults[name] = evaluated[0]
    return defaults


def _lower_to_fixed_point(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    parameter_spec: ParameterSpec,
    known_binding_time: BindingTime,
    prepare_context: _ContextHook = None,
) -> tuple[LoweringContext, list[Output], int]:
    """Repeat lowering until the state shapes converge. Also return the size of all attempts."""
    state_shapes: Mapping[str, Shape | None] = {}
    total_size = 0
    for _ in range(_MAX_ATTEMPTS):
        context, results = _lower_once(
            invocation,
            argument_values,
            parameter_spec,
            known_binding_time,
            state_shapes,
            prepare_context,
        )
        total_size += context.inlined_size
        is_too_large = context.inlined_size > limits.MAX_INLINED_SIZE
        if is_too_large or not context.state_table.has_widened_shape:
            return context, results, total_size
        if total_size > limits.MAX_INLINED_SIZE:
            break
        state_shapes = context.state_table.shapes
    message = "shape inference does not converge: a shape propagates through too many states"
    fix = "initialize the states with tensors, as in `state x = 0 * param`"
    span = invocation.definition.declaration.name.span
    raise RuleError([Diagnostic(Code.LIMIT, message, span, fix)])


def _lower_once(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    parameter_spec: ParameterSpec,
    known_binding_time: BindingTime,
    state_shapes: Mapping[str, Shape | None],
    prepare_context: _ContextHook = None,
) -> tuple[LoweringContext, list[Output]]:
    """Return the context of one attempt, and the output for the rule's return value, if any."""
    declaration = invocation.definition.declaration
    graph = GraphBuilder(parameter_spec, argument_values, known_binding_time)
    context = LoweringContext(graph, declaration.kind, state_shapes, inline_call)
    if prepare_context:
        prepare_context(context)
    closure = _make_closure(graph, invocation)
    implicit_arguments: dict[str, Value] = {}
    if declaration.kind in ("optimizer", "transform"):
        grad = Node(Op.GRAD, (), Type(graph.shape), storage=parameter_spec.grad_dtype)
        implicit_arguments["grad"] = graph.add_node(grad)
        graph.names[grad] = "grad"
    if declaration.kind == "transform":
        implicit_arguments[declaration.parameters[0].name.text] = implicit_arguments["grad"]
    if declaration.kind == "schedule":
        # The first argument of a schedule that is called from Python is its only input.
        step = graph.add_node(Node(Op.INPUT, label="t"))
        implicit_arguments[declaration.parameters[0].name.text] = step
    graph.names[context.state_table.leaves[PARAM]] = PARAM
    closure = replace(closure, arguments={**closure.arguments, **implicit_arguments})
    with suppress(FatalLoweringError), context.recover_from_errors():
        try:
            value = inline_call(context, closure, "", None)
        except RecursionError:
            # The nesting limit fits in Python's stack only if the caller has left most of it free.
            message = "after inlining, this nests too deeply for Python's recursion limit"
            context.raise_fatal_error(Code.LIMIT, message, declaration.name.span)
        if value is not None:
            return context, [_make_result_output(context, value, declaration.name.span)]
    return context, []


def _make_result_output(context: LoweringContext, value: Value, span: Span) -> Output:
    graph, spec = context.graph, context.graph.parameter_spec
    if context.kind != "schedule":
        dtype = spec.grad_dtype if context.kind == "transform" else spec.dtype
        node = graph.broadcast_to_parameter(value, "the parameter", span)
        return Output(_make_result_leaf(graph.shape, dtype), node)
    node = graph.convert_to_real(value, span)
    if node.is_tensor:
        raise LoweringError(Code.WRONG_KIND, "a schedule must return a scalar, not a tensor", span)
    return Output(_make_result_leaf(None, spec.compute_dtype), node)


def _make_result_leaf(shape: Shape | None, dtype: DType) -> Node:
    return Node(Op.RESULT, type=Type(shape), storage=dtype)


def _make_closure(graph: GraphBuilder, invocation: Invocation, key_prefix: str = "") -> Closure:
    arguments: dict[str, Value] = {}
    scheduled_keys = []
    for name, argument in invocation.arguments:
        match argument:
            case NumericArgument(key=key):
                op = Op.SCHEDULED if argument.is_scheduled else Op.ARGUMENT
                arguments[name] = graph.add_node(Node(op, label=key))
                if argument.is_step_invariant:
                    graph.step_invariant_keys.add(key)
                if argument.is_scheduled:
                    scheduled_keys.append(key)
            case Invocation():
                arguments[name] = _make_closure(graph, argument, f"{key_prefix}{name}.")
            case tuple():
                arguments[name] = lists.lower_list_argument(graph, argument)
            case str():
                arguments[name] = argument
    return Closure(invocation.definition, arguments, tuple(scheduled_keys), key_prefix)


def _annotate_diagnostics(context: LoweringContext) -> list[Diagnostic]:
    spec = context.graph.parameter_spec
    return [_append_parameter_name(spec, diagnostic) for diagnostic in context.diagnostics]


def _append_parameter_name(spec: ParameterSpec, diagnostic: Diagnostic) -> Diagnostic:
    """Name the parameter in a diagnostic that other parameters might not trigger."""
    if diagnostic.code < Code.SHAPE_MISMATCH or not spec.name:
        return diagnostic
    shape_suffix = "" if str(spec.shape) in diagnostic.message else f" of shape {spec.shape}"
    message = f"{diagnostic.message}, for parameter `{spec.name}`{shape_suffix}"
    return replace(diagnostic, message=message)
