"""Hints for unknown names.

Similar names often compute different things: `sin` and `sinh`, `rprop` and `rmsprop`. So a name
is suggested only if it is a known equivalent, or if the difference can only be a typing error.
"""

__lazy_modules__ = ["optdsl.diagnostics.peers.functions", "optdsl.diagnostics.peers.rules"]

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from optdsl.diagnostics.peers.arguments import (
    RENAMED_ARGUMENTS,
    RULE_ARGUMENT_HINTS,
    UNSUPPORTED_ARGUMENT_HINTS,
)
from optdsl.diagnostics.peers.functions import (
    FUNCTION_HINTS,
    FUNCTION_IDIOMS,
    FUNCTIONS_WITHOUT_EQUIVALENT,
    VALUE_HINTS,
)
from optdsl.diagnostics.peers.rules import (
    EQUIVALENT_CALLS,
    NAMES_WITHOUT_EQUIVALENT,
    PYTHON_HINTS,
)

type NameFilter = Callable[[str], bool]

_MAX_CANDIDATES = 500
"""Bounds the cost of a hint in an untrusted file."""
_MAX_SUGGESTIONS = 3
_MIN_TYPO_LENGTH = 4
_MIN_DISTINCTIVE_LENGTH = 8
_MULTIPLICATION_DOTS = "·・"
"""Unicode allows these inside an identifier, so `lr·grad` is one name."""


def suggest_name(
    name: str,
    candidates: Iterable[str],
    is_allowed: NameFilter = lambda _: True,
    standard_names: Iterable[str] = (),
) -> str | None:
    """Suggest the names that equal `name` but for case and underscores, or else for a typo.

    `standard_names` are further candidates, which do not count toward `_MAX_CANDIDATES`.
    """
    folded_name = _fold_name(name)
    names = itertools.chain(standard_names, itertools.islice(candidates, _MAX_CANDIDATES))
    folded = {other: _fold_name(other) for other in names}
    matches = [other for other in folded if folded[other] == folded_name] or [
        other for other in folded if _is_typo(folded_name, folded[other])
    ]
    return _format_suggestion(sorted(filter(is_allowed, matches))[:_MAX_SUGGESTIONS])


def suggest_argument(
    name: str, candidates: Collection[str], standard_rules: Iterable[str] = ()
) -> str | None:
    """Suggest an argument. `standard_rules` names the library rules that declare `candidates`."""
    for rule in standard_rules:
        if hint := RULE_ARGUMENT_HINTS.get(rule, {}).get(name):
            return hint
    if (renamed := RENAMED_ARGUMENTS.get(name)) and all(new in candidates for new in renamed):
        return f"use {_join_names(renamed, 'and')}"
    return suggest_name(name, candidates) or UNSUPPORTED_ARGUMENT_HINTS.get(name)


def suggest_value(name: str, candidates: Collection[str]) -> str | None:
    """Suggest a value in rule source. `candidates` has the names that are readable there."""
    hint, required_name = VALUE_HINTS.get(name, (None, None))
    if hint and (required_name is None or required_name in candidates):
        return hint
    return suggest_multiplication(name) or suggest_name(name, candidates)


def suggest_multiplication(name: str) -> str | None:
    dots = (character for character in name if character in _MULTIPLICATION_DOTS)
    return next((f"write `*` to multiply; `{dot}` is read as part of a name" for dot in dots), None)


def suggest_function(
    name: str, local_names: Sequence[str], standard_names: Sequence[str], is_allowed: NameFilter
) -> str | None:
    """Suggest a built-in function, a rule or an idiom for a call in rule source."""
    return (
        suggest_multiplication(name)
        or suggest_idiom(name)
        or _suggest_callee(name, local_names, standard_names, is_allowed)
    )


def suggest_idiom(name: str) -> str | None:
    """Suggest how to write an array library's function that the language lacks."""
    if idiom := FUNCTION_IDIOMS.get(name.lower()):
        return f"write `{idiom}`"
    return FUNCTION_HINTS.get(name.lower())


