"""The library's names and docstrings, and the page that is generated from them."""

import re
import runpy
from pathlib import Path

from optdsl import std
from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import LIBRARY_DIRECTORY

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_generated_files_are_up_to_date():
    generator = runpy.run_path(str(DOCS_DIRECTORY / "scripts" / "generate_library.py"))
    stale_files = [
        path.name
        for path, text in generator["render_files"]().items()
        if path.read_text(encoding="utf-8") != text
    ]
    assert stale_files == [], "run `python docs/scripts/generate_library.py`"


def test_library_page_links_each_rule_once():
    generated_page = (DOCS_DIRECTORY / "library.md").read_text(encoding="utf-8")
    links = re.findall(r"^\| \[`(\w+)`\]\((.*?)\)", generated_page, re.MULTILINE)
    assert sorted(name for name, _ in links) == list(std)
    for name, link in links:
        assert f" {name}(" in (DOCS_DIRECTORY / link).read_text(encoding="utf-8")


def test_all_rules_have_docstrings():
    assert [name for name in std if not std[name].__doc__] == []


def test_rule_names_do_not_shadow_builtins():
    builtin_names = {
        *builtins.FUNCTIONS,
        *builtins.PARAMETER_ATTRIBUTES,
        *builtins.CONSTANTS,
        *builtins.RESERVED,
    }
    assert builtin_names.isdisjoint(std)


def test_rule_lines_fit_in_100_columns():
    texts = (path.read_text(encoding="utf-8") for path in LIBRARY_DIRECTORY.rglob("*.opt"))
    assert [line for text in texts for line in text.splitlines() if len(line) > 100] == []


def test_guide_recommends_existing_rules():
    guide = (DOCS_DIRECTORY / "choosing.md").read_text(encoding="utf-8")
    cells = " ".join(re.findall(r"^\| (`.*?) \|", guide, re.MULTILINE))
    names = set(re.findall(r"`(\w+)`", cells))
    assert "adamw" in names
    assert names - set(std) == set()
