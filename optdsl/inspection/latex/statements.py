"""Formats the statements of a declaration as the lines of an algorithm.

A state or `param` has the subscript t - 1 until it is assigned, and t afterwards.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.latex.formulas import OR, FormulaPrinter, add_parentheses
from optdsl.inspection.latex.symbols import assign_symbols, list_bound_names, list_read_names
from optdsl.inspection.latex.text import format_text

type Block = Sequence[syntax.Statement]


@dataclass(frozen=True)
class AlgorithmLine:
    depth: int
    latex: str


def format_keyword(words: str) -> str:
    return rf"\textbf{{{words}}}\;\,"


class StatementPrinter:
    def __init__(self, definition: Definition) -> None:
        declaration = definition.declaration
        symbols = assign_symbols(declaration)
        self.current_time = symbols["step"].format_latex()
        self._previous_time = f"{self.current_time}-1"
        self.lines: list[AlgorithmLine] = []
        self.time_subscripts: dict[str, str] = {}
        if declaration.kind in ("optimizer", "transform"):
            self.time_subscripts = {
                "param": self._previous_time,
                **dict.fromkeys(_list_per_step_names(declaration), self.current_time),
            }
        self._base_printer = FormulaPrinter(
            symbols,
            {},
            lambda name: definition.module.resolve_name(name) is not None,
            _infer_scalar_names(declaration),
        )
        self._assigned_names = {
            name.text
            for node in walk.iter_nodes(declaration)
            for name in walk.list_assigned_names(node)
        }
        self._last_read_offsets = {
            name: offset
            for offset, node in _sort_nodes_by_end(declaration)
            for name in _list_direct_reads(node)
        }

    @property
    def printer(self) -> FormulaPrinter:
        return replace(self._base_printer, time_subscripts=self.time_subscripts)

    def format_initial_state(self, state: syntax.StateStatement) -> str:
        """Format the initialization of `state`, whose value is computed at step 1."""
        subscripts = {
            name: "1" if time == self.current_time else "0"
            for name, time in self.time_subscripts.items()
        }
        printer, name = replace(self._base_printer, time_subscripts=subscripts), state.name.text
        value = printer.format_value(state.value).latex
        if name not in self._assigned_names:
            return rf"{printer.symbols[name].format_latex()} \gets {value}"
        self.time_subscripts[name] = self._previous_time
        return rf"{printer.symbols[name].format_latex('0')} \gets {value}"

    def add_block(self, body: Block, depth: int) -> None:
        for statement in body:
            self._add_statement(statement, depth)

    def _add_statement(self, statement: syntax.Statement, depth: int) -> None:
        printer = self.printer
        match statement:
            case syntax.Assign():
                pairs = zip(walk.list_assigned_names(statement), statement.targets, strict=True)
                # The elements that a subscript does not select keep their values.
                self._carry_forward((name.text for name, target in pairs if name != target), depth)
                value = self.printer.format_value(statement.value).latex
                self._add_line(depth, rf"{self._format_targets(statement)} \gets {value}")
            case syntax.CallStatement(call=call):
                operands = (
                    f"{printer.format_name('param').latex}, {printer.format_name('grad').latex}"
                )
                arguments = ";\\, ".join(
                    filter(None, [operands, ", ".join(printer.format_arguments(call))])
                )
                self._add_assignment(
                    "param", format_text(call.function.text) + add_parentheses(arguments), depth
                )
            case syntax.StateStatement():
                keyword = "initially, for the model," if statement.is_global else "initially"
                self._add_line(
                    depth, format_keyword(keyword) + self.format_initial_state(statement)
                )
            case syntax.Input(name=name, default=default):
                latex = format_keyword("receive") + printer.format_name(name.text).latex
                if default:
                    latex += (
                        r"\;\," + format_keyword("or use") + printer.format_value(default).latex
                    )
                self._add_line(depth, latex)
            case syntax.Metric(name=name):
                value = printer.format_value(statement.value).latex
                self._add_line(
                    depth, f"{format_keyword('report')}{format_text(name.text)} = {value}"
                )
            case syntax.Evaluate():
                evaluation_printer = replace(
                    printer, time_subscripts=dict.fromkeys(self.time_subscripts, self.current_time)
                )
                self._add_line(
                    depth,
                    format_keyword("evaluate at")
                    + evaluation_printer.format_value(statement.value).latex,
                )
            case syntax.Return(value=None):
                self._add_line(depth, format_keyword("continue"))
            case syntax.Return(value=result):
                assert result
                self._add_line(depth, format_keyword("return") + printer.format_value(result).latex)
            case syntax.If():
                self._add_if(statement, depth)
            case syntax.Repeat():
                self._carry_forward(self._find_first_assignments(statement), depth)
                count = printer.format_value(statement.count).latex
                self._add_line(
                    depth, format_keyword("repeat") + count + r"\;\," + format_keyword("times")
                )
                self.add_block(statement.body, depth + 1)
            case syntax.For():
                self._carry_forward(self._find_first_assignments(statement), depth)
                items = self.printer.format_value(statement.iterable).latex
                header = rf"{self._format_targets(statement)} \in {items}\;\,"
                self._add_line(depth, format_keyword("for") + header + format_keyword("do"))
                self.add_block(statement.body, depth + 1)
            case syntax.Require():
                pass
            case _:
                assert_never(statement)

    def _add_line(self, depth: int, latex: str) -> None:
        self.lines.append(AlgorithmLine(depth, latex))

    def _add_assignment(self, name: str, value: str, depth: int) -> None:
        self._mark_assigned(name)
        self._add_line(depth, rf"{self.printer.format_name(name).latex} \gets {value}")

    def _mark_assigned(self, name: str) -> None:
        if name in self.time_subscripts:
            self.time_subscripts[name] = self.current_time

    def _format_targets(self, statement: syntax.Assign | syntax.For) -> str:
        """Format the targets with the time subscripts that they have after the assignment."""
        index_printer = replace(self.printer, time_subscripts=dict(self.time_subscripts))
        for name in walk.list_assigned_names(statement):
            self._mark_assigned(name.text)
        return ", ".join(
            (self.printer if isinstance(target, syntax.Name) else index_printer)
            .format_value(target)
            .latex
            for target in statement.targets
        )

    def _find_first_assignments(self, statement: syntax.Statement) -> list[str]:
        """List the names that `statement` may assign and that still have the subscript t - 1."""
        calls_optimizer = any(
            isinstance(node, syntax.CallStatement) for node in walk.iter_nodes(statement)
        )
        names = dict.fromkeys([*list_bound_names(statement), *["param"] * calls_optimizer])
        return [name for name in names if self.time_subscripts.get(name) == self._previous_time]

    def _carry_forward(self, names: Iterable[str], depth: int) -> None:
        """Add `x_t <- x_{t-1}` for each name that has not been assigned in this step."""
        for name in names:
            if self.time_subscripts.get(name) == self._previous_time:
                self._add_assignment(name, self.printer.format_name(name).latex, depth)

    def _add_if(self, statement: syntax.If, depth: int) -> None:
        """Add the lines of an `if` statement.

        A name that is read afterwards must have the subscript t on every path, so it is carried
        forward in the branches that do not assign it.
        """
        if all(
            isinstance(node, syntax.Require | syntax.If) for node in _list_statements(statement)
        ):
            return
        end_offset = max(node.span.end for node in walk.iter_nodes(statement))
        carried = [
            name
            for name in self._find_first_assignments(statement)
            if self._last_read_offsets.get(name, 0) > end_offset
        ]
        subscripts_before, subscripts_after = dict(self.time_subscripts), dict(self.time_subscripts)
        arms: list[tuple[str, Block]] = []
        for index, branch in enumerate(statement.branches):
            condition = (
                self.printer.format_expression(branch.condition).parenthesize_below(OR).latex
            )
            header = (
                format_keyword("else if" if index else "if")
                + condition
                + r"\;\,"
                + format_keyword("then")
            )
            arms.append((header, branch.body))
        if statement.otherwise or carried:
            arms.append((format_keyword("else"), statement.otherwise))
        for header, body in arms:
            self.time_subscripts = dict(subscripts_before)
            self._add_line(depth, header)
            self.add_block(body, depth + 1)
            if not (body and isinstance(body[-1], syntax.Return)):
                self._carry_forward(carried, depth + 1)
                subscripts_after |= {
                    name: time
                    for name, time in self.time_subscripts.items()
                    if time != subscripts_before.get(name)
                }
        self.time_subscripts = subscripts_after


def _list_statements(root: walk.SyntaxNode) -> list[walk.SyntaxNode]:
    return [node for node in walk.iter_nodes(root) if isinstance(node, syntax.Statement)]


def _sort_nodes_by_end(declaration: syntax.Declaration) -> list[tuple[int, walk.SyntaxNode]]:
    pairs = ((node.span.end, node) for node in walk.iter_nodes(declaration))
    return sorted(pairs, key=lambda pair: pair[0])


def _list_direct_reads(node: walk.SyntaxNode) -> list[str]:
    if isinstance(node, syntax.Name):
        return [node.text]
    return ["param"] if isinstance(node, syntax.CallStatement) else []


def _list_per_step_names(declaration: syntax.Declaration) -> list[str]:
    """List the names with a new value each step: gradients, inputs and names like `m_hat`."""
    nodes = list(walk.iter_nodes(declaration))
    bias_corrected_names = {
        f"{node.name.text}_hat" for node in nodes if isinstance(node, syntax.StateStatement)
    }
    names = ["grad", *(node.name.text for node in nodes if isinstance(node, syntax.Input))]
    names += [name for name in list_bound_names(declaration) if name in bias_corrected_names]
    transformed_parameters = declaration.parameters[: declaration.kind == "transform"]
    return names + [parameter.name.text for parameter in transformed_parameters]


def _infer_scalar_names(declaration: syntax.Declaration) -> set[str] | None:
    nodes = walk.iter_nodes(declaration)
    operands = (
        chained for node in nodes if isinstance(node, syntax.Arithmetic) for chained in node.rest
    )
    if not any(chained.operator == "@" for chained in operands):
        return None
    scalars = {"step", *builtins.PARAMETER_ATTRIBUTES, *builtins.CONSTANTS}
    scalars |= {
        parameter.name.text
        for parameter in declaration.parameters
        if parameter.default or declaration.kind == "optimizer"
    }
    tensors: set[str] = set()
    for node in walk.iter_nodes(declaration):
        if isinstance(node, syntax.Assign | syntax.For):
            value = node.value if isinstance(node, syntax.Assign) else node.iterable
            functions = {call.function.text for call in walk.find_calls(value)}
            may_return_tensor = functions - builtins.ELEMENTWISE.keys() - {"len", "range"}
            is_scalar = scalars >= set(list_read_names(value)) and not may_return_tensor
            names = (name.text for name in walk.list_assigned_names(node))
            (scalars if is_scalar else tensors).update(names)
    return scalars - tensors
