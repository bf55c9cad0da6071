"""Runs the manual's examples, follows its links and compares its API reference with the code."""

import inspect
import operator
import re
import warnings
from pathlib import Path

import pytest

import optdsl
from optdsl.compiler import ParameterSpec, emit_source

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
API_REFERENCE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
# Maps each name in a heading to its signature, or to "" if the heading has none.
API_HEADINGS = dict(re.findall(r"^### `([\w.]+)(\(.*\))?`$", API_REFERENCE, re.MULTILINE))
API_ATTRIBUTES = re.findall(r"^- `(\w+\.\w+)`:", API_REFERENCE, re.MULTILINE)
# These have no leading underscore because other modules of the package use them.
INTERNAL_MEMBERS = {
    "Optimizer": "hyperparameters options register_wrapper run_seed set_hyperparameter",
    "Transform": "hyperparameters options",
    "Initializer": "hyperparameters options",
    "Schedule": "accepts_int_step evaluate_array evaluate_scalar hyperparameters traced_arrays",
    "Rule": "definition",
}


def find_code_blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def parametrize_pages(language):
    # The Python in command-line.md needs the files that its commands write; tests/cli runs both.
    pages = [
        page
        for page in PAGES
        if find_code_blocks(page, language) and page.name != "command-line.md"
    ]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@parametrize_pages("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    namespace = {"__name__": "example"}
    for number, block in enumerate(find_code_blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), namespace)
    assert len(namespace) > 2


@parametrize_pages("opt")
def test_rules_load_without_warnings(page):
    with warnings.catch_warnings(action="error"):
        assert all(list(optdsl.loads(block)) for block in find_code_blocks(page, "opt"))


def test_readme_shows_demo_rule():
    (block,) = find_code_blocks(ROOT / "README.md", "opt")
    assert block in (ROOT / "examples" / "cautious.opt").read_text(encoding="utf-8")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_local_links(page):
    """Return the path and the anchor of each link. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in list_local_links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_readme_links_every_page():
    assert set(PAGES[1:]) <= {ROOT / path for path, _ in list_local_links(ROOT / "README.md")}


def format_signature(function):
    """Return the signature without `self` and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("name", API_HEADINGS)
def test_api_signature_matches_code(name):
    member = operator.attrgetter(name)(optdsl)
    if API_HEADINGS[name] or inspect.isfunction(member):
        assert API_HEADINGS[name] == format_signature(member)


def test_api_reference_lists_every_export():
    assert {name for name in API_HEADINGS if "." not in name} == set(optdsl.__all__)


@pytest.fixture(scope="module")
def api_instances():
    """An instance of each public class, since `dir` of a class omits instance attributes."""
    with pytest.raises(optdsl.RuleError) as raised:
        optdsl.loads("optimizer")
    std = optdsl.std
    rule_objects = [std.sgd, std.sgd(), std.momentum(), std.zeros(), std.cosine(1, 10)]
    other_objects = [optdsl.Parameters({}), optdsl.Trace("", {}, []), raised.value.diagnostics[0]]
    return [*rule_objects, *other_objects, raised.value]


def test_api_reference_lists_every_public_member(api_instances):
    expected = set()
    for instance in api_instances:
        class_name = type(instance).__name__
        excluded = {*dir(Exception), *INTERNAL_MEMBERS.get(class_name, "").split()}
        expected |= {
            f"{class_name}.{name}"
            for name in set(dir(instance)) - excluded
            if name == "__call__" or not name.startswith("_")
        }
    assert {name for name in (*API_HEADINGS, *API_ATTRIBUTES) if "." in name} == expected


def test_architecture_listings_match_compiler_output():
    page = Path(__file__).parents[1] / "docs" / "architecture.md"
    (source,) = find_code_blocks(page, "opt")
    arguments = optdsl.loads(source).heavy_ball().hyperparameters.resolve_group()
    parameter = ParameterSpec("weight", (4, 3))
    output = " ".join(
        emit_source(target, arguments.invocation, arguments.numeric_values, parameter)
        for target in ("ir", "c")
    )
    for listing in find_code_blocks(page, "text"):
        assert " ".join(listing.split()) in " ".join(output.split())
