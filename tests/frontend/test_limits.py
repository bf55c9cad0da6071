"""Large rules load, and rules that exceed a parsing limit are rejected quickly."""

import pickle
from collections.abc import Callable
from pathlib import Path

import pytest

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.errors import RuleError
from optdsl.frontend import limits
from optdsl.frontend.semantic.modules import load_file, load_text
from tests.frontend.invalid_rules import make_rule_source
from tests.frontend.large_rules import expand_patterns
from tests.support.assertions import assert_call_count_below_limit


def repeat_pattern(count: int, pattern: str) -> str:
    return "".join(expand_patterns(count, pattern))


def make_nested_blocks(depth: int) -> str:
    return make_rule_source(
        *(" " * level + "if lr:" for level in range(depth)), " " * depth + "param = 0"
    )


LARGE_SOURCES: dict[str, Callable[[], str]] = {
    "sum": lambda: make_rule_source("param -= lr" + " + grad" * 5000),
    "elifs": lambda: (
        make_rule_source("if lr: param = 0")
        + repeat_pattern(2000, "    elif lr > {0}: param = {0}\n")
    ),
    "pipe": lambda: make_rule_source("param -= lr" + " |> abs()" * 40),
    "blocks": lambda: make_nested_blocks(limits.MAX_NESTING_DEPTH - 2),
    "call chain": lambda: (
        repeat_pattern(3000, "def f{0}(): return f{1}()\n") + "def f3000(): return 1\n"
    ),
}

OVER_LIMIT_SOURCES: dict[str, Callable[[], str]] = {
    "bytes": lambda: "#" * (limits.MAX_SOURCE_BYTES + 1),
    "tokens": lambda: make_rule_source("x = 1" + "+1" * limits.MAX_TOKENS),
    "name": lambda: make_rule_source("x" * 100_000 + " = 1"),
    "brackets": lambda: make_rule_source("x = " + "(" * 20_000 + "1" + ")" * 20_000),
    "unclosed brackets": lambda: make_rule_source("x = " + "(" * 50_000),
    "blocks": lambda: make_nested_blocks(500),
    "signs": lambda: make_rule_source("x = " + "-" * 90_000 + "1"),
    "powers": lambda: make_rule_source("x = 1" + "^1" * 20_000),
    "transposes": lambda: make_rule_source("x = grad" + ".T" * 20_000),
    "conditionals": lambda: make_rule_source("x = " + "1 if lr else " * 10_000 + "0"),
    "pipe": lambda: make_rule_source("x = grad" + " |> abs()" * 10_000),
    "syntax errors": lambda: make_rule_source(*["x = = 1"] * 10_000),
    "open strings": lambda: '\\"\\\n' * 20_000,
    "unknown names": lambda: (
        make_rule_source() + repeat_pattern(5000, "    some_value_{0} = some_valeu_{0}\n")
    ),
    "cycles": lambda: (
        repeat_pattern(3000, "def f{0}(): return f{1}() + f0()\n") + "def f3000(): return 1\n"
    ),
}


@pytest.mark.parametrize("name", LARGE_SOURCES)
def test_large_rules_load_and_pickle(name: str) -> None:
    module = load_text(LARGE_SOURCES[name]())
    assert module.warnings == ()
    assert list(pickle.loads(pickle.dumps(module)).definitions) == list(module.definitions)


@pytest.mark.parametrize("name", OVER_LIMIT_SOURCES)
def test_limit_error_is_fast_and_short(name: str) -> None:
    text = OVER_LIMIT_SOURCES[name]()
    with assert_call_count_below_limit(), pytest.raises(RuleError) as exc_info:
        load_text(text)
    assert exc_info.value.diagnostics[-1].code == Code.LIMIT
    assert len(str(exc_info.value)) < 100_000


def test_use_depth_is_limited(tmp_path: Path) -> None:
    for index in range(limits.MAX_USE_DEPTH + 1):
        (tmp_path / f"{index}.opt").write_text(f'use "{index + 1}.opt"\ndef f{index}(): return 1')
    (tmp_path / f"{limits.MAX_USE_DEPTH + 1}.opt").write_text(LARGE_SOURCES["blocks"]())
    assert "rule" in pickle.loads(pickle.dumps(load_file(tmp_path / "1.opt"))).definitions
    with pytest.raises(RuleError, match="`use` nests more than"):
        load_file(tmp_path / "0.opt")


@pytest.mark.parametrize(
    ("count", "text", "message"),
    [(limits.MAX_USED_FILES + 1, "", "files"), (4, "#" * (limits.MAX_SOURCE_BYTES // 4), "bytes")],
    ids=["files", "bytes"],
)
def test_used_files_share_the_limits(count: int, text: str, message: str, tmp_path: Path) -> None:
    for index in range(count):
        (tmp_path / f"{index}.opt").write_text(text)
    (tmp_path / "top.opt").write_text(repeat_pattern(count, 'use "{0}.opt"\n'))
    with pytest.raises(RuleError, match=rf"E090.* {message}"):
        load_file(tmp_path / "top.opt")
