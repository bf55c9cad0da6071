"""Assembles generated functions into a module with its imports and helpers, and loads it."""

import functools
import hashlib
import linecache
import re
from collections.abc import Sequence
from typing import Any

from optdsl.backends.definitions import collect_definitions
from optdsl.backends.python.dialects import COMPUTE_DTYPE, PythonDialect
from optdsl.ir.types import DType

_MAX_LINE_LENGTH = 100
_COMMA_LIST = re.compile(
    r"(?P<head>return |def \w+\(|"
    r".* = (?:yield from )?(?:compute_constants|run_prologue|update_parameter|check_guards)\()"
    r"(?P<items>.+)(?P<tail>\):|[^:])"
)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|, |.""")
# An identifier may contain combining marks, as in `x̂`, which `\w` does not match.
_LIBRARY_PREFIX = re.compile(r"(?<!\w)(?<![^\x00-\x7f])xp\.")
_IMPORTS = {
    r"\bfnmatch\.": "import fnmatch",
    r"\bmath\.": "import math",
    r"\bGenerator\[": "from collections.abc import Generator",
    r"\bAny\b": "from typing import Any",
    r"\bml_dtypes\.": "import ml_dtypes",
}


def assemble_module(
    dialect: PythonDialect, compute_dtype: DType, docstring: str, definitions: Sequence[str]
) -> str:
    definitions = list(map(dialect.translate_source, definitions))
    helpers = collect_definitions(
        "\n".join(definitions), dialect.prelude_paths, dialect.translate_source
    )
    wrapped = ["\n".join(map(_wrap_line, definition.splitlines())) for definition in definitions]
    code = "\n\n\n".join([*wrapped, *helpers])
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, code)]
    aliases = [
        f"{COMPUTE_DTYPE} = xp.{compute_dtype}",
        *([f"Array = {dialect.array_type}"] if helpers else []),
    ]
    head = [f'"""{docstring}"""', "\n".join([*imports, dialect.import_line]), "\n".join(aliases)]
    return _LIBRARY_PREFIX.sub(f"{dialect.alias}.", "\n\n".join(head) + "\n\n\n" + code + "\n")


def _wrap_line(line: str) -> str:
    """Break a long list of parameters, arguments, results or targets at its commas."""
    indent = line[: len(line) - len(line.lstrip())]
    if len(line) <= _MAX_LINE_LENGTH or not (match := _COMMA_LIST.fullmatch(line.lstrip())):
        return line
    head, items, tail = match["head"], match["items"], match["tail"]
    if head == "return ":
        head, items, tail = "return (", items + tail, ")"
        if len(_split_items(items)) == 1:
            return line
    if len(indent + head) > _MAX_LINE_LENGTH and " = " in head:
        targets, _, call = head.partition(" = ")
        head = f"(\n{_fill_lines(targets, indent)}\n{indent}) = {call}"
    return f"{indent}{head}\n{_fill_lines(items, indent)}\n{indent}{tail}"


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas that are outside all brackets and string literals."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == ", " and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return items


def _fill_lines(items: str, indent: str) -> str:
    lines = [indent + "   "]
    for item in _split_items(items):
        if len(lines[-1]) + len(item) + 2 > _MAX_LINE_LENGTH and lines[-1].strip():
            lines.append(indent + "   ")
        lines[-1] += f" {item},"
    return "\n".join(lines)


@functools.lru_cache(maxsize=256)
def load_module(text: str) -> dict[str, Any]:
    """Execute a generated module and return its namespace. Tracebacks can show its source."""
    name = f"<optdsl {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "optdsl_generated"}
    exec(compile(text, name, "exec"), namespace)
    return namespace


@functools.cache
def load_helpers(dialect: PythonDialect, *names: str) -> dict[str, Any]:
    """Return a namespace that defines the prelude functions `names`."""
    calls = "".join(f"# {name}()\n" for name in names)
    return load_module(assemble_module(dialect, DType.FLOAT32, "Helpers.", [calls]))
