"""Syntax trees, equivalent source forms and error recovery of the parser."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend.semantic.modules import load_file
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.parser import parse_source
from optdsl.frontend.syntax.walk import find_calls
from tests.frontend.fuzz import TOUR, collect_load_codes, generate_corrupted_source


def strip_spans(node: object) -> object:
    """Convert a syntax tree to nested lists without source spans."""
    if isinstance(node, tuple):
        return [strip_spans(child) for child in node]
    if dataclasses.is_dataclass(node):
        values = tuple(value for value in vars(node).values() if not isinstance(value, Span))
        return type(node).__name__, strip_spans(values)
    return node


def parse_declaration(*lines: str) -> syntax.Declaration:
    text = "def f(x):\n" + "".join(f"    {line}\n" for line in lines)
    return parse_source(Source("test", text)).declarations[0]


def parse_expression(text: str) -> syntax.Expression:
    (statement,) = parse_declaration(f"y = {text}").body
    assert isinstance(statement, syntax.Assign)
    return statement.value


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("-2^2", "-(2^2)"),
        ("2^3^2", "2^(3^2)"),
        ("2**-x * y", "(2^(-x)) * y"),
        ("a + b * c @ d", "a + (b * c @ d)"),
        ("-x.T^2", "-((x.T)^2)"),
        ("not a < b + 1", "not (a < (b + 1))"),
        ("not a in [1] or b and c", "(not (a in [1])) or (b and c)"),
        ("a if b else c if d else e", "a if b else (c if d else e)"),
        ("x |> f(a, k = b) |> g()", "g(f(x, a, k = b))"),
        ("f(x |> g(), (a + b) |> h())", "f(g(x), h(a + b))"),
        ("f(1_000., .5, 1E-3)", "f(1000, 0.5, 0.001)"),
        ("\N{MICRO SIGN} + ｘ", "\N{GREEK SMALL LETTER MU} + x"),
        ("'a\\'b'", '"a\'b"'),
        ("like + iffy", "(like) + (iffy)"),
    ],
)
def test_expression_parses_like_equivalent(text: str, equivalent: str) -> None:
    assert strip_spans(parse_expression(text)) == strip_spans(parse_expression(equivalent))


def test_operators_of_equal_precedence_are_flat() -> None:
    node = parse_expression("a - (b + c) + d")
    assert isinstance(node, syntax.Arithmetic)
    assert [(chained.span.text, chained.operand.span.text) for chained in node.rest] == [
        ("-", "(b + c)"),
        ("+", "d"),
    ]


def test_augmented_assignment_groups_its_right_side() -> None:
    assert strip_spans(parse_declaration("x *= a + b")) == strip_spans(
        parse_declaration("x = x * (a + b)")
    )


def test_description_is_dedented_and_keeps_latex() -> None:
    node = parse_declaration('"""One.', "", 'Two, \\alpha "q".', '"""', "return x")
    assert node.doc is not None
    assert node.doc.strip() == 'One.\n\nTwo, \\alpha "q".'
    assert len(node.body) == 1


def test_find_calls_returns_source_order() -> None:
    text = "def f(x = a()):\n    return (b(c()) |> d()) if e() else g()\n"
    calls = find_calls(parse_source(Source("test", text)).declarations[0])
    assert "".join(call.function.text for call in calls) == "abcdeg"


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("    ", "  "),
        lambda text: text.replace(":\n", ":  \n\n  # note\n \t\n"),
        lambda text: text.replace(" = ", "\xa0=\xa0").replace("    state", "\xa0\xa0  state"),
        lambda text: text.rstrip(),
        lambda text: text + "    # the end",
    ],
)
def test_whitespace_and_line_endings_do_not_change_tree(
    reformat: Callable[[str], str], tmp_path: Path
) -> None:
    path = tmp_path / "tour.opt"
    path.write_bytes(reformat(TOUR).encode())
    loaded = tuple(definition.declaration for definition in load_file(path).local_definitions)
    assert strip_spans(loaded) == strip_spans(parse_source(Source("test", TOUR)).declarations)


def test_invalid_lines_are_reported_once() -> None:
    text = "def f(x)\n    y = (x\n    z = x x\n    return x²\ndef g(x):\n    x\n      return 1\n"
    with pytest.raises(RuleError) as exc_info:
        parse_source(Source("test", text))
    assert [diagnostic.line for diagnostic in exc_info.value.diagnostics] == [1, 2, 3, 4, 6, 7]


def test_threads_share_the_parser() -> None:
    with ThreadPoolExecutor(8) as pool:
        trees = list(pool.map(lambda _: strip_spans(parse_source(Source("test", TOUR))), range(32)))
    assert all(tree == trees[0] for tree in trees)


def test_parser_recovers_from_corrupt_or_unwritable_cache(tmp_path: Path) -> None:
    def assert_loads_with_cache(cache: Path) -> None:
        code = (
            "from optdsl.frontend.semantic.modules import load_text; load_text('def f(): return 1')"
        )
        environment = os.environ | {"OPTDSL_CACHE_DIR": str(cache)}
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")

    assert_loads_with_cache(tmp_path)
    files = list(tmp_path.glob("*/*"))
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    assert_loads_with_cache(tmp_path)
    assert files
    assert all(file.stat().st_size > 100 for file in files)
    assert_loads_with_cache(files[0] / "below a file")


def test_corrupted_rules_get_diagnostics() -> None:
    codes = {
        code for seed in range(600) for code in collect_load_codes(generate_corrupted_source(seed))
    }
    assert {"E001", "E003", "E004", "E101", "E103"} <= codes
