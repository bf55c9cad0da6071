"""Checks Metal source with libclang: address spaces, the C++14 dialect and global names."""

from collections.abc import Iterator
from pathlib import Path

from clang import cindex

from tests.emulator import preamble, translate

_CONSTANT_SPACE = "address_space(2)"
_ARGUMENTS = [
    "-std=c++14",
    # A fixed target, because not every host has the built-in 16-bit types.
    "--target=x86_64-unknown-linux-gnu",
    "-nostdinc",
    f"-I{Path(__file__).parent / 'native'}",
    "-DEMULATOR_TYPE_CHECK",
    "-flax-vector-conversions=none",
    "-Werror=c++17-extensions",
    "-Werror=c++20-extensions",
    "-Werror=vla",
    "-Werror=return-type",
    "-Werror=uninitialized",
]


def find_errors(source: str) -> Iterator[tuple[int, str]]:
    """Yield a line number and a message for each error that libclang finds."""
    text = translate.translate_for_type_check(source)
    offset = text.count("\n", 0, text.index("#line")) + 1
    unit = cindex.Index.create().parse("kernel.cpp", _ARGUMENTS, [("kernel.cpp", text)])
    for diagnostic in unit.diagnostics:
        # Metal took hexadecimal floating literals from C99, ahead of C++.
        if diagnostic.severity >= diagnostic.Error and "hexadecimal" not in diagnostic.spelling:
            notes = [note.spelling for note in diagnostic.children if "space" in note.spelling]
            yield diagnostic.location.line - offset, "; ".join([diagnostic.spelling, *notes])
    for cursor in unit.cursor.get_children():
        if cursor.location.file is None or cursor.location.file.name != "kernel.cpp":
            continue
        line, name = cursor.location.line - offset, cursor.spelling
        if name in preamble.get_reserved_names():
            yield line, f"'{name}' is taken by MLX's preamble or Metal's library"
        is_variable = cursor.kind == cindex.CursorKind.VAR_DECL
        if is_variable and _CONSTANT_SPACE not in cursor.type.get_canonical().spelling:
            yield line, f"the global '{name}' must be in the constant address space"
