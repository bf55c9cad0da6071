"""The formatter's layout, and its properties on the library and on random rules."""

import random
import re
from pathlib import Path

import pytest

from optdsl.compiler.validate import generate_sample_invocations
from optdsl.diagnostics.errors import RuleError
from optdsl.editor.formatter.files import format_source
from optdsl.editor.lsp.documents import Document
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import ParameterSpec
from optdsl.frontend.semantic.modules import LIBRARY_DIRECTORY, load_text
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.frontend.syntax.indentation import split_logical_lines
from optdsl.frontend.syntax.parser import list_tokens, parse_source
from optdsl.frontend.syntax.source_files import make_source
from optdsl.ir.printer import format_program
from tests.property.random_rules import RuleGenerator

LIBRARY_PATHS = sorted(LIBRARY_DIRECTORY.rglob("*.opt"))
TOUR_PATH = Path(__file__).parents[1] / "frontend" / "tour.opt"
COMMENT_MARKER = re.compile(r"# comment \d+")


def format_text(text):
    return format_source(make_source("rule.opt", text))


def lower_rules(text):
    """Return each rule's IR with every node's label, which seeds its samples, or its errors."""
    results = []
    for definition in load_text(text).local_definitions:
        for invocation, values in generate_sample_invocations(definition):
            try:
                program = lower_rule(invocation, values, ParameterSpec("weight", (8, 4))).program
            except RuleError as error:
                results.append([diagnostic.code for diagnostic in error.diagnostics])
            else:
                results.append((format_program(program), [node.label for node in program.body]))
    return results


def add_parentheses(text, generator):
    insertions = []
    for declaration in parse_source(make_source("rule.opt", text)).declarations:
        for statement in walk.iter_nodes(declaration):
            value = getattr(statement, "value", None) or getattr(statement, "condition", None)
            if not isinstance(statement, syntax.Statement) or value is None:
                continue
            for node in walk.iter_nodes(value):
                is_expression = node.span.start > statement.span.start and (
                    not isinstance(node, syntax.ListLiteral) or node.has_brackets
                )
                is_owner = text[node.span.end : node.span.end + 1] == "."
                if is_expression and not is_owner and generator.random() < 0.15:
                    insertions += [(node.span.start, "("), (node.span.end, ")")]
    for offset, parenthesis in sorted(insertions, reverse=True):
        text = text[:offset] + parenthesis + text[offset:]
    return text


def perturb_whitespace(text, generator, comment_probability):
    """Change the indentation and the spacing, and replace the comments with numbered ones."""
    collector, parts, depth = DiagnosticCollector(), [], 0
    lines, _ = split_logical_lines(list_tokens(make_source("", text), collector), collector)
    unit = generator.choice([" ", "  ", "\t", " " * 8])

    def end_line():
        parts.append(f"# comment {len(parts)}" * (generator.random() < comment_probability) + "\n")
        while generator.random() < comment_probability:
            parts.append(unit * generator.randrange(4))
            parts.append(generator.choice(["\n", f"# comment {len(parts)} \n"]))

    for line in lines:
        depth += sum(1 if token.type == "INDENT" else -1 for token in line.indent_tokens)
        parts.append(unit * depth)
        bracket_depth = 0
        for token, next_token in zip(line.tokens, line.tokens[1:], strict=False):
            parts.append(token.span.text + generator.choice([" ", "  ", "\t", "\xa0"]))
            bracket_depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
            can_break = bracket_depth and "." not in (token.text, next_token.text)
            if can_break and generator.random() < 0.15:
                end_line()
        end_line()
    return "".join(parts)


def check_properties(text, seed):
    generator, expected_ir = random.Random(seed), lower_rules(text)
    formatted = format_text(text)
    assert format_text(formatted) == formatted
    assert lower_rules(formatted) == expected_ir

    respaced = perturb_whitespace(text, generator, 0)
    assert format_text(respaced) == format_text(perturb_whitespace(formatted, generator, 0))

    perturbed = perturb_whitespace(add_parentheses(text, generator), generator, 0.3)
    formatted = format_text(perturbed)
    assert format_text(formatted) == formatted
    assert lower_rules(formatted) == expected_ir
    assert Document(Path("rule.opt"), perturbed).format_text() == formatted
    assert COMMENT_MARKER.findall(formatted) == COMMENT_MARKER.findall(perturbed)


