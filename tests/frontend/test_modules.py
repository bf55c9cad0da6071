"""`use` imports, the scope of the standard library, and pickling of modules."""

import copy
import os
import pickle
from pathlib import Path

import pytest

from optdsl.diagnostics.errors import Error, RuleError
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic import modules
from optdsl.frontend.semantic.checker import check_recursion
from optdsl.frontend.semantic.library_index import LibraryIndex
from optdsl.frontend.semantic.modules import (
    find_library_definition,
    list_library_names,
    load_file,
    load_text,
)


def make_function_source(name: str, value: str = "1") -> str:
    return f"def {name}():\n    return {value}\n"


def write_rule_files(directory: Path, **files: str) -> None:
    directory.mkdir(exist_ok=True)
    for name, text in files.items():
        (directory / f"{name}.opt").write_text(text)


def collect_errors(path: Path) -> list[tuple[str, str]]:
    with pytest.raises(RuleError) as exc_info:
        load_file(path)
    return [
        (Path(diagnostic.span.source.name).stem, diagnostic.code)
        for diagnostic in exc_info.value.diagnostics
    ]


@pytest.fixture
def library(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Replace the standard library with a small one, whose invalid file must never be parsed."""
    write_rule_files(
        tmp_path / "library",
        first=make_function_source("_private")
        + make_function_source("first", "second() + _private()"),
        second=make_function_source("second"),
        unparsed="def unparsed(:\n",
    )
    index = LibraryIndex(tmp_path / "library", is_checkout=True)
    monkeypatch.setattr(modules, "LIBRARY_INDEX", index)


def test_diamond_import_loads_base_once(tmp_path: Path) -> None:
    write_rule_files(
        tmp_path,
        base=make_function_source("base"),
        top='use "sub/left.opt"\nuse "right.opt"\n' + make_function_source("top"),
    )
    write_rule_files(tmp_path, right='use "base.opt"\n' + make_function_source("right", "base()"))
    write_rule_files(
        tmp_path / "sub", left='use "../base.opt"\n' + make_function_source("left", "base()")
    )
    top = load_file(tmp_path / "top.opt")
    assert list(top.definitions) == ["base", "left", "right", "top"]
    assert top.local_definitions == (top.resolve_name("top"),)
    for module in (top, pickle.loads(pickle.dumps(top))):
        left, right = module.definitions["left"].module, module.definitions["right"].module
        assert left.resolve_name("base") is right.resolve_name("base") is module.definitions["base"]
        assert left.resolve_name("top") is None


def test_load_text_resolves_use_from_working_directory(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    write_rule_files(tmp_path, base=make_function_source("base"))
    monkeypatch.chdir(tmp_path)
    assert list(load_text('use "base.opt"\nuse "./base.opt"').definitions) == ["base"]


def test_errors_of_all_files_are_reported_together(tmp_path: Path) -> None:
    write_rule_files(
        tmp_path,
        a=make_function_source("same"),
        b=make_function_source("same", "x"),
        c="def broken(\n",
        d='use "top.opt"',
    )
    uses = "".join(f'use "{name}.opt"\n' for name in "abcd")
    write_rule_files(tmp_path, top=uses + make_function_source("top", "broken() + y"))
    assert collect_errors(tmp_path / "top.opt") == [
        *[("b", "E101"), ("c", "E003"), ("d", "E011"), ("top", "E104"), ("top", "E101")]
    ]


def test_only_regular_files_are_read(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    names = ["pipe", "loop", ".", "missing", "nul\0"]
    write_rule_files(tmp_path, top="".join(f'use "{name}"\n' for name in names))
    assert collect_errors(tmp_path / "top.opt") == [("top", "E010")] * len(names)
    for name in names:
        with pytest.raises(Error, match="cannot read"):
            load_file(tmp_path / name)


@pytest.mark.usefixtures("library")
def test_local_names_shadow_library_only_in_their_file() -> None:
    module = load_text(make_function_source("second", "first()"))
    first = module.resolve_name("first")
    assert first is not None
    assert module.resolve_name("second") is module.local_definitions[0]
    assert first.module.resolve_name("second") is find_library_definition("second")
    assert first.module.resolve_name("_private") is not None
    assert module.resolve_name("_private") is module.resolve_name("sqrt") is None
    assert list_library_names() == ["first", "second", "unparsed"]


@pytest.mark.usefixtures("library")
def test_library_definitions_pickle_by_name() -> None:
    first = find_library_definition("first")
    assert first is not None
    for original in (first, first.module, first.module.resolve_name("_private")):
        assert len(pickle.dumps(original)) < 200
        assert pickle.loads(pickle.dumps(original)) is copy.deepcopy(original) is original


def test_standard_library_passes_checker() -> None:
    """Loading a standard rule skips the checker, so this test is the only check."""
    loaded = [load_file(path) for path in sorted(modules.LIBRARY_DIRECTORY.rglob("*.opt"))]
    assert [warning for module in loaded for warning in module.warnings] == []
    declarations = [
        definition.declaration for module in loaded for definition in module.local_definitions
    ]
    public = [
        declaration for declaration in declarations if not declaration.name.text.startswith("_")
    ]
    assert sorted(declaration.name.text for declaration in public) == list_library_names()
    collector = DiagnosticCollector()
    check_recursion(declarations, collector)
    assert collector.errors == []
