"""Snapshots of each load-time diagnostic, together with the source that causes it."""

from pathlib import Path

import pytest

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.render import escape_unprintable, render_diagnostics
from optdsl.frontend.semantic.modules import load_file
from tests.frontend.invalid_rules import CASES_BY_CODE, HELPERS
from tests.golden import GoldenCheck


def collect_diagnostics(content: bytes) -> tuple[Diagnostic, ...]:
    Path("rule.opt").write_bytes(content)
    try:
        return load_file("rule.opt").warnings
    except RuleError as error:
        return error.diagnostics


@pytest.mark.parametrize("code", [code for code in Code if code.startswith(("E0", "E1", "W"))])
def test_load_diagnostic_matches_snapshot(
    code: Code, golden: GoldenCheck, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    Path("helpers.opt").write_text(HELPERS)
    sections = []
    for case in CASES_BY_CODE[code]:
        content = case.encode() if isinstance(case, str) else case
        diagnostics = collect_diagnostics(content)
        assert {diagnostic.code for diagnostic in diagnostics} == {code}, render_diagnostics(
            diagnostics
        )
        source = "\n".join(map(escape_unprintable, content.decode(errors="replace").split("\n")))
        sections.append(
            f"----- source\n{source}----- diagnostics\n{render_diagnostics(diagnostics)}\n"
        )
    golden(f"diagnostics/{code}_{code.name.lower()}.txt", "\n".join(sections))


def test_codes_are_documented() -> None:
    page = (Path(__file__).parents[2] / "docs" / "diagnostics.md").read_text(encoding="utf-8")
    assert [code for code in Code if f"| {code} |" not in page] == []
