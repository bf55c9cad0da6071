"""Selects the prelude functions that generated source calls."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

_C_FUNCTION = r"^OD_INLINE \w+ (\w+)\("
_PYTHON_FUNCTION = r"^def (\w+)\("


@functools.cache
def read_definitions(path: Path) -> dict[str, str]:
    """Return a file's functions by name. One blank line separates them in C, and two in Python."""
    separator, pattern = (
        ("\n\n\n", _PYTHON_FUNCTION) if path.suffix == ".py" else ("\n\n", _C_FUNCTION)
    )
    blocks = (block.strip() for block in path.read_text(encoding="utf-8").split(separator))
    return {
        match[1]: block for block in blocks if (match := re.search(pattern, block, re.MULTILINE))
    }


def collect_definitions(
    text: str, paths: Iterable[Path], translate_source: Callable[[str], str] = str
) -> list[str]:
    """Return the definitions that `text` calls, directly or transitively, in file order.

    Each has passed through `translate_source`. Of two with one name, the later file's is used.
    """
    definitions = {name: block for path in paths for name, block in read_definitions(path).items()}
    called_names: set[str] = set()
    pending = [text]
    while pending:
        callees = definitions.keys() & re.findall(r"(?<![.\w])(\w+)\(", pending.pop())
        for name in callees - called_names:
            definitions[name] = translate_source(definitions[name])
            pending.append(definitions[name])
        called_names |= callees
    return [block for name, block in definitions.items() if name in called_names]
