"""Translates `state`, `input`, `require`, `metric` and `evaluate`."""

from dataclasses import replace

from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.torch_export.code import (
    Code,
    Precedence,
    escape_string,
    format_call,
    format_literal,
    join_items,
)
from optdsl.inspection.torch_export.intervals import UNBOUNDED
from optdsl.inspection.torch_export.translation import conditions, conversions
from optdsl.inspection.torch_export.translation.assignments import bind_name
from optdsl.inspection.torch_export.translation.scope import (
    PARAMETER,
    Line,
    Need,
    Scope,
    make_export_error,
)
from optdsl.inspection.torch_export.values import (
    PARAMETER_SHAPES,
    Kind,
    Shape,
    Value,
    broadcast_values,
    make_tensor,
)


def translate_state(scope: Scope, statement: syntax.StateStatement, follows_state: bool) -> None:
    """With `follows_state`, it joins the `if` that initializes the previous state."""
    name, initial = statement.name.text, scope.translate(statement.value)
    final = scope.program.state_values.get((scope.definition, name), initial.value)
    value = broadcast_values(initial.value.kind | final.kind, [initial.value, final])
    if value.shapes == PARAMETER_SHAPES:
        initial = conversions.expand_to_parameter(scope, initial)
        value = initial.value
    elif value.can_be(Kind.ARRAY):
        is_unexpanded = initial.value.is_scalar and not value.is_scalar
        is_unexpanded |= initial.value.is_unexpanded or final.is_unexpanded
        initial = conversions.convert_to_tensor(scope, initial)
        value = Value(Kind.TENSOR, value.shapes, True, is_unexpanded)
    else:
        value = Value(value.kind, is_runtime=True, bounds=UNBOUNDED)
    dictionary = "global_state" if statement.is_global else "state"
    scope.prologue.add(dictionary)
    scope.needs |= Need.LABEL
    if statement.is_global:
        scope.use_context()
    key = format_literal(scope.names.get_variable(name))
    target = f"{dictionary}[{key}]"
    previous_depth, previous_text = scope.lines[-1] if follows_state else (0, "")
    if scope.has_effects(statement.value):
        # Other parameters and states depend on it being evaluated in every step.
        scope.add_line(format_call(f"{dictionary}.setdefault", key, initial))
    else:
        if previous_depth <= scope.depth or not previous_text.startswith(dictionary):
            scope.add_line(f"if {key} not in {dictionary}:")
        scope.add_line(f"{target} = {initial}", extra_depth=1)
    if name in scope.function.local_state_names:
        variable = scope.names.get_variable(name)
        scope.add_line(f"{variable} = {target}")
        scope.write_backs += [(0, f"if {key} in {dictionary}:"), (1, f"{target} = {variable}")]
        target = variable
    scope.state_targets[name], scope.variables[name] = target, Code(target, value)


def translate_input(scope: Scope, statement: syntax.Input) -> None:
    name, context = scope.names.get_variable(statement.name.text), scope.use_context()
    scope.program.inputs[name] = statement.like_param
    kind = "tensor" if statement.like_param else "scalar"
    text = format_call(f"{context}.get_{kind}_input", format_literal(name))
    if statement.default:
        convert = (
            conversions.expand_to_parameter
            if statement.like_param
            else conversions.convert_to_tensor
        )
        default = convert(scope, scope.translate(statement.default))
        text += f" if {context}.has_input({format_literal(name)}) else {default}"
    value = PARAMETER if statement.like_param else make_tensor(Shape.SCALAR)
    scope.add_line(f"{bind_name(scope, statement.name.text, value)} = {text}")


