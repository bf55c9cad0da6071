"""Checks declarations for the errors that do not depend on arguments or shapes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import assert_never

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.builtins import FUNCTIONS, RESERVED
from optdsl.frontend.semantic.callees import CalleeTable
from optdsl.frontend.semantic.declaration_rules import DECLARATION_RULES, OPTION_NAMES
from optdsl.frontend.semantic.expression_checker import ExpressionChecker, NameBinding
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.walk import find_calls, list_assigned_names

_UPDATE_ARGUMENTS = ("self", "model", "gradients", "parameters", "grads", "params", "closure")
_KEYWORDS = {
    syntax.StateStatement: "state",
    syntax.Input: "input",
    syntax.Evaluate: "evaluate",
    syntax.Metric: "metric",
}


def check_declarations(
    declarations: Sequence[syntax.Declaration], callees: CalleeTable, collector: DiagnosticCollector
) -> None:
    """Add the errors in one file's declarations to `collector`."""
    for declaration in declarations:
        _DeclarationChecker(declaration, callees, collector).check_declaration()
    check_recursion(declarations, collector)


class _DeclarationChecker:
    def __init__(
        self, declaration: syntax.Declaration, callees: CalleeTable, collector: DiagnosticCollector
    ) -> None:
        self.declaration = declaration
        self.rules = DECLARATION_RULES[declaration.kind]
        self.collector = collector
        self.expression_checker = ExpressionChecker(declaration, callees, collector)
        self.scope = self.expression_checker.scope
        self.has_return = False

    def check_declaration(self) -> None:
        name = self.declaration.name
        self._check_not_reserved(name, "a declaration")
        for parameter in self.declaration.parameters:
            self._check_parameter(parameter)
        if self.rules.first_argument and not self.declaration.parameters:
            message = (
                f"{self.rules.description} needs a first argument: {self.rules.first_argument}"
            )
            fix = f"write `{name.text}({'t' if self.declaration.kind == 'schedule' else 'g'})`"
            self.collector.add_error(Code.NO_FIRST_ARGUMENT, message, self.declaration.span, fix)
        self._check_block(self.declaration.body, in_loop=False)
        if self.rules.returns_value and not self.has_return:
            message, fix = f"`{name.text}` never returns a value", "end it with `return ...`"
            self.collector.add_error(Code.BAD_RETURN, message, name.span, fix)

    def _check_parameter(self, parameter: syntax.Parameter) -> None:
        name = parameter.name
        if parameter.default:
            self.expression_checker.check_expression(parameter.default, "default")
        if self.rules.takes_options and name.text in OPTION_NAMES:
            message = f"`{name.text}` is an option of every rule, so it cannot name an argument"
            fix = "call it `lr`" if name.text == "learning_rate" else "choose another name"
            self.collector.add_error(Code.RESERVED_NAME, message, name.span, fix)
        self._declare_name(NameBinding("argument", name))

    def _check_not_reserved(self, name: syntax.Name, description: str) -> bool:
        if name.text not in (*RESERVED, "_"):
            return True
        message = f"`{name.text}` is reserved, so it cannot name {description}"
        fix = "choose another name"
        if description == "an argument" and name.text in self.rules.visible_names:
            fix = f"remove it: {self.rules.description} can always read `{name.text}`"
        self.collector.add_error(Code.RESERVED_NAME, message, name.span, fix)
        self.expression_checker.reported_names.add(name.text)
        return False

    def _declare_name(self, binding: NameBinding) -> None:
        name, previous = binding.name, self.scope.get(binding.name.text)
        if not self._check_not_reserved(name, _add_article(binding.role)):
            return
        if previous and previous.role != "value":
            message = f"`{name.text}` is already {_add_article(previous.role)}"
            note = Note("it is declared here", previous.name.span)
            self.collector.add_error(Code.DUPLICATE, message, name.span, "rename one of them", note)
        self.scope[name.text] = binding

    def _check_block(self, body: Sequence[syntax.Statement], in_loop: bool) -> bool:
        """Check the statements, and return whether every path through them returns."""
        return_indexes = [
            index
            for index, statement in enumerate(body)
            if self._check_statement(statement, in_loop)
        ]
        if return_indexes and return_indexes[0] + 1 < len(body):
            note = Note("every path through this returns", body[return_indexes[0]].span)
            span = body[return_indexes[0] + 1].span
            self.collector.add_error(Code.UNREACHABLE, "this can never run", span, None, note)
        return bool(return_indexes)

    def _check_statement(self, node: syntax.Statement, in_loop: bool) -> bool:
        """Check the statement, and return whether every path through it returns."""
        match node:
            case syntax.Assign():
                self._check_assignment(node)
            case syntax.StateStatement():
                self._check_statement_allowed(node, in_loop)
                self.expression_checker.check_expression(node.value)
                self._declare_name(NameBinding("state", node.name))
            case syntax.Input():
                self._check_statement_allowed(node, in_loop)
                if node.default:
                    self.expression_checker.check_expression(node.default, "input")
                self._declare_name(NameBinding("input", node.name))
                if node.name.text in _UPDATE_ARGUMENTS:
                    message = f"`{node.name.text}` is an argument of the methods that take inputs"
                    fix = "choose another name"
                    self.collector.add_error(Code.RESERVED_NAME, message, node.name.span, fix)
            case syntax.Evaluate():
                self._check_statement_allowed(node, in_loop)
                self.expression_checker.check_expression(node.value, "evaluate")
            case syntax.Metric():
                self._check_statement_allowed(node, in_loop)
                self.expression_checker.check_expression(node.value, "metric")
            case syntax.Require():
                self.expression_checker.check_expression(node.condition, "require")
            case syntax.CallStatement():
                self.expression_checker.check_call_statement(node.call)
            case syntax.Repeat():
                self.expression_checker.check_expression(node.count)
                self._check_block(node.body, in_loop=True)
            case syntax.For():
                self._check_assignment(node)
                self._check_block(node.body, in_loop=True)
            case syntax.If():
                return self._check_if(node, in_loop)
            case syntax.Return():
                self._check_return(node, in_loop)
                return True
            case _:
                assert_never(node)
        return False

    def _check_assignment(self, node: syntax.Assign | syntax.For) -> None:
        seen = set()
        names = list_assigned_names(node)
        for target, full_target in zip(names, node.targets, strict=True):
            if target.text in RESERVED and target.text not in self.rules.assignable_names:
                self._report_read_only(target)
            elif isinstance(full_target, syntax.Subscript):
                self.expression_checker.check_expression(full_target, "target")
            elif target.text in seen and target.text != "_":
                self.collector.add_error(
                    Code.DUPLICATE, f"`{target.text}` is assigned twice", target.span
                )
            seen.add(target.text)
        if isinstance(node, syntax.For):
            self.expression_checker.check_expression(node.iterable)
        else:
            self.expression_checker.check_expression(node.value, result_count=len(names))
        for target in names:
            if target.text not in (*RESERVED, "_"):
                self.scope.setdefault(target.text, NameBinding("value", target))

    def _report_read_only(self, target: syntax.Name) -> None:
        message = f"{self.rules.description} cannot assign `{target.text}`"
        fix = "`return` the new value"
        if target.text == "step":
            message = "`step` cannot be assigned"
            fix = "it is incremented automatically; choose another name"
        self.collector.add_error(Code.READ_ONLY, message, target.span, fix)
        self.expression_checker.reported_names.add(target.text)

    def _check_statement_allowed(
        self,
        node: syntax.StateStatement | syntax.Input | syntax.Evaluate | syntax.Metric,
        in_loop: bool,
    ) -> None:
        if not self.rules.is_stateful:
            message = f"{self.rules.description} cannot contain `{_KEYWORDS[type(node)]}`"
            fix = "only an optimizer or a transform can"
        elif in_loop and isinstance(node, syntax.StateStatement):
            message = "`state` is not allowed in a loop"
            fix = "declare it before the loop, or call a transform for one state per iteration"
        else:
            return
        self.collector.add_error(Code.MISPLACED_STATEMENT, message, node.span, fix)

    def _check_if(self, node: syntax.If, in_loop: bool) -> bool:
        for branch in node.branches:
            self.expression_checker.check_expression(branch.condition)
        fallthrough_scopes: list[Mapping[str, NameBinding]] = []
        for body in (*(branch.body for branch in node.branches), node.otherwise):
            self.scope.maps.insert(0, {})
            always_returns = self._check_block(body, in_loop)
            branch_scope = self.scope.maps.pop(0)
            if not always_returns:
                fallthrough_scopes.append(branch_scope)
        for names in fallthrough_scopes:
            self.scope.update(names)
        return not fallthrough_scopes

    def _check_return(self, node: syntax.Return, in_loop: bool) -> None:
        self.has_return = True
        if node.value:
            result_count = None if self.declaration.kind in ("def", "transform") else 1
            self.expression_checker.check_expression(node.value, result_count=result_count)
        if in_loop:
            message, fix = "`return` is not allowed in a loop", "return after the loop"
            self.collector.add_error(Code.MISPLACED_STATEMENT, message, node.span, fix)
        elif self.rules.returns_value and not node.value:
            self.collector.add_error(
                Code.BAD_RETURN, f"{self.rules.description} must return a value", node.span
            )
        elif node.value and not self.rules.returns_value:
            fix = "assign the result to `param`; a bare `return` ends the update"
            self.collector.add_error(
                Code.BAD_RETURN, "an optimizer returns no value", node.span, fix
            )


