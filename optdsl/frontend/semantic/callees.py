"""Resolves function names and checks call arguments against signatures."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_argument
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.builtins import FUNCTIONS, Signature
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.walk import iter_nodes


@dataclass(frozen=True)
class Callee:
    """The call interface of a declaration or a built-in function."""

    parameters: tuple[str, ...]
    signature: Signature
    declaration: syntax.Declaration | None = None

    @property
    def kind(self) -> syntax.DeclarationKind:
        return self.declaration.kind if self.declaration else "def"

    @property
    def notes(self) -> tuple[Note, ...]:
        if self.declaration is None:
            return ()
        return (Note(f"`{self.declaration.name.text}` is declared here", self.declaration.span),)

    @cached_property
    def parameter_set(self) -> frozenset[str]:
        return frozenset(self.parameters + self.signature.keywords)


class CalleeTable:
    """The functions that one file can call."""

    def __init__(
        self,
        resolve_declaration: Callable[[str], syntax.Declaration | None],
        local_names: Iterable[str],
        list_library_names: Callable[[], Iterable[str]],
        is_complete: bool,
    ) -> None:
        self.local_names = list(local_names)
        self._list_library_names = list_library_names
        self.is_complete = is_complete
        """False if a `use` failed, in which case an unknown name may be a follow-on error."""
        self._resolve_declaration = resolve_declaration
        self._cache: dict[str, Callee] = {}

    @cached_property
    def standard_names(self) -> list[str]:
        return [*FUNCTIONS, *self._list_library_names()]

    def find_callee(self, name: str) -> Callee | None:
        if name not in self._cache:
            if declaration := self._resolve_declaration(name):
                self._cache[name] = _make_callee(declaration)
            elif signature := FUNCTIONS.get(name):
                self._cache[name] = Callee(signature.required + signature.optional, signature)
        return self._cache.get(name)


def _make_callee(declaration: syntax.Declaration) -> Callee:
    required = tuple(
        parameter.name.text for parameter in declaration.parameters if parameter.default is None
    )
    names = tuple(parameter.name.text for parameter in declaration.parameters)
    results = _infer_result_names(declaration)
    return Callee(names, Signature(required, results=results), declaration)


def _infer_result_names(declaration: syntax.Declaration) -> tuple[str, ...]:
    """Name the results if every `return` has the same number, as in `return q, r`."""
    returned = [
        node.value.items
        if isinstance(node.value, syntax.ListLiteral) and not node.value.has_brackets
        else ()
        for node in iter_nodes(declaration)
        if isinstance(node, syntax.Return)
    ]
    if len(set(map(len, returned))) != 1 or not returned[0]:
        return ("value",)
    return tuple(
        item.text if isinstance(item, syntax.Name) else f"result{index + 1}"
        for index, item in enumerate(returned[0])
    )


def check_arguments(call: syntax.Call, callee: Callee, collector: DiagnosticCollector) -> None:
    """Report the first argument error of `call`. Later ones are often caused by the first."""
    if error := _find_argument_error(call, callee) or _find_norm_order(call, callee):
        collector.add_error(Code.BAD_ARGUMENTS, *error, *callee.notes)


def _find_argument_error(call: syntax.Call, callee: Callee) -> tuple[str, Span, str | None] | None:
    """Return the message, span and fix of the first argument error, if there is one."""
    name, parameters = call.function.text, callee.parameters
    bound_names: set[str] = set()
    after_keyword = False
    for index, argument in enumerate(call.arguments):
        if keyword := argument.keyword:
            if callee.signature.is_positional_only:
                return f"`{name}` takes no keyword arguments", keyword.span, "pass it by position"
            if keyword.text not in callee.parameter_set:
                fix = _suggest_keyword_fix(name, keyword.text, callee)
                return f"`{name}` has no argument `{keyword.text}`", keyword.span, fix
            if keyword.text in bound_names:
                return f"`{keyword.text}` is given twice", keyword.span, None
            bound_names.add(keyword.text)
            after_keyword = True
        elif after_keyword:
            message = "a positional argument follows a keyword argument"
            return (
                message,
                argument.value.span,
                "pass it by keyword, or move it before the keyword arguments",
            )
        elif index < len(parameters):
            bound_names.add(parameters[index])
        elif not callee.signature.is_variadic:
            return (
                f"too many arguments for `{name}`",
                argument.value.span,
                _format_usage(name, callee),
            )
    if missing := [
        parameter for parameter in callee.signature.required if parameter not in bound_names
    ]:
        fix = _format_usage(name, callee)
        if name in ("min", "max") and not callee.declaration:
            fix = f"`{name}` compares two or more values; `a{name}(x)` reduces one tensor"
        return f"`{name}` needs a value for `{missing[0]}`", call.span, fix
    return None


def _find_norm_order(call: syntax.Call, callee: Callee) -> tuple[str, Span, str] | None:
    """Reject a positional `axis` of `norm` that could be an order, as in NumPy, MLX and PyTorch."""
    if call.function.text != "norm" or callee.declaration or len(call.arguments) != 2:
        return None
    argument = call.arguments[1]
    match argument.value:
        case _ if argument.keyword:
            return None
        case (
            syntax.ListLiteral()
            | syntax.Constant(value=0)
            | syntax.Unary(operator="-", operand=syntax.Constant())
        ):
            return None
        case syntax.Name(text=text) if text.endswith(("axis", "axes")):
            return None
    message = "the second argument of `norm` is an axis, not the order of the norm"
    fix = "write `axis = ...`; or `sum(abs(x))` for the L1 norm, and `norm(x)` for the L2 norm"
    return message, argument.value.span, fix


def _suggest_keyword_fix(name: str, keyword: str, callee: Callee) -> str | None:
    if name in ("min", "max") and not callee.declaration and keyword in ("axis", "dim"):
        return f"`{name}` compares two or more values; `a{name}(x, axis)` reduces one tensor"
    return suggest_argument(
        keyword, callee.parameters + callee.signature.keywords
    ) or _format_usage(name, callee)


def _format_usage(name: str, callee: Callee) -> str | None:
    """Format a built-in's signature. Return None for a declaration, which a note shows."""
    return (
        None if callee.declaration else f"the signature is `{name}({', '.join(callee.parameters)})`"
    )
