"""Exception and warning classes."""

__lazy_modules__ = ["difflib"]

import difflib
import warnings
from collections.abc import Iterable, Sequence

from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.render import render_diagnostics
from optdsl.diagnostics.suggestions import suggest_argument, suggest_name

_MAX_LISTED_NAMES = 12


class Error(Exception):
    """Base class of all errors caused by user input."""


class RuleError(Error):
    """One or more errors in rule source. `diagnostics` holds their codes and locations."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return render_diagnostics(self.diagnostics)


class UnknownNameError(Error, AttributeError, KeyError):
    """A failed lookup. The built-in base classes keep `hasattr`, `in` and `get` working."""

    __str__ = Exception.__str__


class OptdslWarning(UserWarning):
    """Input that is valid but probably unintended."""


def make_unknown_name_error(
    message: str, name: object, candidates: Iterable[str]
) -> UnknownNameError:
    """Build a lookup error that suggests a candidate, or lists them if they are few."""
    names = list(candidates)
    hint = suggest_name(str(name), names)
    # Only a dotted path is matched by similarity, since it may lack whole components.
    paths = sorted(candidate for candidate in names if "." in candidate)
    if hint is None and (matches := difflib.get_close_matches(str(name), paths, n=1)):
        hint = f"did you mean `{matches[0]}`?"
    return make_lookup_error(message, hint, names)


def make_unknown_argument_error(
    message: str, name: object, candidates: Iterable[str], standard_rules: Iterable[str] = ()
) -> UnknownNameError:
    """Like `make_unknown_name_error`, with the argument names of other libraries."""
    names = list(candidates)
    return make_lookup_error(message, suggest_argument(str(name), names, standard_rules), names)


def make_lookup_error(message: str, hint: str | None, names: Sequence[str]) -> UnknownNameError:
    """Append `hint` to `message`. Without a hint, list `names` if they are few."""
    if hint is None and 0 < len(names) <= _MAX_LISTED_NAMES:
        hint = "choose from " + ", ".join(f"`{name}`" for name in names)
    return UnknownNameError(f"{message}; {hint}" if hint else message)


_warned: set[str] = set()


class UnavailableError(Error):
    """The backend is unavailable on this machine or for this rule; another backend may work."""


def warn_once(topic: str, message: str) -> None:
    """Issue an `OptdslWarning`, at most once per `topic` in a process."""
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, OptdslWarning, stacklevel=2)
