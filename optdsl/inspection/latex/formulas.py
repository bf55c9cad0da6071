"""Formats expressions as LaTeX formulas."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import assert_never

from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.latex.symbols import Symbol, list_read_names, make_word_symbol
from optdsl.inspection.latex.text import format_number, format_string, format_text

CASES, OR, AND, NOT, RELATION, SUM, SIGNED, PRODUCT, FRACTION, POWER, ATOM = range(11)

_RELATIONS = {"<": "<", "<=": r"\le", ">": ">", ">=": r"\ge", "==": "=", "!=": r"\ne"}
_CONSTANTS = {"pi": r"\pi", "inf": r"\infty"}
_NOTATION = {
    "sqrt": (r"\sqrt{{{}}}", POWER),
    "rsqrt": (r"\frac{{1}}{{\sqrt{{{}}}}}", FRACTION),
    "abs": (r"\left\lvert {} \right\rvert", ATOM),
    "norm": (r"\left\lVert {} \right\rVert", ATOM),
    "floor": (r"\left\lfloor {} \right\rfloor", ATOM),
    "ceil": (r"\left\lceil {} \right\rceil", ATOM),
    "loss_at": (r"\mathcal{{L}}\left({}\right)", ATOM),
    "gradient_at": (r"\nabla\mathcal{{L}}\left({}\right)", POWER),
    "hessian_product": (r"\nabla^{{2}}\mathcal{{L}} \cdot \left({}\right)", SUM),
}
_DISTRIBUTIONS = {"normal": r"\mathcal{N}(0, 1)", "uniform": r"\mathcal{U}(0, 1)"}
_MAX_TABLE_COLUMNS = 10
"""The limit of amsmath's matrix environments."""
_MAX_SHOWN_ITEMS = 12


@dataclass(frozen=True)
class Formula:
    latex: str
    precedence: int = ATOM
    has_word_edge: bool = False
    """It starts or ends with a word, so juxtaposing it with another factor is ambiguous."""

    def parenthesize_below(self, precedence: int) -> "Formula":
        """Add parentheses if the formula binds less tightly than `precedence`."""
        return self if self.precedence >= precedence else Formula(add_parentheses(self.latex))


def add_parentheses(latex: str) -> str:
    is_tall = any(command in latex for command in (r"\frac", r"\begin", r"\sqrt", r"\left"))
    return rf"\left({latex}\right)" if is_tall else f"({latex})"