def translate_require(scope: Scope, statement: syntax.Require) -> None:
    """A clause that reads only the constructor's arguments moves to `check_arguments`."""
    condition = statement.condition
    is_conjunction = isinstance(condition, syntax.Logical) and condition.operator == "and"
    for clause in walk.get_children(condition) if is_conjunction else [condition]:
        assert isinstance(clause, syntax.Expression)
        nodes = list(walk.iter_nodes(clause))
        names = list(dict.fromkeys(x.text for x in nodes if isinstance(x, syntax.Name)))
        variables, needs, scope.needs = scope.variables, scope.needs, Need(0)
        keys = {x: variables[x].value.argument for x in names if x in variables}
        test = scope.translate(clause)
        is_hoisted = scope.is_unconditional and all(keys.values()) and not scope.needs
        scope.needs |= needs
        if test.value.is_runtime and any(variables[x].value.is_runtime for x in keys):
            continue
        if is_hoisted and keys:
            scope.variables = {x: Code(str(key), variables[x].value) for x, key in keys.items()}
            scope.checks.append(_format_check(scope, statement, clause, list(keys), 1))
            scope.program.checked_arguments |= dict.fromkeys(map(str, keys.values()))
            scope.variables = variables
        else:
            scope.lines += _format_check(scope, statement, clause, list(keys), scope.depth)
        scope.variables |= conditions.restrict_variables(scope, clause, True)


def _format_check(
    scope: Scope, statement: syntax.Require, clause: syntax.Expression, names: list[str], depth: int
) -> tuple[Line, Line]:
    message = statement.message or f"`{' '.join(clause.span.text.split())}` does not hold"
    codes = [scope.variables[name] for name in names]
    fields = [f"{{{x.text}=}}" for x in codes if not x.value.can_be(Kind.ARRAY | Kind.OPTIMIZER)]
    escaped = escape_string(message).replace("{", "{{").replace("}", "}}")
    text = f'f"{escaped} ({join_items(fields)})"' if fields else format_literal(message)
    test = scope.translate(clause)
    failure = f"not {test.format_operand(Precedence.NOT)}"
    match clause:
        case syntax.Membership(negated=negated):
            failure = scope.translate(replace(clause, negated=not negated)).text
        case syntax.Unary(operator="not", operand=operand):
            failure = str(scope.translate(operand))
        case syntax.Comparison(rest=[syntax.ChainedOperand(operator="==" | "!=") as chained]):
            opposite = replace(chained, operator="!=" if chained.operator == "==" else "==")
            failure = scope.translate(replace(clause, rest=(opposite,))).text
    return (depth, f"if {failure}:"), (depth + 1, f"raise ValueError({text})")


def translate_metric(scope: Scope, statement: syntax.Metric) -> None:
    scope.program.features.add("metric")
    context, label = scope.use_context(Need.LABEL), scope.format_label(statement.name.text)
    value = conversions.convert_to_tensor(scope, scope.translate(statement.value))
    scope.add_line(f'if {context}.group["metrics"]:')
    scope.add_line(format_call(f"{context}.record_metric", label, value), extra_depth=1)


def translate_evaluate(scope: Scope, statement: syntax.Evaluate) -> None:
    """The lambda runs after the update, so it reads the final `param` and states."""
    scope.program.features.add("evaluate")
    names = {x.text for x in walk.iter_nodes(statement) if isinstance(x, syntax.Name)}
    assigned = scope.function.assignment_offsets.keys() - {"param", *scope.state_targets}
    defaults = [f"{x}={x}" for x in map(scope.names.get_variable, sorted(names & assigned))]
    variables = scope.variables
    scope.variables = variables | {"param": Code("param", PARAMETER)}
    for name in names & scope.state_targets.keys():
        value = scope.program.state_values.get((scope.definition, name), variables[name].value)
        scope.variables[name] = Code(scope.state_targets[name], value)
    function = f"lambda {join_items(['param', *defaults])}: {scope.translate(statement.value)}"
    scope.variables, context = variables, scope.use_context(Need.LABEL)
    text = format_call(f"{context}.set_evaluation", function, scope.format_site())
    conditions = [*scope.conditions, *(is_runtime for *_, is_runtime in scope.exits)]
    if not any(conditions):
        scope.add_line(text)
    elif all(conditions) and not defaults:
        # A run-time condition does not affect it.
        scope.first_lines.append((1, text))
    else:
        raise make_export_error("move it above all run-time conditions", statement.span)
