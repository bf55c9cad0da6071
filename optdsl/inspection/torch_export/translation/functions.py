"""Translates declarations to functions, until what is known of their values stops changing."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import reduce

from optdsl.compiler import Definition, list_rule_arguments
from optdsl.diagnostics.source import Span
from optdsl.frontend.syntax import ast as syntax
from optdsl.inspection.torch_export.code import Code, format_call, format_literal
from optdsl.inspection.torch_export.translation.assignments import bind_name
from optdsl.inspection.torch_export.translation.calls import OPTIMIZER_NEEDS
from optdsl.inspection.torch_export.translation.expressions import translate_expression
from optdsl.inspection.torch_export.translation.scope import (
    PARAMETER,
    Function,
    Line,
    Need,
    Program,
    Scope,
    make_export_error,
)
from optdsl.inspection.torch_export.translation.statements import translate_block, translate_return
from optdsl.inspection.torch_export.values import (
    NUMBER,
    Value,
    generalize_value,
    join_values,
)

_MAX_ATTEMPTS = 32


def translate_program[T](
    roots: Sequence[Definition],
    translate_entry: Callable[[Program], T],
    unexpanded_spans: Container[Span] = (),
) -> tuple[Program, T]:
    """Translate all that `translate_entry` calls, and also return its result.

    As in lowering, a state is read before its shape is known, so each attempt starts with the
    states of the one before.
    """
    program = Program(roots, unexpanded_spans, translate_expression, _translate_function)
    for _ in range(_MAX_ATTEMPTS):
        program.functions, program.next_state_values, program.checked_arguments = {}, {}, {}
        snapshot = None
        while snapshot != (snapshot := _take_snapshot(program)):
            for function in program.functions.values():
                function.is_stale = True
            entry = translate_entry(program)
        if program.next_state_values == program.state_values:
            for error in (x for function in program.functions.values() for x in function.errors):
                raise error
            return program, entry
        program.state_values = program.next_state_values
    reason = "the shapes of its states do not converge; initialize them with tensors"
    raise make_export_error(reason, roots[0].declaration.name.span)


def _take_snapshot(program: Program) -> object:
    functions = program.functions.values()
    summaries = [(x.lines, x.needs, x.result, dict(x.arguments), x.is_stale) for x in functions]
    return summaries, program.uses_context, len(program.features)


def _translate_function(program: Program, function: Function) -> None:
    declaration, scope = function.definition.declaration, Scope(program, function)
    function.is_stale, function.is_in_progress = False, True
    scope.variables = {name: Code(name, PARAMETER) for name in ("param", "grad")}
    parameters = _translate_parameters(scope)
    if not translate_block(scope, declaration.body) and declaration.kind == "optimizer":
        translate_return(scope, None)
    if function.definition is program.root and program.features & {"uniform", "normal"}:
        scope.prologue.add("step")
    if declaration.kind == "optimizer":
        if Need.YIELD in function.needs & ~scope.needs:
            scope.lines.insert(0, (1, "yield from ()  # Its wrapper calls it as a generator."))
        scope.needs |= OPTIMIZER_NEEDS | function.needs & Need.YIELD
    leading = [name.lower() for name in ("PARAM", "GRAD") if Need[name] in scope.needs]
    if scope.needs & (Need.CONTEXT | Need.LABEL):
        leading.insert(0, "context" if program.uses_context else "state")
    header = format_call(
        f"def {scope.names.get_function(function.definition)}", *leading, *parameters
    )
    function.lines = [(0, f"{header}:"), *_format_prologue(scope), *scope.lines]
    function.needs, function.checks, function.errors = scope.needs, scope.checks, scope.errors
    _record_exits(scope)
    function.is_in_progress = False


def _translate_parameters(scope: Scope) -> list[str]:
    """A default that is not a literal is computed in the body, where it can read the others."""
    function, texts = scope.function, list[str]()
    literals = {x.name: x for x in list_rule_arguments(scope.definition)}
    has_default = False
    for parameter in scope.definition.declaration.parameters:
        name = parameter.name.text
        text, value = scope.names.get_variable(name), function.arguments.get(name)
        has_default |= parameter.default is not None
        is_literal = name in function.literal_defaults
        if parameter.default:
            default = scope.translate(parameter.default)
            if not is_literal:
                scope.add_line(f"if {text} is None:")
                scope.add_line(f"{text} = {default}", extra_depth=1)
            if name in function.overridable:
                default = replace(default, value=generalize_value(default.value))
            if name in function.omitted:
                value = join_values(value or default.value, default.value)
        bind_name(scope, name, value or NUMBER)
        if is_literal:
            text += "=" + format_literal(
                literals[name].literal_default, literals[name].default_source
            )
        texts.append(text + "=None" * (has_default and not is_literal))
    return texts


def _format_prologue(scope: Scope) -> list[Line]:
    texts = []
    if scope.program.uses_context and scope.prologue & {"state", "step"}:
        texts.append("state = context.state")
    if scope.prologue & {"global_state", "global_step"}:
        texts.append("global_state = context.load_global_state()")
    for prefix in ("", "global_"):
        if f"{prefix}step" in scope.prologue:
            variable = f"{prefix}step = " * (f"{prefix}step" in scope.function.last_reads)
            texts.append(f'{variable}{prefix}state["step"] = {prefix}state.get("step", 0) + 1')
    return [(1, text) for text in texts] + scope.first_lines


def _record_exits(scope: Scope) -> None:
    """Record the function's result, and its states' values for the next attempt."""

    def join_exits(values: list[tuple[Value, bool]]) -> Value:
        return reduce(lambda a, b: (join_values(a[0], b[0], a[1]), b[1]), values)[0]

    if not scope.exits:
        declaration: syntax.Declaration = scope.definition.declaration
        raise make_export_error("it has no `return`", declaration.name.span)
    result = join_exits([(code.value, is_runtime) for code, _, is_runtime in scope.exits])
    is_optimizer = scope.definition.declaration.kind == "optimizer"
    scope.function.result = PARAMETER if is_optimizer else replace(result, argument=None)
    for name in scope.state_targets:
        values = [(x[name].value, is_runtime) for _, x, is_runtime in scope.exits if name in x]
        value = join_exits(values)
        final = Value(value.kind, value.shapes, is_runtime=True, is_unexpanded=value.is_unexpanded)
        scope.program.next_state_values[scope.definition, name] = final