def mark_exhaustive(values, stride):
    """Only one of each `stride` values runs by default."""
    return [
        pytest.param(value, marks=[pytest.mark.exhaustive] if index % stride else [])
        for index, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    "path", mark_exhaustive([TOUR_PATH, *LIBRARY_PATHS], 20), ids=lambda path: path.stem
)
def test_properties_hold_on_library(path):
    check_properties(path.read_text(encoding="utf-8"), seed=path.stem)


@pytest.mark.parametrize("seed", mark_exhaustive(range(60), 30))
def test_properties_hold_on_random_rules(seed):
    text = RuleGenerator(seed).generate_rule()
    check_properties(text, seed)
    assert max(map(len, format_text(text).splitlines())) <= 100


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x=a**-2+ - b .T@c [ 1 : , :: -1 , ... ]", "x = a^-2 + -b.T @ c[1:, ::-1, ...]"),
        ("x=((a))*((b+c))+f((d+e),k=(1),)", "x = a * (b + c) + f(d + e, k = 1)"),
        ("x=(1)[0]+(2).T+((3)|>f())", "x = (1)[0] + 2.T + ((3) |> f())"),
        ("return(a),-b", "return a, -b"),
        ("x=not(a in[1])and a not in['b','\"']", 'x = not (a in [1]) and a not in ["b", \'"\']'),
        ("for a,b in(c):metric  m=inner . lr", "for a, b in c:\n        metric m = inner.lr"),
        ("if(a):return#done", "if a:\n        return  #done"),
        ("global  state β₁=1_0E3", "global state β₁ = 1_0E3"),
        ("x←a×bᵀ−(a≤b) # a×b", "x = a * b.T - (a <= b)  # a×b"),
        ("x=f(a,#one\n#two\nb)", "x = f(a,  #one\n          #two\n          b)"),
        (
            "x=[#one\na+#two\nb,#three\n]",
            "x = [  #one\n        a  #two\n        + b  #three\n    ]",
        ),
        (f"x={'a' * 50}+{'b' * 50}", f"x = ({'a' * 50}\n         + {'b' * 50})"),
        (f"x={'f' * 50}({'b' * 50})", f"x = {'f' * 50}(\n        {'b' * 50}\n    )"),
        ("'''One.\n\n\tTwo.\n\t  Three.\n'''", '"""One.\n\n    Two.\n      Three.\n    """'),
    ],
)
def test_statement_layout(statement, expected):
    assert format_text(f"optimizer o( ):\n {statement}") == f"optimizer o():\n    {expected}\n"


def test_docstring_is_indented_only_after_line_feeds():
    text = 'def f(x):\n    """One.\n    Two\f three\u2028 four.\n    """\n    return x\n'
    assert format_text(text) == text


def test_comments_and_blank_lines_keep_their_blocks():
    text = (
        "\n\n# header\n\n\nuse 'a.opt'\ndef f(x):\n\n  if x:\n    x = 1\n    # end of if\n"
        "  # before else\n  else:\n# in else\n    x = 2\n\n\n  return x\n# about g\n"
        "def g(x): return x\n  # last\n\n"
    )
    assert format_text(text) == (
        '# header\n\nuse "a.opt"\n\ndef f(x):\n    if x:\n        x = 1\n        # end of if\n'
        "    # before else\n    else:\n        # in else\n        x = 2\n\n    return x\n\n"
        "# about g\ndef g(x):\n    return x\n\n# last\n"
    )


@pytest.mark.parametrize(("text", "expected"), [("", ""), (" \n", ""), ("  # a ", "# a\n")])
def test_file_without_declarations(text, expected):
    assert format_text(text) == expected
