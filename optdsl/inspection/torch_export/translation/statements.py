"""Translates blocks: branches, loops and `return`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import assert_never

from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.torch_export.code import Code, format_call
from optdsl.inspection.torch_export.translation import (
    assignments,
    calls,
    conditions,
    conversions,
    declarations,
)
from optdsl.inspection.torch_export.translation.scope import Loop, Scope, make_export_error
from optdsl.inspection.torch_export.values import join_values

type Block = Sequence[syntax.Statement]
type Variables = dict[str, Code]

_RESULT = "return"
"""The variable that a `return` under a tensor condition assigns. No rule can have this name."""


def translate_block(scope: Scope, body: Block, continuation: Block = ()) -> bool:
    """Return whether every path returns. `continuation` is what follows in the enclosing blocks."""
    for index, statement in enumerate(body):
        for comment in scope.function.comments.get(statement.span.start, ()):
            scope.add_line(comment)
        match statement:
            case syntax.Assign():
                assignments.translate_assignment(scope, statement)
            case syntax.CallStatement(call=call):
                assignments.assign_name(scope, "param", calls.translate_optimizer_call(scope, call))
            case syntax.If():
                rest = [*body[index + 1 :], *continuation] if _has_return(statement) else []
                if _translate_if(scope, statement, rest):
                    return True
            case syntax.Repeat() | syntax.For():
                _translate_loop(scope, statement)
            case syntax.Return():
                translate_return(scope, statement.value)
                return True
            case syntax.StateStatement():
                follows_state = index > 0 and isinstance(body[index - 1], syntax.StateStatement)
                declarations.translate_state(scope, statement, follows_state)
            case syntax.Input():
                declarations.translate_input(scope, statement)
            case syntax.Require():
                declarations.translate_require(scope, statement)
            case syntax.Metric():
                declarations.translate_metric(scope, statement)
            case syntax.Evaluate():
                declarations.translate_evaluate(scope, statement)
            case _:
                assert_never(statement)
    return False


def translate_return(scope: Scope, expression: syntax.Expression | None) -> None:
    """An optimizer returns the new `param`."""
    code = scope.translate(expression) if expression else scope.variables["param"]
    if not scope.mask_depth:
        add_return(scope, code)
    elif expression:
        assignments.assign_name(scope, _RESULT, code)


def add_return(scope: Scope, code: Code) -> None:
    scope.lines += [(scope.depth + depth, text) for depth, text in scope.write_backs]
    depth, text = scope.lines[-1] if scope.lines else (0, "")
    if depth == scope.depth and code.text == "param" and text.startswith("param = "):
        text = scope.lines.pop()[1].removeprefix("param = ")
        code = Code(f"({text})" if text.startswith("yield ") else text, code.value)
    scope.add_line(f"return {code}")
    is_runtime = scope.is_runtime_conditional or any(x for *_, x in scope.exits)
    scope.exits.append((code, dict(scope.variables), is_runtime))


def _has_return(statement: syntax.Statement) -> bool:
    return any(isinstance(node, syntax.Return) for node in walk.iter_nodes(statement))


def _join_variables(sides: Sequence[Variables], is_runtime_choice: bool) -> Variables:
    """A variable that only some sides have keeps its value there."""
    joined: Variables = {}
    for name in dict.fromkeys(name for side in sides for name in side):
        codes = [side[name] for side in sides if name in side]
        value = reduce(lambda a, b: join_values(a, b, is_runtime_choice), (x.value for x in codes))
        if name != "step" or len(codes) == len(sides):
            joined[name] = codes[0] if value is codes[0].value else Code(codes[0].text, value)
    return joined


def _translate_if(scope: Scope, statement: syntax.If, rest: Block) -> bool:
    """`rest` has the statements after it, if it contains a `return`."""
    if scope.mask_depth:
        _copy_masked_variables(scope, _list_assigned_names([statement]))
        # A `return` is an assignment here, so the later statements must move into the branches.
        statement = _append_to_branches(statement, rest) if rest else statement
    sides: list[Variables | None] = []
    is_runtime, otherwise = False, statement.otherwise
    for index, branch in enumerate(statement.branches):
        with scope.enter_condition(is_runtime) if index else nullcontext():
            condition = scope.translate(branch.condition)
        remaining = replace(statement, branches=statement.branches[index:])
        later_rest = () if scope.mask_depth else rest
        if conditions.is_elementwise(scope, condition, [remaining, *later_rest]):
            if index == 0:
                return _translate_masked_if(scope, condition, statement, later_rest)
            otherwise = (replace(remaining, span=branch.condition.span),)
            break
        is_runtime |= condition.value.is_runtime
        scope.add_line(f"{'elif' if index else 'if'} {condition}:")
        variables = scope.variables
        scope.variables = variables | conditions.restrict_variables(scope, branch.condition, True)
        sides.append(_translate_branch(scope, branch.body, later_rest, is_runtime))
        scope.variables = variables
        scope.variables = variables | conditions.restrict_variables(scope, branch.condition, False)
    if otherwise:
        scope.add_line("else:")
    sides.append(_translate_branch(scope, otherwise, later_rest, is_runtime))
    if open_sides := [side for side in sides if side is not None]:
        scope.variables = _join_variables(open_sides, is_runtime)
    return not open_sides or (scope.mask_depth > 0 and _has_return(statement))


def _translate_branch(scope: Scope, body: Block, rest: Block, is_runtime: bool) -> Variables | None:
    """Return the variables after an indented block, or None if it returns."""
    line_count = len(scope.lines)
    with scope.enter_condition(is_runtime, extra_depth=1):
        has_returned = translate_block(scope, body, rest)
        if body and all(text.startswith("#") for _, text in scope.lines[line_count:]):
            scope.add_line("pass")
    return None if has_returned and not scope.mask_depth else scope.variables


def _append_to_branches(statement: syntax.If, rest: Block) -> syntax.If:
    """A block's translation ends at its first `return`, so `rest` is added only where it runs."""
    branches = tuple(replace(x, body=(*x.body, *rest)) for x in statement.branches)
    return replace(statement, branches=branches, otherwise=(*statement.otherwise, *rest))


