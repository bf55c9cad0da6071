"""Checks the names and the calls in the expressions of one declaration."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Literal

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.suggestions import suggest_function, suggest_value
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.builtins import CONSTANTS, GLOBAL_STEP, PARAMETER_ATTRIBUTES, RESERVED
from optdsl.frontend.semantic.callees import Callee, CalleeTable, check_arguments
from optdsl.frontend.semantic.declaration_rules import DECLARATION_RULES
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.walk import get_children

type ExpressionContext = Literal[
    "body", "default", "require", "evaluate", "metric", "input", "target"
]
type CallPosition = Literal["statement", "value", "argument"]
"""An optimizer's argument may be a value or another optimizer."""

_SHAPE_FUNCTIONS = ("rows", "cols", "length", "shape")
"""They read only the shape, so a `require` may call them on any tensor."""
_CONTEXT_DESCRIPTIONS = {
    "default": "a default",
    "input": "the default of an input",
    "target": "the index of an assignment",
}


@dataclass(frozen=True)
class NameBinding:
    role: Literal["argument", "state", "input", "value"]
    name: syntax.Name


class ExpressionChecker:
    def __init__(
        self, declaration: syntax.Declaration, callees: CalleeTable, collector: DiagnosticCollector
    ) -> None:
        self.kind = declaration.kind
        self.rules = DECLARATION_RULES[declaration.kind]
        self.callees = callees
        self.collector = collector
        self.argument_names = {parameter.name.text for parameter in declaration.parameters}
        self.scope: ChainMap[str, NameBinding] = ChainMap()
        """The names that are assigned on at least one path to the current statement."""
        self.reported_names: set[str] = set()

    def check_expression(
        self,
        node: syntax.Expression,
        context: ExpressionContext = "body",
        result_count: int | None = 1,
    ) -> None:
        """Check `node`, which must have `result_count` values, or any number if that is None."""
        if isinstance(node, syntax.Call):
            self._check_call_expression(node, context, result_count)
            return
        self._check_value_count(node, result_count)
        if isinstance(node, syntax.Name):
            self._check_name(node, context)
        elif isinstance(node, syntax.ArgumentAccess):
            self._check_argument_access(node)
        for child in get_children(node):
            assert isinstance(child, syntax.Expression)
            self.check_expression(child, context)

    def check_call_statement(self, call: syntax.Call) -> None:
        if self._is_inner_optimizer_call(call):
            return
        if self._is_override(call, "statement"):
            self._check_overrides(call, "body")
            return
        callee = self._check_call(call, "body", "statement")
        if callee and callee.kind != "optimizer":
            message = f"the result of `{call.function.text}` is dropped"
            fix = "assign it to a name; only an optimizer is called as a statement"
            self.collector.add_error(Code.RESULT_DROPPED, message, call.span, fix)

    def _is_inner_optimizer_call(self, call: syntax.Call) -> bool:
        """Whether `call` runs an optimizer that was passed as an argument, as in `inner()`."""
        is_argument = call.function.text in self.argument_names
        return self.kind == "optimizer" and is_argument and not call.arguments

    def _is_override(self, call: syntax.Call, position: CallPosition) -> bool:
        """Whether `call` overrides arguments of an inner optimizer, as in `inner(lr = rate)`."""
        name, callee = call.function.text, self.callees.find_callee(call.function.text)
        is_hidden = callee and (callee.kind == "optimizer" or position != "statement")
        is_argument = self.kind == "optimizer" and name in self.argument_names
        has_keyword = any(argument.keyword for argument in call.arguments)
        return is_argument and has_keyword and not is_hidden

    def _check_overrides(self, call: syntax.Call, context: ExpressionContext) -> None:
        seen = set()
        for argument in call.arguments:
            if (keyword := argument.keyword) is None:
                message = f"an override of an argument of `{call.function.text}` needs a keyword"
                fix = f"write `{call.function.text}(name = value)`"
                self.collector.add_error(Code.BAD_ARGUMENTS, message, argument.value.span, fix)
            elif keyword.text in seen:
                message = f"`{keyword.text}` is given twice"
                self.collector.add_error(Code.BAD_ARGUMENTS, message, keyword.span)
            else:
                seen.add(keyword.text)
        self._check_argument_values(call, context, takes_optimizers=True)

    def _check_argument_access(self, node: syntax.ArgumentAccess) -> None:
        if self.kind != "optimizer" or node.optimizer.text not in self.argument_names:
            message = f"`.{node.name.text}` needs an argument that is an optimizer on its left"
            fix = "`inner.lr` reads an argument of a wrapped optimizer; other values have only `.T`"
            self.collector.add_error(Code.NOT_VISIBLE, message, node.span, fix)
            self.reported_names.add(node.optimizer.text)

    def _check_name(self, name: syntax.Name, context: ExpressionContext) -> None:
        text, binding = name.text, self.scope.get(name.text)
        is_state_or_input = binding is not None and binding.role in ("state", "input")
        is_run_time_name = text in RESERVED or (text == GLOBAL_STEP and binding is None)
        if text in self.reported_names and binding is None:
            return
        if binding is None and text not in (*self.rules.visible_names, *CONSTANTS):
            self.reported_names.add(text)
            self._report_unresolved_name(name, context)
        elif context == "default" and is_run_time_name:
            fix = "a default may use earlier arguments and parameter attributes"
            self.collector.add_error(
                Code.NOT_VISIBLE, f"a default cannot read `{text}`", name.span, fix
            )
        elif context == "require" and (is_state_or_input or is_run_time_name):
            description = f"the {binding.role} `{text}`" if binding else f"`{text}`"
            fix = "it is checked before the update, on arguments and parameter attributes; use `if`"
            self.collector.add_error(
                Code.REQUIRE_READS, f"`require` cannot read {description}", name.span, fix
            )

    def _report_unresolved_name(self, name: syntax.Name, context: ExpressionContext) -> None:
        text, fix = name.text, None
        if text in (*RESERVED, GLOBAL_STEP, *PARAMETER_ATTRIBUTES):
            fix = "pass it as an argument" if self.kind == "def" else None
            if self.kind == "schedule" and text == "step":
                fix = "the first argument is the number of updates already made"
            message = f"{self.rules.description} cannot access `{text}`"
            self.collector.add_error(Code.NOT_VISIBLE, message, name.span, fix)
            return
        message = f"unknown name `{text}`"
        if text == "_":
            message, fix = "`_` discards a value, so it cannot be read", "give the value a name"
        elif context == "default" and text in self.argument_names:
            fix = "a default may use only the arguments before it"
        elif self._is_callable(text, context, "value"):
            fix = f"`{text}` is a function; call it as `{text}(...)`"
        else:
            fix = suggest_value(text, self._list_readable_names(context))
        if fix is None and self.rules.is_stateful and context == "body":
            fix = f"set it first, or keep it between updates with `state {text} = 0`"
        self.collector.add_error(Code.UNKNOWN_NAME, message, name.span, fix)

    def _list_readable_names(self, context: ExpressionContext) -> list[str]:
        names = [*self.rules.visible_names, *CONSTANTS, "true", "false"]
        if context not in ("default", "require"):
            return [*names, *self.scope]
        names += [name for name, bound in self.scope.items() if bound.role in ("argument", "value")]
        return [name for name in names if name not in RESERVED]

    def _check_call_expression(
        self, call: syntax.Call, context: ExpressionContext, result_count: int | None
    ) -> None:
        name = call.function.text
        is_inner_call = self._is_inner_optimizer_call(call) or self._is_override(call, "value")
        if is_inner_call and self.callees.find_callee(name) is None:
            fix = f"write `{name}()` on a line of its own to run it, or `{name}` to pass it on"
            self.collector.add_error(
                Code.OPTIMIZER_AS_VALUE, f"`{name}()` has no value", call.span, fix
            )
            return
        callee = self._check_call(call, context, "value")
        if callee is None:
            return
        returned_count = len(callee.signature.results)
        if callee.kind == "optimizer":
            message = f"`{name}` is an optimizer, so it has no value"
            fix = "call it on a line of its own, where it changes `param`"
            self.collector.add_error(Code.OPTIMIZER_AS_VALUE, message, call.span, fix)
        elif returned_count == 1:
            if not callee.declaration and not callee.signature.returns_list:
                self._check_value_count(call, result_count)
        elif result_count not in (None, returned_count):
            targets = ", ".join(callee.signature.results)
            fix = f"write `{targets} = {name}(...)`, with `_` for any that you do not need"
            message = f"`{name}` returns {returned_count} values, not {result_count}"
            self.collector.add_error(Code.UNPACKING, message, call.span, fix)

    def _check_value_count(self, node: syntax.Expression, result_count: int | None) -> None:
        """Report a wrong count that the syntax shows. Lowering checks the other lists."""
        match node:
            case syntax.ListLiteral(has_brackets=True) if result_count == 1:
                return
            case syntax.ListLiteral():
                count = len(node.items)
            case syntax.Name(text=text) if text not in RESERVED:
                return
            case syntax.Subscript() | syntax.Conditional() | syntax.Arithmetic():
                return
            case _:
                count = 1
        if result_count not in (None, count):
            message = (
                f"this is {'one value' if count == 1 else f'{count} values'}, not {result_count}"
            )
            fix = (
                "only a list, or a call with several results, can be unpacked"
                if count == 1
                else None
            )
            self.collector.add_error(Code.UNPACKING, message, node.span, fix)

    def _check_call(
        self, call: syntax.Call, context: ExpressionContext, position: CallPosition
    ) -> Callee | None:
        """Check a call and its arguments. Return the callee if it may be called in `context`."""
        name = call.function.text
        callee = self.callees.find_callee(name)
        is_allowed = callee is not None and self._check_call_allowed(call, callee, context)
        if callee is None:
            self._report_unknown_function(call.function, context, position)
        elif is_allowed:
            check_arguments(call, callee, self.collector)
        if name in _SHAPE_FUNCTIONS and context == "require" and callee and not callee.declaration:
            context = "body"
        takes_optimizers = callee is None or callee.kind == "optimizer"
        self._check_argument_values(call, context, takes_optimizers)
        return callee if is_allowed else None

    def _check_argument_values(
        self, call: syntax.Call, context: ExpressionContext, takes_optimizers: bool
    ) -> None:
        for value in (argument.value for argument in call.arguments):
            if (
                takes_optimizers
                and isinstance(value, syntax.Call)
                and self._may_be_optimizer(value)
            ):
                if self._is_override(value, "argument"):
                    self._check_overrides(value, context)
                else:
                    self._check_call(value, context, "argument")
            else:
                self.check_expression(value, context)

    def _may_be_optimizer(self, call: syntax.Call) -> bool:
        if callee := self.callees.find_callee(call.function.text):
            return callee.kind == "optimizer"
        return not self._is_inner_optimizer_call(call)

    def _is_callable(self, name: str, context: ExpressionContext, position: CallPosition) -> bool:
        callee = self.callees.find_callee(name)
        if callee is None or self._find_call_error(name, callee, context):
            return False
        return position == "argument" or (callee.kind == "optimizer") == (position == "statement")

    def _check_call_allowed(
        self, call: syntax.Call, callee: Callee, context: ExpressionContext
    ) -> bool:
        if error := self._find_call_error(call.function.text, callee, context):
            message, fix = error
            span = call.function.span
            self.collector.add_error(Code.FORBIDDEN_CALL, message, span, fix, *callee.notes)
        return error is None

    def _find_call_error(
        self, name: str, callee: Callee, context: ExpressionContext
    ) -> tuple[str, str | None] | None:
        """Return the message and the fix if this declaration cannot call `callee` in `context`."""
        description = DECLARATION_RULES[callee.kind].description
        fix = None
        if callee.signature.needs_parameter and not self.rules.has_parameter:
            message = (
                f"{self.rules.description} belongs to no parameter, so it cannot call `{name}`"
            )
        elif callee.kind not in self.rules.callable_kinds:
            message = f"{self.rules.description} cannot call `{name}`, which is {description}"
            if self.kind == "def" and callee.kind == "transform":
                fix = "declare the caller with `transform`, which may hold state"
        elif callee.kind == "transform" and context != "body":
            caller = _CONTEXT_DESCRIPTIONS.get(context, f"`{context}`")
            message = f"{caller} cannot call `{name}`, which is {description}"
            fix = "it is computed outside the update, where no state may change"
            if context in ("metric", "input", "target"):
                fix = "assign the result to a name on an earlier line"
        else:
            return None
        return message, fix

    def _report_unknown_function(
        self, name: syntax.Name, context: ExpressionContext, position: CallPosition
    ) -> None:
        text = name.text
        if not self.callees.is_complete:
            return
        if text in self.scope or text in (*self.rules.visible_names, *CONSTANTS):
            fix: str | None = f"`{text}` is a value; to multiply, write `{text} * (...)`"
            if self.kind == "optimizer" and text in self.argument_names:
                fix = f"to multiply, write `{text} * (...)`; to run an optimizer, `{text}()`"
        else:
            fix = suggest_function(
                text,
                self.callees.local_names,
                self.callees.standard_names,
                lambda candidate: self._is_callable(candidate, context, position),
            )
        self.collector.add_error(
            Code.UNKNOWN_FUNCTION, f"unknown function `{text}`", name.span, fix
        )
