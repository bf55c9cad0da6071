"""`field_coverage.toml` accounts for every optimizer, and the manual states its counts."""

import re
import tomllib
from pathlib import Path

from optdsl import std

ROOT = Path(__file__).parents[2]
COVERAGE = tomllib.loads(Path(__file__).with_name("field_coverage.toml").read_text("utf-8"))
ALGORITHMS, REGISTRY = COVERAGE["algorithms"], COVERAGE["pytorch_optimizer"]
OPTIMIZERS = {name for name in std if std[name].kind == "optimizer"}


def test_each_algorithm_has_its_own_rule():
    assert len(set(ALGORITHMS.values())) == len(ALGORITHMS) == 188
    assert len(set(REGISTRY.values())) == len(REGISTRY) == 131


def test_every_optimizer_is_mapped_or_unlisted():
    assert OPTIMIZERS - {*ALGORITHMS.values(), *REGISTRY.values()} == {*COVERAGE["unlisted_rules"]}


def test_missing_entries_are_listed_and_absent():
    assert COVERAGE["missing"].keys() - {*ALGORITHMS.values(), *REGISTRY.values()} == set()
    assert COVERAGE["missing"].keys() & set(std) == set()


def test_manual_states_current_counts():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = " ".join(word for page in pages for word in page.read_text("utf-8").split())
    names = set(std)
    covered_count = sum(rule in names for rule in ALGORITHMS.values())
    namesake_count = sum(name == rule and rule in names for name, rule in REGISTRY.items())
    assert set(re.findall(r"(\d+) of the 188", text)) == {str(covered_count)}
    assert set(re.findall(r"(\d+) of pytorch_optimizer's 131", text)) == {str(namesake_count)}
