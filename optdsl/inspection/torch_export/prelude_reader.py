"""Selects the helpers, methods and imports that a generated module uses."""

import ast
import builtins
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from optdsl.inspection.torch_export.layout import format_statement
from optdsl.runtime.facts import names as fact_names

_PRELUDE_DIRECTORY = Path(__file__).with_name("prelude")
_PATHS = (
    *(_PRELUDE_DIRECTORY / name for name in ("optimizers.py", "tensors.py")),
    Path(fact_names.__file__),
    *(_PRELUDE_DIRECTORY / name for name in ("model.py", "context.py")),
)
_INSTANCE_CLASSES = {"context": "Context", "model": "ModelStep"}
"""The class of the variables and attributes that have these names."""


@dataclass(frozen=True)
class _Definition:
    """A top-level definition, or a method, whose name is `Class.method`."""

    text: str
    references: frozenset[str]


def find_used_names(source: str) -> set[str]:
    """Return the names that `source` reads, directly or through helpers."""
    _, definitions = _read_prelude()
    used: set[str] = set()
    pending = set(_find_references(source))
    while pending:
        used.add(name := pending.pop())
        if name in definitions:
            pending |= definitions[name].references - used
    return used


def collect_helpers(source: str) -> tuple[list[str], list[str]]:
    """Return the import lines and the top-level definitions that `source` needs."""
    (imports, definitions), used = _read_prelude(), find_used_names(source)
    blocks: dict[str, list[str]] = {}
    for name, definition in definitions.items():
        if name in used:
            blocks.setdefault(name.partition(".")[0], []).append(definition.text)
    lines = sorted(imports[name] for name in used & imports.keys() - {"torch"})
    lines.sort(key=lambda line: line.startswith("from"))
    if "torch" in used:
        lines += [""] * bool(lines) + [imports["torch"]]
    return lines, ["\n\n".join(parts) for parts in blocks.values()]


def list_global_names() -> set[str]:
    """Return the module-level names that a helper can define or read."""
    imports, definitions = _read_prelude()
    references = {name for definition in definitions.values() for name in definition.references}
    return {*imports, *definitions, *(references & vars(builtins).keys())}


def _find_references(source: str, class_name: str = "") -> Iterator[str]:
    classes = {**_INSTANCE_CLASSES, "self": class_name}
    for node in ast.walk(ast.parse(f"class _:\n{source}" if class_name else source)):
        match node:
            case ast.Name(id=name):
                yield name
            case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name):
                yield f"{classes.get(owner)}.{name}"


@functools.cache
def _read_prelude() -> tuple[dict[str, str], dict[str, _Definition]]:
    """Return the import line of each imported name, and the definitions in file order."""
    imports: dict[str, str] = {}
    definitions: dict[str, _Definition] = {}
    for path in _PATHS:
        lines = (source := path.read_text(encoding="utf-8")).split("\n")
        for node in ast.parse(source).body:
            match node:
                case ast.Import():
                    imports |= {x.name: f"import {x.name}" for x in node.names}
                case ast.ImportFrom(module=str(module)) if not module.startswith("optdsl"):
                    imports |= {x.name: f"from {module} import {x.name}" for x in node.names}
                case (
                    ast.FunctionDef(name=name)
                    | ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    definitions[name] = _read_definition(node, lines)
                case ast.ClassDef(name=name, body=[docstring, *methods]):
                    text = "\n".join(lines[node.lineno - 1 : docstring.end_lineno])
                    definitions[name] = _Definition(text, frozenset([f"{name}.__init__"]))
                    for method in methods:
                        assert isinstance(method, ast.FunctionDef)
                        definitions[f"{name}.{method.name}"] = _read_definition(method, lines, name)
    return imports, definitions


def _read_definition(root: ast.stmt, file_lines: list[str], class_name: str = "") -> _Definition:
    """Remove the type annotations, which the generated functions lack too."""
    start = min(node.lineno for node in (root, *getattr(root, "decorator_list", ()))) - 1
    lines = {index: file_lines[index] for index in range(start, root.end_lineno or 0)}
    for node in ast.walk(root):
        if isinstance(node, ast.AnnAssign):
            lines[node.lineno - 1] = re.sub(r": .*? = ", " = ", lines[node.lineno - 1], count=1)
        elif isinstance(node, ast.FunctionDef):
            for argument in (x for x in ast.walk(node.args) if isinstance(x, ast.arg)):
                argument.annotation = None
            header = f"def {node.name}({ast.unparse(node.args)}):"
            index = node.lineno - 1
            while not lines.pop(index).endswith(":"):
                index += 1
            lines[index] = "\n".join(format_statement(header, node.col_offset // 4))
    text = "\n".join(lines[index] for index in sorted(lines))
    return _Definition(text, frozenset(_find_references(text, class_name)))
