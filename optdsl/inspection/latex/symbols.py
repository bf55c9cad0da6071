"""Assigns a distinct mathematical symbol to each name in a declaration."""

import re
import unicodedata
from dataclasses import dataclass, replace

from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.latex.text import GREEK_NAMES, format_text

_GREEK_COMMANDS = {
    **{name: f"\\{name}" for name in GREEK_NAMES.values()},
    **{letter: f"\\{name}" for letter, name in GREEK_NAMES.items()},
    "eps": r"\epsilon",
    "lambd": r"\lambda",
}
_ACCENTS = {"hat": "hat", "bar": "bar", "tilde": "tilde"}
_COMBINING_MARKS = {"\u0302": "_hat", "\u0303": "_tilde", "\u0304": "_bar"}
_CONVENTIONAL_SYMBOLS = {
    "param": r"\theta",
    "grad": "g",
    "lr": r"\eta",
    "momentum": r"\mu",
    "weight_decay": r"\lambda",
}
_STEP_LETTERS = "tknij"
_MAX_SUBSCRIPT_LENGTH = 5


@dataclass(frozen=True)
class Symbol:
    base: str
    subscripts: tuple[str, ...] = ()
    is_word: bool = False
    """Whether it is typeset as a word, which needs an explicit dot in a product."""
    is_renamed: bool = False
    """Whether the symbol does not resemble the name, so the input list shows both."""

    def format_latex(self, time: str | None = None) -> str:
        subscripts = [*self.subscripts, *([time] if time else [])]
        return f"{self.base}_{{{','.join(subscripts)}}}" if subscripts else self.base


def make_word_symbol(name: str) -> Symbol:
    return Symbol(format_text(name), is_word=True)


def make_symbol(name: str) -> Symbol:
    """Typeset names like `beta1`, `m_hat` and `v_max` as symbols, and other names as words."""
    normalized = "".join(
        _COMBINING_MARKS.get(character, character)
        for character in unicodedata.normalize("NFD", name)
    )
    head, *parts = normalized.split("_")
    stem = head.rstrip("0123456789")
    base = stem if re.fullmatch("[A-Za-z]", stem) else _GREEK_COMMANDS.get(stem)
    are_subscripts = all(
        part.isascii() and 0 < len(part) <= _MAX_SUBSCRIPT_LENGTH for part in parts
    )
    if (
        base is None
        or not are_subscripts
        or len(parts) > 1 + any(part in _ACCENTS for part in parts)
    ):
        return make_word_symbol(name)
    subscripts = [head[len(stem) :]] if head != stem else []
    for part in parts:
        if part in _ACCENTS:
            base = f"\\{_ACCENTS[part]}{{{base}}}"
        else:
            subscripts.append(
                r"\infty" if part == "inf" else part if len(part) < 2 else format_text(part)
            )
    return Symbol(base, tuple(subscripts))


def assign_symbols(declaration: syntax.Declaration) -> dict[str, Symbol]:
    """Declared names have priority, so `param` is θ only if there is no `theta`."""
    names = _list_local_names(declaration)
    symbols: dict[str, Symbol] = {"_": Symbol(r"\_")}
    # A local named `m_t` or `m0` must not look like the state `m` with a time subscript.
    states = [
        node.name.text
        for node in walk.iter_nodes(declaration)
        if isinstance(node, syntax.StateStatement)
    ]
    used_symbols = {
        make_symbol(state).format_latex(time) for state in states for time in ("0", "t")
    }

    def assign_symbol(name: str, *candidates: Symbol) -> None:
        symbols[name] = next(
            (symbol for symbol in candidates if symbol.format_latex() not in used_symbols),
            make_word_symbol(name),
        )
        used_symbols.add(symbols[name].format_latex())

    for name in names:
        if name not in (*_CONVENTIONAL_SYMBOLS, "step", "_"):
            assign_symbol(name, make_symbol(name))
    for name, letter in _CONVENTIONAL_SYMBOLS.items():
        alternatives = {"grad": [Symbol(r"\nabla")], "param": [Symbol("w")]}.get(name, [])
        assign_symbol(name, replace(Symbol(letter), is_renamed=True), *alternatives)
    assign_symbol("step", *(Symbol(letter) for letter in _STEP_LETTERS))
    return symbols


def list_bound_names(root: walk.SyntaxNode) -> list[str]:
    """List the names that are assigned or declared inside `root`."""
    names: list[syntax.Name] = []
    for node in walk.iter_nodes(root):
        names += walk.list_assigned_names(node)
        if isinstance(node, syntax.StateStatement | syntax.Input):
            names.append(node.name)
    return [name.text for name in names]


def list_read_names(root: walk.SyntaxNode) -> list[str]:
    return [node.text for node in walk.iter_nodes(root) if isinstance(node, syntax.Name)]


def _list_local_names(declaration: syntax.Declaration) -> dict[str, None]:
    arguments = [parameter.name.text for parameter in declaration.parameters]
    return dict.fromkeys([*arguments, *list_bound_names(declaration)])
