"""Lays out a definition as an algorithm box, and boxes as a LaTeX document."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import Definition, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.latex.formulas import format_constant
from optdsl.inspection.latex.statements import StatementPrinter, format_keyword
from optdsl.inspection.latex.symbols import list_bound_names, list_read_names
from optdsl.inspection.latex.text import find_unsupported_characters, format_text

type ArgumentValues = Mapping[str, float | bool | str | ListArgument | Definition]
"""Values to show instead of the defaults. A `Definition` is a schedule or an inner optimizer."""

_MAX_LINE_WIDTH = 76
_TITLES = {"def": "Function"}
# Each page is cropped to its box, so it can be put on a slide unchanged and no line overflows.
_PREAMBLE = r"""\documentclass{article}
\usepackage{amsmath,amssymb}
\hoffset=-1in \voffset=-1in
\newenvironment{rulepage}{\setbox0=\hbox\bgroup$}{$\egroup
  \pdfpagewidth=\dimexpr\wd0+20pt\relax \pdfpageheight=\dimexpr\ht0+\dp0+20pt\relax
  \shipout\vbox{\kern10pt\hbox{\kern10pt\box0}}}
"""


def render_algorithms(roots: Sequence[tuple[Definition, ArgumentValues]]) -> list[str]:
    """Render math-mode LaTeX for each root, then once for each transitive callee."""
    callees = collect_reachable_definitions([definition for definition, _ in roots])[len(roots) :]
    return [
        *(render_algorithm(*root) for root in roots),
        *(render_algorithm(callee, {}) for callee in callees),
    ]


def render_document(boxes: Sequence[str]) -> str:
    pages = "".join(f"\n\\begin{{rulepage}}\n{box}\n\\end{{rulepage}}\n" for box in boxes)
    code_points = (f"{ord(character):04X}" for character in find_unsupported_characters(pages))
    substitutes = "".join(
        f"\\DeclareUnicodeCharacter{{{code_point}}}{{[U+{code_point}]}}\n"
        for code_point in code_points
    )
    return f"{_PREAMBLE}{substitutes}\\begin{{document}}\n{pages}\n\\end{{document}}\n"


def render_algorithm(definition: Definition, values: ArgumentValues) -> str:
    declaration, statement_printer = definition.declaration, StatementPrinter(definition)
    title = format_keyword(_TITLES.get(declaration.kind, declaration.kind.title()))
    description = re.sub(r'"([^"]*)"', r"“\1”", declaration.doc or "").replace("`", "")
    doc = textwrap.wrap(description, _MAX_LINE_WIDTH)
    heading = [
        title + format_text(declaration.name.text),
        *(format_text(line, "textit") for line in doc),
    ]
    hoisted_states = _find_hoistable_states(declaration)
    preface = _format_labelled_list("Input", _format_inputs(declaration, statement_printer, values))
    initial_states = [
        (state.is_global, statement_printer.format_initial_state(state)) for state in hoisted_states
    ]
    for label, is_global in (("State", False), ("Global state", True)):
        items = [
            latex for has_global_scope, latex in initial_states if has_global_scope == is_global
        ]
        preface += _format_labelled_list(label, items)
    body = [statement for statement in declaration.body if statement not in hoisted_states]
    has_loop = declaration.kind == "optimizer"
    statement_printer.add_block(body, int(has_loop))
    lines = [r"\quad " * line.depth + line.latex for line in statement_printer.lines]
    if has_loop:
        lines.insert(
            0,
            format_keyword("for")
            + rf"{statement_printer.current_time} = 1, 2, \ldots\;\,"
            + format_keyword("do"),
        )
    numbered = [rf"{{\scriptstyle {number}}}\quad & {line}" for number, line in enumerate(lines, 1)]
    sections = [
        _align_rows(f"& {line}" for line in heading),
        _align_rows(preface),
        _align_rows(numbered),
    ]
    content = "".join(f"{section} \\\\\n\\hline\n" for section in sections if section)
    return f"\\begin{{array}}{{l}}\n\\hline\n{content}\\end{{array}}"


def _align_rows(rows: Iterable[str]) -> str:
    """An `array` has no padding at its horizontal rules; a strut and a thin last row add it."""
    lines = list(rows)
    if not lines:
        return ""
    lines[0] += r" \rule{0pt}{1.3em}"
    body = " \\\\\n".join(lines)
    return f"\\begin{{aligned}}\n{body} \\\\[-1.1em] {{}} & {{}}\n\\end{{aligned}}"


def _format_inputs(
    declaration: syntax.Declaration, statement_printer: StatementPrinter, values: ArgumentValues
) -> list[str]:
    printer, items = statement_printer.printer, []
    for parameter in declaration.parameters:
        name = parameter.name.text
        item, value = printer.format_name(name).latex, values.get(name)
        if isinstance(value, Definition):
            item += " = " + format_text(value.declaration.name.text)
        elif value is not None:
            item += " = " + format_constant(value).latex
        elif parameter.default:
            item += " = " + printer.format_expression(parameter.default).latex
        items.append(
            item + (r"\;" + format_text(f"({name})") if printer.symbols[name].is_renamed else "")
        )
    if declaration.kind == "optimizer":
        weights = printer.symbols["param"].format_latex("0")
        gradient = printer.format_name("grad").latex
        items[:0] = [rf"\text{{weights }} {weights}", rf"\text{{gradients }} {gradient}"]
    return items


def _find_hoistable_states(declaration: syntax.Declaration) -> list[syntax.StateStatement]:
    """Find the states whose initial values depend only on the inputs, so can precede the loop."""
    available_names = {"param", *builtins.PARAMETER_ATTRIBUTES, *builtins.CONSTANTS}
    available_names |= {parameter.name.text for parameter in declaration.parameters}
    hoisted_states = []
    for statement in declaration.body:
        if isinstance(statement, syntax.StateStatement) and available_names >= set(
            list_read_names(statement)
        ):
            hoisted_states.append(statement)
        available_names -= set(list_bound_names(statement))
        if any(isinstance(node, syntax.CallStatement) for node in walk.iter_nodes(statement)):
            available_names.discard("param")
    return hoisted_states


def _format_labelled_list(label: str, items: Sequence[str]) -> list[str]:
    rows: list[list[str]] = []
    for item in items:
        if not rows or _estimate_display_width([*rows[-1], item]) > _MAX_LINE_WIDTH - len(label):
            rows.append([])
        rows[-1].append(item)
    labels = [format_keyword(f"{label}:"), *[""] * len(rows)]
    return [
        f"{labels[index]} & " + r",\;\; ".join(row) + "," * (index < len(rows) - 1)
        for index, row in enumerate(rows)
    ]


def _estimate_display_width(items: Sequence[str]) -> int:
    """Estimate the rendered width in characters."""
    return len(re.sub(r"\\text\w*|\\[a-zA-Z]+(?=[a-zA-Z])|[\\{}^]", "", ",  ".join(items)))