def suggest_rule(
    name: str, local_names: Sequence[str], standard_names: Sequence[str], is_allowed: NameFilter
) -> str | None:
    """Suggest a rule for a lookup from Python or the command line, with any equivalent calls."""
    if not standard_names:
        return suggest_name(name, local_names, is_allowed)
    hint = _suggest_callee(name, local_names, standard_names, is_allowed)
    equivalences = [
        f"{library}'s `{peer_call}` is `{call}`"
        for library, peer_call, call in _find_equivalent_calls(name)
        if (rule := _get_callee_name(call)) not in local_names
        and hint == _format_suggestion([rule])
    ]
    mlx_names = (_get_callee_name(peer_call) for peer_call, _ in EQUIVALENT_CALLS["MLX"])
    if equivalences and name[0].isupper() and name in mlx_names:
        equivalences.append(f"`optdsl.mlx.optimizers.{name}` takes MLX's arguments")
    return f"{hint} {'; '.join(equivalences)}" if equivalences else hint or PYTHON_HINTS.get(name)


def _suggest_callee(
    name: str, local_names: Sequence[str], standard_names: Sequence[str], is_allowed: NameFilter
) -> str | None:
    folded_name = _fold_name(name)
    equivalents = [_get_callee_name(call) for _, _, call in _find_equivalent_calls(name)]
    other_names = f"{NAMES_WITHOUT_EQUIVALENT} {FUNCTIONS_WITHOUT_EQUIVALENT}".split()
    if not equivalents and folded_name not in map(_fold_name, other_names):
        return suggest_name(name, local_names, is_allowed, standard_names)
    # `name` is another library's, so it is not a typo of a standard name.
    matches = [other for other in standard_names if _fold_name(other) == folded_name]
    matches += [rule for rule in equivalents if rule not in local_names]
    suggested = list(filter(is_allowed, matches))[:1]
    return suggest_name(name, local_names, is_allowed) or _format_suggestion(suggested)


def _find_equivalent_calls(name: str) -> list[tuple[str, str, str]]:
    """Return the library, its call and the standard rule's call, for each peer named `name`."""
    return [
        (library, peer_call, call)
        for library, pairs in EQUIVALENT_CALLS.items()
        for peer_call, call in pairs
        if _fold_name(_get_callee_name(peer_call)) == _fold_name(name)
    ]


def _get_callee_name(call: str) -> str:
    return call.partition("(")[0]


def _fold_name(name: str) -> str:
    return name.casefold().replace("_", "")


def _is_typo(typed: str, intended: str) -> bool:
    """Whether one swapped, repeated, missing, extra or wrong letter explains `typed`."""
    if abs(len(typed) - len(intended)) > 1:
        return False
    start = _count_common_prefix(typed, intended)
    suffix_length = _count_common_prefix(typed[start:][::-1], intended[start:][::-1])
    actual = typed[start : len(typed) - suffix_length]
    expected = intended[start : len(intended) - suffix_length]
    if len(actual) == 2 and actual == expected[::-1]:
        return len(typed) > 2 and not actual.isdigit()
    # A digit distinguishes `beta1` from `beta2`, and `log` from `log2`.
    if max(len(actual), len(expected)) > 1 or not (actual + expected).isalpha():
        return False
    if not expected and actual == typed[start - 1 : start]:
        return True
    if len(intended) < _MIN_TYPO_LENGTH:
        return False
    # A letter at either end of a short name marks a variant, as in `nadam`, `adamw` and `asin`.
    is_interior = start > 0 and (suffix_length > 0 or not actual)
    return is_interior or len(intended) >= _MIN_DISTINCTIVE_LENGTH


def _count_common_prefix(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _format_suggestion(names: Sequence[str]) -> str | None:
    return f"did you mean {_join_names(names, 'or')}?" if names else None


def _join_names(names: Sequence[str], conjunction: str) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
