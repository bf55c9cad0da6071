"""Finds the file that declares a library rule, without reading the other files.

The generated `index.txt` has a line for each public name. A name that it lacks is looked up in the
files that it does not mention. In a checkout any file may have changed, so there a name that it
lacks or misplaces is looked up in all the files.
"""

import os
import re
from functools import cached_property
from pathlib import Path

from optdsl.frontend.semantic.builtins import FUNCTIONS
from optdsl.frontend.syntax.ast import DECLARATION_KINDS

_PUBLIC_DECLARATION = rf"(?m)^(?:{'|'.join(DECLARATION_KINDS)}) +([^\W_]\w*) *\("


class LibraryIndex:
    """Maps public names to the paths of their files, relative to `directory`."""

    def __init__(self, directory: Path, is_checkout: bool) -> None:
        self.directory = directory
        self.path = directory / "index.txt"
        self._is_checkout = is_checkout
        self._names_by_file: dict[str, list[str]] = {}

    def find_file(self, name: str) -> str | None:
        # No library rule has the name of a built-in.
        if name in FUNCTIONS:
            return None
        file = self._stored_files.get(name)
        if file and (not self._is_checkout or name in self._list_declared_names(file)):
            return file
        return self._current_files.get(name)

    def list_names(self) -> list[str]:
        return sorted(self._current_files)

    def render_text(self) -> str:
        """Return the current content of `index.txt`."""
        return "".join(f"{name} {file}\n" for name, file in sorted(self._current_files.items()))

    @cached_property
    def _stored_files(self) -> dict[str, str]:
        # A checkout must be able to generate a missing index.
        if self._is_checkout and not self.path.exists():
            return {}
        words = self.path.read_text(encoding="utf-8").split()
        return dict(zip(words[::2], words[1::2], strict=False))

    @cached_property
    def _current_files(self) -> dict[str, str]:
        trusted = {} if self._is_checkout else self._stored_files
        files = {
            f"{Path(parent).relative_to(self.directory).as_posix()}/{name}".removeprefix("./")
            for parent, _, names in os.walk(self.directory)
            for name in names
            if name.endswith(".opt")
        }.difference(trusted.values())
        return trusted | {
            name: file for file in sorted(files) for name in self._list_declared_names(file)
        }

    def _list_declared_names(self, file: str) -> list[str]:
        if file not in self._names_by_file:
            try:
                text = (self.directory / file).read_bytes().decode()
            except FileNotFoundError:
                text = ""
            self._names_by_file[file] = re.findall(_PUBLIC_DECLARATION, text)
        return self._names_by_file[file]