def _translate_masked_if(scope: Scope, condition: Code, statement: syntax.If, rest: Block) -> bool:
    """Compute both sides in temporaries, and select each element of the variables that differ."""
    has_return = _has_return(statement)
    statement = _append_to_branches(statement, rest)
    first, *others = statement.branches
    nested = (
        replace(statement, branches=tuple(others), span=others[0].condition.span)
        if others
        else None
    )
    scope.mask_depth += 1
    suffix = str(scope.mask_depth) * (scope.mask_depth > 1)
    condition = conversions.convert_to_boolean(condition)
    mask = Code(scope.names.get_temporary(f"mask{suffix}"), condition.value)
    scope.add_line(f"{mask.text} = {condition}")
    names = _list_assigned_names([statement])
    # Nested `return`s can copy `rest` exponentially often.
    scope.add_cost(20 * (len(rest) + scope.mask_depth), statement.span)
    variables, masked_names, sides = scope.variables, scope.masked_names, []
    for side, body in (("then", first.body), ("else", [nested] if nested else statement.otherwise)):
        scope.variables = dict(variables)
        scope.masked_names = {
            name: scope.names.get_temporary(f"{name.replace(_RESULT, 'result')}_{side}{suffix}")
            for name in names
        }
        with scope.enter_condition(is_runtime=True):
            translate_block(scope, body)
        sides.append(scope.variables)
    scope.mask_depth -= 1
    scope.variables, scope.masked_names = variables, masked_names
    end = max(node.span.end for node in walk.iter_nodes(statement))
    for name in names:
        if all(name in side for side in sides) and _is_live(scope, name, end, has_return):
            selected = conditions.select_elements(scope, mask, *(side[name] for side in sides))
            if name == _RESULT and not scope.mask_depth:
                add_return(scope, selected)
                return True
            assignments.assign_name(scope, name, selected)
    if has_return and not scope.mask_depth:
        if scope.definition.declaration.kind != "optimizer":
            raise make_export_error("a path has no `return`", statement.span)
        add_return(scope, scope.variables["param"])
    return has_return


def _is_live(scope: Scope, name: str, end: int, has_return: bool) -> bool:
    """Return whether the value that `name` has at the offset `end` can be read."""
    if name in (_RESULT, "param") or name in scope.state_targets:
        return True
    is_read = name == "grad" or scope.loops or scope.function.last_reads.get(name, 0) >= end
    return bool(is_read) and not has_return and name != "_"


def _list_assigned_names(roots: Iterable[syntax.Statement]) -> list[str]:
    """The result is last."""
    nodes = [node for root in roots for node in walk.iter_nodes(root)]
    names = [name.text for node in nodes for name in walk.list_assigned_names(node)]
    names += ["param" for node in nodes if isinstance(node, syntax.CallStatement)]
    names += [_RESULT for node in nodes if isinstance(node, syntax.Return) and node.value]
    return list(dict.fromkeys(names))


def _copy_masked_variables(scope: Scope, names: Iterable[str]) -> None:
    """A nested block may skip its assignments, so their temporaries need the earlier values."""
    for name in names:
        if (code := scope.variables.get(name)) and code.text != scope.masked_names[name]:
            assignments.assign_name(scope, name, code)


def _translate_loop(scope: Scope, statement: syntax.Repeat | syntax.For) -> None:
    """Translate the body until the values at its start describe all iterations."""
    if scope.mask_depth:
        _copy_masked_variables(scope, _list_assigned_names([statement]))
    if isinstance(statement, syntax.For):
        iterable = scope.translate(statement.iterable)
    else:
        count = conversions.convert_to_integer(scope.translate(statement.count))
        iterable = Code(format_call("range", count), count.value)
    depth = len(scope.loops)
    loop = Loop(scope.names.get_temporary("index" + str(depth + 1) * bool(depth)))
    scope.loops.append(loop)
    line_count, site_count, check_count = len(scope.lines), scope.site_count, len(scope.checks)
    variables: Mapping[str, Code] | None = None
    while variables != scope.variables:
        del scope.lines[line_count:], scope.checks[check_count:]
        variables, scope.site_count, loop.site = dict(scope.variables), site_count, None
        targets = ""
        if isinstance(statement, syntax.For):
            targets, remaining = assignments.unpack_targets(
                scope, statement.targets, iterable.value.item
            )
            with scope.enter_condition(is_runtime=False, extra_depth=1):
                for target, code in remaining:
                    assignments.assign_target(scope, target, code)
        _translate_branch(scope, statement.body, (), is_runtime=False)
        scope.variables = _join_variables([dict(variables), scope.variables], False)
    scope.loops.pop()
    header = f"for {targets or (loop.index_name if loop.is_indexed else '_')} in {iterable}:"
    if targets and loop.is_indexed:
        targets = f"({targets})" if ", " in targets else targets
        header = f"for {loop.index_name}, {targets} in enumerate({iterable}):"
    scope.lines.insert(line_count, (scope.depth, header))
