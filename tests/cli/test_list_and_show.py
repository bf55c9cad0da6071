"""`list` and `show`."""

import dataclasses
from unittest.mock import Mock

import pytest

import optdsl
from optdsl import std
from optdsl.cli import library_summary
from optdsl.cli.main import app
from optdsl.diagnostics.source import Span
from optdsl.frontend.syntax import walk

HELPERS = """\
def _unused(x):
    return x

def _inner(x):
    return (
        2 * x
    )

# Why it is so.
def _outer(x):
    return _inner(x)  # A remark.

optimizer mine(lr = 1):
    if ndim > 1:

        param -= lr * _outer(
            grad
)
    else:
        adamw(lr)

# About the next one.
optimizer other():
    param -= grad
"""


def strip_spans(node):
    if isinstance(node, tuple):
        return [strip_spans(child) for child in node if not isinstance(child, Span)]
    return strip_spans(tuple(vars(node).values())) if dataclasses.is_dataclass(node) else node


def parse_listing(text):
    """Map each listed name to its section's title and the words after the name."""
    rows, title = {}, None
    for line in text.splitlines()[:-1]:
        if line.startswith(" "):
            name, *words = line.split()
            rows[name] = (title, words)
        elif line:
            title = line
    return rows


def test_list_groups_every_rule_by_kind_and_family(run_cli):
    rows = parse_listing(run_cli("list").out)
    assert sorted(rows) == list(std)
    for name, (title, words) in rows.items():
        rule, (kind, _, family) = std[name], title.partition(": ")
        assert kind.lower().removesuffix("s").replace("function", "def") == rule.kind
        assert bool(family) == (rule.kind == "optimizer")
        assert f"/{family}" in rule.definition.module.source.name
        assert " ".join(words).endswith(" ".join(rule.__doc__.split()))
    assert [rows[name][1][:2] for name in ("sgd", "lion", "adamw", "ema")] == [
        [size, "B"] for size in ("0", "4", "8", "4")
    ]


@pytest.mark.parametrize(
    ("arguments", "included", "excluded"),
    [
        (["--family", "sign"], {"lion", "rprop"}, {"adamw", "cosine"}),
        (["--max-state-bytes", "4"], {"lion", "sgd", "adafactor"}, {"adamw", "cosine"}),
        (["--max-state-bytes", "4", "--family", "sign"], {"lion"}, {"sgd", "rprop"}),
        (["--search", "DEFAZIO adamw"], {"schedule_free_adamw"}, {"adamw", "madgrad"}),
        (["schedules", "--search", "cosine"], {"warmup_cosine"}, {"linear"}),
    ],
)
def test_list_filters_combine(run_cli, arguments, included, excluded):
    names = parse_listing(run_cli("list", *arguments).out).keys()
    assert included <= names and names.isdisjoint(excluded)


def test_list_reports_empty_result(run_cli):
    assert run_cli("list", "schedules", "--family", "adam").out == "No rule matches.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--family", "adams"], "`--family` must be one of adam, .* not 'adams'"),
        (["--max-state-bytes", "-1"], "must be at least 0, not -1"),
        (["--max-state-bytes", "nan"], "must be at least 0, not nan"),
    ],
)
def test_list_rejects_invalid_filter(arguments, message):
    with pytest.raises(optdsl.Error, match=message):
        app(["list", *arguments], standalone_mode=False)


def test_summary_is_derived_only_if_its_files_changed(monkeypatch, tmp_path):
    summaries = library_summary.load_summaries()
    stale = [
        dataclasses.replace(summary, state_bytes=-1, checksum=0)
        if summary.name == "lion"
        else summary
        for summary in summaries
        if summary.name != "sgd"
    ]
    monkeypatch.setattr(library_summary, "SUMMARIES_PATH", tmp_path / "summaries.jsonl")
    library_summary.SUMMARIES_PATH.write_text(library_summary.render_summaries(stale))
    derive_summary = Mock(wraps=library_summary.derive_summary)
    monkeypatch.setattr(library_summary, "derive_summary", derive_summary)
    assert library_summary.load_summaries() == summaries
    assert [call.args for call in derive_summary.call_args_list] == [("lion",), ("sgd",)]


def test_list_filters_by_kind(run_cli):
    out = run_cli("list", "schedules").out
    assert "cosine" in out
    assert "Optimizers" not in out


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["soap", "muon_adamw", "mps_adam", "ema", "he_normal", "cosine"], id="sample"),
        pytest.param(list(std), id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_show_prints_loadable_file(run_cli, write_file, names):
    for name in names:
        saved = optdsl.load(write_file(run_cli("show", name).out))
        assert list(saved)[-1] == name
        assert run_cli("check", "rule.opt").out == "rule.opt: ok\n", name
        for saved_name in saved:
            original = std[name].definition.module.resolve_name(saved_name).declaration
            assert strip_spans(saved[saved_name].definition.declaration) == strip_spans(original)
            for call in walk.find_calls(original):
                assert call.function.text in list(saved) or not call.function.text.startswith("_")


def test_show_keeps_required_helpers_and_comments(run_cli, write_file):
    comment, _, rest = run_cli("show", f"{write_file(HELPERS)}:mine").out.partition("\n\n")
    assert comment.startswith("#")
    assert "adamw" in comment
    assert rest == HELPERS[HELPERS.index("def _inner") : HELPERS.index("\n# About")]