@dataclass(frozen=True)
class FormulaPrinter:
    symbols: Mapping[str, Symbol]
    time_subscripts: Mapping[str, str]
    """The current time subscript of each name that has one."""
    is_declared: Callable[[str], bool]
    """Whether a function name refers to a declaration, which shadows a built-in."""
    scalar_names: Set[str] | None = None
    """The names of scalars, or None if the declaration has no matrix product.

    If it has one, a product of two non-scalars is written with a circled dot.
    """
    inline_fractions: bool = False
    """Set inside an exponent, where a stacked fraction is too small to read."""

    def format_name(self, name: str) -> Formula:
        if name not in self.symbols and name in _CONSTANTS:
            return Formula(_CONSTANTS[name])
        symbol = self.symbols.get(name) or make_word_symbol(name)
        return Formula(
            symbol.format_latex(self.time_subscripts.get(name)), has_word_edge=symbol.is_word
        )

    def format_value(self, expression: syntax.Expression, precedence: int = CASES) -> Formula:
        """Format a numeric operand. A boolean expression becomes an indicator function."""
        formula = self.format_expression(expression)
        if OR <= formula.precedence <= RELATION:
            return Formula(rf"\mathbf{{1}}\!\left[{formula.latex}\right]")
        return formula.parenthesize_below(precedence)

    def format_expression(self, expression: syntax.Expression) -> Formula:
        match expression:
            case syntax.Name():
                return self.format_name(expression.text)
            case syntax.Constant():
                return format_constant(expression.value)
            case syntax.Unary():
                return self._format_unary(expression)
            case syntax.Arithmetic():
                return self._format_arithmetic(expression)
            case syntax.Comparison():
                parts = [self.format_value(expression.first, SUM).latex]
                for chained in expression.rest:
                    parts += [
                        _RELATIONS[chained.operator],
                        self.format_value(chained.operand, SUM).latex,
                    ]
                return Formula(" ".join(parts), RELATION)
            case syntax.Logical():
                operands = (
                    self.format_expression(operand).parenthesize_below(NOT).latex
                    for operand in expression.operands
                )
                joined = rf"\;\textbf{{{expression.operator}}}\;".join(operands)
                return Formula(joined, OR if expression.operator == "or" else AND)
            case syntax.Membership():
                options = self.format_value(expression.options, SUM).latex
                if isinstance(expression.options, syntax.ListLiteral):
                    options = rf"\{{{self._format_items(expression.options)}\}}"
                relation = r"\notin" if expression.negated else r"\in"
                item = self.format_value(expression.item, SUM).latex
                return Formula(rf"{item} {relation} {options}", RELATION)
            case syntax.Conditional():
                return self._format_cases(expression)
            case syntax.ListLiteral():
                return self._format_list(expression)
            case syntax.Subscript():
                base = self.format_value(expression.value, ATOM)
                indices = ", ".join(map(self._format_index, expression.indices))
                return Formula(
                    rf"{base.latex}\mathopen{{}}\left[{indices}\right]", ATOM, base.has_word_edge
                )
            case syntax.ArgumentAccess(optimizer=optimizer, name=name):
                return Formula(format_text(f"{optimizer.text}.{name.text}"), has_word_edge=True)
            case syntax.Call():
                return self._format_call(expression)
            case _:
                assert_never(expression)

    def format_arguments(self, call: syntax.Call) -> list[str]:
        precedence = SUM if len(call.arguments) > 1 else CASES
        values = (
            self.format_value(argument.value, precedence).latex for argument in call.arguments
        )
        return [
            f"{format_text(argument.keyword.text)}{{=}}{{{value}}}" if argument.keyword else value
            for argument, value in zip(call.arguments, values, strict=True)
        ]

    def _format_items(self, expression: syntax.ListLiteral) -> str:
        return ", ".join(self.format_value(item).latex for item in expression.items)

    def _format_list(self, expression: syntax.ListLiteral) -> Formula:
        if not expression.has_brackets:
            return Formula(self._format_items(expression), CASES)
        return _lay_out_list(
            [
                [self.format_value(cell).latex for cell in item.items]
                if isinstance(item, syntax.ListLiteral)
                else self.format_value(item).latex
                for item in expression.items
            ]
        )

    def _format_index(self, index: syntax.Expression | syntax.Slice | syntax.EllipsisIndex) -> str:
        if isinstance(index, syntax.EllipsisIndex):
            return r"\ldots"
        printer = replace(self, inline_fractions=True)
        if not isinstance(index, syntax.Slice):
            return printer.format_value(index).latex
        bounds = [index.start, index.stop, *([index.step] if index.step else [])]
        return "{:}".join(
            f"{{{printer.format_value(bound).latex}}}" if bound else "" for bound in bounds
        )

    def _format_unary(self, expression: syntax.Unary) -> Formula:
        if expression.operator == "not":
            operand = self.format_expression(expression.operand).parenthesize_below(SUM)
            return Formula(rf"\textbf{{not}}\;{operand.latex}", NOT)
        if expression.operator == ".T":
            base = self.format_value(expression.operand, ATOM)
            return Formula(rf"{base.latex}^{{\top}}", POWER, base.has_word_edge)
        operand = self.format_value(expression.operand, PRODUCT)
        return Formula(expression.operator + operand.latex, SIGNED, operand.has_word_edge)

    def _format_arithmetic(self, expression: syntax.Arithmetic) -> Formula:
        left, is_scalar = self.format_value(expression.first), self._is_scalar(expression.first)
        for chained in expression.rest:
            printer = replace(self, inline_fractions=True) if chained.operator == "^" else self
            right = printer.format_value(chained.operand)
            is_elementwise = not is_scalar and not self._is_scalar(chained.operand)
            left = self._format_binary(chained.operator, left, right, is_elementwise)
            is_scalar &= self._is_scalar(chained.operand)
        return left

    def _format_binary(
        self, operator: str, left: Formula, right: Formula, is_elementwise: bool
    ) -> Formula:
        match operator:
            case "+" | "-":
                term = right.parenthesize_below(PRODUCT).latex
                return Formula(f"{left.parenthesize_below(SUM).latex} {operator} {term}", SUM)
            case "^":
                base = left.parenthesize_below(ATOM)
                return Formula(f"{base.latex}^{{{right.latex}}}", POWER, base.has_word_edge)
            case "%":
                operands = (
                    left.parenthesize_below(PRODUCT).latex,
                    right.parenthesize_below(FRACTION).latex,
                )
                return Formula(r" \bmod ".join(operands), SUM)
            case "/" if self.inline_fractions:
                numerator = left.parenthesize_below(PRODUCT).latex
                denominator = right.parenthesize_below(POWER).latex
                return Formula(f"{numerator} / {denominator}", SUM)
            case "/":
                return Formula(rf"\frac{{{left.latex}}}{{{right.latex}}}", FRACTION)
        # Juxtaposition is associative only while no elementwise product is mixed into it.
        left = left.parenthesize_below(SIGNED)
        right = right.parenthesize_below(FRACTION if self.scalar_names else PRODUCT)
        if operator == "*" and is_elementwise:
            return Formula(rf"{left.latex} \odot {right.latex}", SUM)
        resembles_mixed_fraction = left.latex[-1].isdigit() and right.latex.startswith(r"\frac")
        needs_dot = (
            left.has_word_edge
            or right.has_word_edge
            or right.latex[0].isdigit()
            or resembles_mixed_fraction
        )
        separator = r" \cdot " if needs_dot else r"\, "
        return Formula(
            left.latex + separator + right.latex, min(left.precedence, PRODUCT), right.has_word_edge
        )

    def _is_scalar(self, expression: syntax.Expression) -> bool:
        return self.scalar_names is None or self.scalar_names >= set(list_read_names(expression))

    def _format_cases(self, expression: syntax.Expression) -> Formula:
        rows = []
        while isinstance(expression, syntax.Conditional):
            condition = self.format_expression(expression.condition).parenthesize_below(OR).latex
            rows.append(rf"{self._format_case(expression.then)} & \text{{if }} {condition}")
            expression = expression.otherwise
        rows.append(rf"{self._format_case(expression)} & \text{{otherwise}}")
        separator = r" \\[1.5ex] " if any(r"\frac" in row for row in rows) else r" \\ "
        return Formula(r"\begin{cases} " + separator.join(rows) + r" \end{cases}", CASES)

    def _format_case(self, expression: syntax.Expression) -> str:
        latex = self.format_value(expression).latex
        return rf"\displaystyle {latex}" if r"\frac" in latex else latex

    def _format_call(self, call: syntax.Call) -> Formula:
        name, values = call.function.text, [argument.value for argument in call.arguments]
        if not self.is_declared(name) and not any(argument.keyword for argument in call.arguments):
            if name in _NOTATION and len(values) == 1:
                pattern, precedence = _NOTATION[name]
                return Formula(pattern.format(self.format_value(values[0]).latex), precedence)
            if name in _DISTRIBUTIONS and not values:
                return Formula(_DISTRIBUTIONS[name])
            if name == "lerp" and _can_duplicate(values[2]):
                return self._format_arithmetic(_expand_lerp(*values))
        return Formula(
            format_text(name) + add_parentheses(", ".join(self.format_arguments(call))),
            has_word_edge=True,
        )