def _add_article(role: str) -> str:
    return f"an {role}" if role[0] in "aeiou" else f"a {role}"


def check_recursion(
    declarations: Iterable[syntax.Declaration], collector: DiagnosticCollector
) -> None:
    """Report each call that closes a cycle.

    The depth-first search is iterative because call chains can exceed the recursion limit.
    """
    unvisited = {declaration.name.text: declaration for declaration in declarations}
    for root in list(unvisited):
        if root not in unvisited:
            continue
        path = {root: iter(_list_called_names(unvisited.pop(root)))}
        while path:
            caller, remaining = path.popitem()
            if name := next(remaining, None):
                path[caller] = remaining
                if name.text in path:
                    _report_cycle(name, list(path), collector)
                elif name.text in unvisited:
                    path[name.text] = iter(_list_called_names(unvisited.pop(name.text)))


def _list_called_names(declaration: syntax.Declaration) -> list[syntax.Name]:
    """List the functions that `declaration` calls, except optimizer arguments like `inner()`."""
    arguments = {parameter.name.text for parameter in declaration.parameters}
    is_optimizer = declaration.kind == "optimizer"
    return [
        call.function
        for call in find_calls(declaration)
        if call.arguments or not (is_optimizer and call.function.text in arguments)
    ]


def _report_cycle(name: syntax.Name, path: list[str], collector: DiagnosticCollector) -> None:
    cycle = [*path[path.index(name.text) :], name.text]
    message, fix = f"`{name.text}` calls itself", "calls are inlined; use `repeat` for a loop"
    if len(cycle) > 2:
        message += ": " + " -> ".join(cycle if len(cycle) < 8 else [*cycle[:3], "...", *cycle[-3:]])
    elif name.text in FUNCTIONS:
        fix = f"this declaration hides the built-in `{name.text}`; rename it"
    collector.add_error(Code.RECURSION, message, name.span, fix)
