"""Translates calls of declarations. An inner optimizer is a `functools.partial`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from optdsl.compiler import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.inspection.torch_export.code import Code, Precedence, format_call, format_literal
from optdsl.inspection.torch_export.translation.scope import (
    PARAMETER,
    Function,
    Need,
    Program,
    Scope,
    make_export_error,
)
from optdsl.inspection.torch_export.values import Kind, Value, join_values

OPTIMIZER_NEEDS = Need.LABEL | Need.PARAM | Need.GRAD
"""All optimizers have the same leading arguments, so that a wrapper can call any of them."""
OMITTED = Value(Kind(0))
"""An argument that is None, so that its computed default applies."""


def pass_arguments(
    function: Function, arguments: Mapping[str, Value], is_complete: bool = True
) -> None:
    """Record that a call passes `arguments`, and if `is_complete` no others."""
    arguments = {name: value for name, value in arguments.items() if value is not OMITTED}
    for name, value in arguments.items():
        previous = function.arguments.get(name)
        function.arguments[name] = join_values(previous or value, value)
        function.is_stale |= function.arguments[name] != previous
    if is_complete:
        names = {parameter.name.text for parameter in function.definition.declaration.parameters}
        function.is_stale |= not names - arguments.keys() <= function.omitted
        function.omitted |= names - arguments.keys()


def update_function(program: Program, function: Function, is_unconditional: bool) -> None:
    """Translate `function` again if its callers have changed what is known of it."""
    function.is_stale |= is_unconditional and not function.is_unconditional
    function.is_unconditional |= is_unconditional
    if function.is_stale and not function.is_in_progress:
        program.translate_function(program, function)


def bind_optimizer(
    program: Program, definition: Definition, keywords: Mapping[str, Code], callee: str = ""
) -> Code:
    """`callee` replaces the name of the optimizer's function."""
    function = program.get_function(definition)
    pass_arguments(function, {name: code.value for name, code in keywords.items()})
    update_function(program, function, is_unconditional=False)
    arguments = format_keywords(program, keywords)
    text = format_call(
        "functools.partial", callee or program.names.get_function(definition), *arguments
    )
    return Code(text, Value(Kind.OPTIMIZER, optimizers=frozenset([definition])))


def translate_call(scope: Scope, call: syntax.Call, definition: Definition) -> Code:
    """Translate a call that runs `definition`."""
    function = scope.program.get_function(definition)
    arguments = _translate_arguments(scope, call, definition)
    pass_arguments(function, {name: code.value for name, code in arguments.items()})
    update_function(scope.program, function, scope.is_unconditional)
    texts = [
        f"{scope.names.get_variable(name)}={code}" if argument.keyword else str(code)
        for argument, (name, code) in zip(call.arguments, arguments.items(), strict=True)
    ]
    name = scope.names.get_function(definition)
    return _format_invocation(scope, call, name, function.needs, texts, function.result)


def translate_optimizer_value(
    scope: Scope, call: syntax.Call, definition: Definition | None
) -> Code:
    """Translate an optimizer that is passed on. Without `definition`, it is an inner optimizer."""
    keywords = _translate_arguments(scope, call, definition)
    if definition:
        return bind_optimizer(scope.program, definition, keywords)
    inner = scope.translate(call.function)
    for name, code in keywords.items():
        for owner in _find_owners(scope.program, inner.value, name):
            pass_arguments(owner, {name: code.value}, is_complete=False)
    overrides = format_keywords(scope.program, keywords)
    return (
        Code(format_call("override_arguments", inner, *overrides), inner.value)
        if keywords
        else inner
    )


def translate_optimizer_call(scope: Scope, call: syntax.Call) -> Code:
    """Translate a call statement. The result is the new value of `param`."""
    definition = scope.definition.module.resolve_name(call.function.text)
    variable = scope.variables.get(call.function.text)
    is_inner = variable and variable.value.can_be(Kind.OPTIMIZER) and not call.arguments
    if definition and definition.declaration.kind == "optimizer" and not is_inner:
        return translate_call(scope, call, definition)
    inner = translate_optimizer_value(scope, call, None)
    functions = _list_functions(scope.program, inner.value)
    for function in functions:
        update_function(scope.program, function, scope.is_unconditional and len(functions) == 1)
    needs = reduce(Need.__or__, (function.needs for function in functions), OPTIMIZER_NEEDS)
    for function in functions:
        function.needs |= needs & Need.YIELD
    return _format_invocation(scope, call, inner.text, needs, [], PARAMETER)


def translate_argument_access(scope: Scope, node: syntax.ArgumentAccess) -> Code:
    inner, name = scope.translate(node.optimizer), node.name.text
    values = []
    for owner in _find_owners(scope.program, inner.value, name):
        if name in owner.omitted and name not in owner.literal_defaults:
            reason = f"`{name}` has a computed default; pass a value to the inner optimizer"
            raise make_export_error(reason, node.span)
        values += [owner.arguments[name]] if name in owner.arguments else []
        values += [owner.literal_defaults[name]] if name in owner.omitted else []
    if not values:
        raise make_export_error(f"the inner optimizer has no argument `{name}`", node.span)
    text = format_call("get_argument", inner, format_literal(scope.names.get_variable(name)))
    return Code(text, replace(reduce(join_values, values), argument=None))


def _find_owners(program: Program, inner: Value, name: str) -> list[Function]:
    """Return the optimizers that can be the outermost one in `inner` with the argument `name`."""
    candidates, owners = _list_functions(program, inner), []
    for function in candidates:
        if any(x.name.text == name for x in function.definition.declaration.parameters):
            owners.append(function)
            continue
        for value in function.arguments.values():
            candidates.extend(x for x in _list_functions(program, value) if x not in candidates)
    return owners


def _list_functions(program: Program, value: Value) -> list[Function]:
    return [program.functions[x] for x in sorted(value.optimizers, key=program.names.get_function)]


def _translate_arguments(
    scope: Scope, call: syntax.Call, definition: Definition | None
) -> dict[str, Code]:
    parameters = definition.declaration.parameters if definition else ()
    return {
        (argument.keyword or parameters[index].name).text: scope.translate(argument.value)
        for index, argument in enumerate(call.arguments)
    }


def format_keywords(program: Program, keywords: Mapping[str, Code]) -> Iterable[str]:
    return (f"{program.names.get_variable(name)}={code}" for name, code in keywords.items())


def _format_invocation(
    scope: Scope, call: syntax.Call, callee: str, needs: Need, texts: Sequence[str], result: Value
) -> Code:
    """Format a call, with the leading arguments that `needs` stands for."""
    scope.needs |= needs
    leading = []
    if needs & (Need.LABEL | Need.SITE):
        label = scope.format_label(scope.function.call_labels[id(call)], "/")
        if scope.program.uses_context:
            sites = [scope.format_site()] if Need.SITE in needs else []
            leading.append(format_call("context.enter_call", label, *sites))
        else:
            leading.append(format_call("state.setdefault", label, "{}"))
    elif Need.CONTEXT in needs:
        leading.append("context")
    leading += [scope.variables[x.lower()].text for x in ("PARAM", "GRAD") if Need[x] in needs]
    text = format_call(callee, *leading, *texts)
    if Need.YIELD in needs:
        return Code(f"yield from {text}", result, Precedence.YIELD)
    return Code(text, result)