def _lay_out_list(items: Sequence[str | Sequence[str]]) -> Formula:
    """Lay out formatted items. Nested lists of one length become the rows of a table."""
    rows = [item for item in items if not isinstance(item, str)]
    widths = {len(row) for row in rows}
    if len(rows) == len(items) > 1 and len(widths) == 1 and 0 < min(widths) <= _MAX_TABLE_COLUMNS:
        table = r" \\ ".join(" & ".join(row) for row in rows)
        return Formula(rf"\begin{{bmatrix}} {table} \end{{bmatrix}}")
    texts = (item if isinstance(item, str) else _lay_out_list(item).latex for item in items)
    return Formula(rf"\left[{', '.join(texts)}\right]")


def _format_list_argument(items: ListArgument) -> Formula:
    """Format a list that Python has passed. The middle of a long one is omitted."""

    def format_items(values: ListArgument) -> list[str]:
        if len(values) > _MAX_SHOWN_ITEMS:
            return [*format_items(values[:3]), r"\ldots", *format_items(values[-1:])]
        return [format_constant(value).latex for value in values]

    if len(items) > _MAX_SHOWN_ITEMS:
        return _lay_out_list(format_items(items))
    return _lay_out_list(
        [
            format_items(item) if isinstance(item, tuple) else format_constant(item).latex
            for item in items
        ]
    )


def format_constant(value: float | bool | str | ListArgument) -> Formula:
    if isinstance(value, tuple):
        return _format_list_argument(value)
    if isinstance(value, str):
        return Formula(format_string(value), has_word_edge=True)
    if isinstance(value, bool):
        return Formula(format_text(str(value).lower()), has_word_edge=True)
    latex = format_number(value)
    return Formula(latex, SIGNED if value < 0 else PRODUCT if "^" in latex else ATOM)


def _can_duplicate(expression: syntax.Expression) -> bool:
    """Whether it is short and has no call, which could sample a random value or update a state."""
    nodes = list(walk.iter_nodes(expression))
    return len(nodes) <= 3 and not any(isinstance(node, syntax.Call) for node in nodes)


def _expand_lerp(
    start: syntax.Expression, end: syntax.Expression, weight: syntax.Expression
) -> syntax.Arithmetic:
    def make_binary(
        left: syntax.Expression, operator: str, right: syntax.Expression
    ) -> syntax.Arithmetic:
        return syntax.Arithmetic(
            left, (syntax.ChainedOperand(operator, right, weight.span),), weight.span
        )

    complement: syntax.Expression
    match weight:
        case syntax.Arithmetic(syntax.Constant(1), (syntax.ChainedOperand("-", operand),)):
            complement = operand
        case _:
            complement = make_binary(syntax.Constant(1.0, weight.span), "-", weight)
    return make_binary(make_binary(complement, "*", start), "+", make_binary(weight, "*", end))
