"""Determines whether an argument can affect a rule's result, for any values of the others.

One lowering shows only the branches that the current values select. So the rule is lowered along
each path through its compile-time conditions, by forcing their outcomes. An argument is read if it
is live on some path, or if a condition on it selects between different programs. A `require` does
not count as a read, because one of its outcomes has no program.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import starmap
from typing import NamedTuple

from optdsl.compiler.fingerprint import (
    collect_argument_keys,
    summarize_rule,
)
from optdsl.compiler.path_lowering import ConditionId, LoweredPath, lower_path
from optdsl.frontend.lowering.request import Invocation, LoweredRule, ParameterSpec
from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.semantic.modules import Definition, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.nodes import collect_ancestors
from optdsl.ir.ops import Op

_MAX_PATH_COUNT = 512
"""An argument counts as read if this many paths do not show otherwise."""

type _Outcomes = dict[ConditionId, bool]


class ArgumentUsage(NamedTuple):
    is_read: bool
    equivalent_key: str | None = None
    """For an unread argument, the one that this parameter's callees receive instead."""


def analyze_argument(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    key: str,
    parameter: ParameterSpec | None = None,
    after_first_step: bool = False,
) -> ArgumentUsage:
    """Return the usage of the argument `key` for `parameter`, or by default for any parameter."""
    name, shape = (parameter.name, parameter.shape) if parameter else ("", ())
    lengths = tuple(min(length, 2) for length in shape)
    shape_class = parameter and replace(
        parameter, name="", shape=lengths, predicate_groups=frozenset()
    )
    cache = _get_usage_cache(invocation, key, shape_class, after_first_step)
    for cached_shape, glob_matches, usage in cache:
        is_match = all(fnmatchcase(name, glob) == x for glob, x in glob_matches.items())
        if is_match and cached_shape in (None, shape):
            return usage
    search = _PathSearch(invocation, argument_values, parameter, after_first_step)
    is_read = search.find_reading_path(key) is not None or search.is_validation_argument(key)
    usage = ArgumentUsage(is_read, None if is_read else search.find_equivalent_key(key))
    cache.append((shape if search.depends_on_lengths else None, search.glob_matches, usage))
    return usage


@functools.lru_cache(maxsize=1024)
def _get_usage_cache(
    invocation: Invocation, key: str, shape_class: object, after_first_step: bool
) -> list[tuple[tuple[int, ...] | None, Mapping[str, bool], ArgumentUsage]]:
    return []


class _PathSearch:
    def __init__(
        self,
        invocation: Invocation,
        argument_values: Mapping[str, float],
        parameter: ParameterSpec | None,
        after_first_step: bool,
    ) -> None:
        self._invocation, self._values = invocation, argument_values
        self._parameter, self._after_first_step = parameter, after_first_step
        constants = dict(_iterate_constants(invocation))
        self._strings = {key: value for key, value in constants.items() if isinstance(value, str)}
        self._lists = {key: value for key, value in constants.items() if key not in self._strings}
        self.depends_on_lengths = False
        self.glob_matches: dict[str, bool] = {}

    def find_reading_path(self, key: str) -> LoweredPath | None:
        """Return a path that reads the argument `key`, or that leaves this undecided."""
        has_program = False
        for path_count, (invocation, path) in enumerate(self._iterate_paths(key)):
            if path.has_unexpected_error or path_count >= _MAX_PATH_COUNT:
                return path
            if path.lowered:
                has_program = True
                if self._is_read_on_path(key, invocation, path, path.lowered):
                    return path
        # The rule rejects this parameter, and reports that if it gets a gradient.
        return None if has_program else self._lower_path(self._invocation, {})

    def is_validation_argument(self, key: str) -> bool:
        """Return whether `key` only controls what is accepted, as in `require size <= limit`."""
        lowered = self._lower_path(self._invocation, {}).lowered
        for test in (*lowered.guards, *lowered.step_checks) if lowered else ():
            nodes = collect_ancestors([test])
            leaves = {x.key for x in nodes if not x.operands and x.op is not Op.CONSTANT}
            if len(leaves) > 1 and key in collect_argument_keys([test]):
                search = _PathSearch(self._invocation, self._values, None, after_first_step=False)
                return search.find_reading_path(key) is None
        return False

    def find_equivalent_key(self, key: str) -> str | None:
        """Return the argument that is passed under a name which `key` has for other parameters."""
        search = _PathSearch(self._invocation, self._values, None, self._after_first_step)
        if not self._parameter or (reading_path := search.find_reading_path(key)) is None:
            return None
        prefix, _, name = key.rpartition(".")
        names = {name, *reading_path.bound_names.get(key, ())}
        for other_key, other_names in self._lower_path(self._invocation, {}).bound_names.items():
            is_sibling = other_key != key and other_key.rpartition(".")[0] == prefix
            if is_sibling and names & other_names and self.find_reading_path(other_key):
                return other_key
        return None

    def _iterate_paths(self, key: str) -> Iterator[tuple[Invocation, LoweredPath]]:
        """Yield the paths, those closest to the current values first.

        A condition keeps its outcome if it is in a call that the argument `key` does not reach.
        """
        queue = deque[tuple[Invocation, _Outcomes]]([(self._invocation, {})])
        call_input = self._strings.get(key, key)
        while queue:
            invocation, forced = queue.popleft()
            yield invocation, (path := self._lower_path(invocation, forced))
            prefix = dict(forced)
            for condition_id, (outcome, _, call_inputs) in path.conditions.items():
                is_relevant = call_inputs is None or call_input in call_inputs or not path.lowered
                if (is_relevant or key in self._lists) and condition_id not in forced:
                    queue.append((invocation, prefix | {condition_id: not outcome}))
                    prefix[condition_id] = outcome
            if invocation is self._invocation and not forced:
                for string_key, text in self._strings.items():
                    # A pattern of `matches` selects parameters, so it is fixed like their names.
                    if string_key != key and text not in path.glob_matches:
                        queue += ((other, {}) for other in _vary_constant(invocation, string_key))
                # A loop over an empty list hides its body, which may read `key`.
                for list_key, items in self._lists.items():
                    if list_key != key and not items:
                        queue += ((other, {}) for other in _vary_constant(invocation, list_key))

    def _is_read_on_path(
        self, key: str, invocation: Invocation, path: LoweredPath, lowered: LoweredRule
    ) -> bool:
        summary = summarize_rule(lowered, self._after_first_step)
        is_pattern = not self._parameter and self._strings.get(key) in path.glob_matches
        if is_pattern or key in summary.argument_keys or key in path.count_keys:
            return True
        outcomes = {condition_id: c.outcome for condition_id, c in path.conditions.items()}
        alternatives = [
            (invocation, outcomes | {condition_id: not condition.outcome})
            for condition_id, condition in path.conditions.items()
            if key in condition.argument_keys
        ]
        if key in self._strings or key in self._lists:
            alternatives += [(x, outcomes) for x in self._list_variants(key, invocation, outcomes)]
        return any(
            summarize_rule(other.lowered, self._after_first_step) != summary
            if other.lowered
            else other.has_unexpected_error
            for other in starmap(self._lower_path, alternatives)
        )

    def _list_variants(
        self, key: str, invocation: Invocation, outcomes: _Outcomes
    ) -> list[Invocation]:
        """Vary the argument `key`, except to strings that this path never compares it with."""
        variants = {dict(_iterate_constants(x))[key]: x for x in _vary_constant(invocation, key)}
        # The empty string fails each comparison of a chain, so its path has them all.
        paths = [self._lower_path(x, outcomes) for x in (invocation, variants.get("", invocation))]
        pairs = {pair for path in paths for pair in path.compared_strings}
        values = {other for text, other in pairs if text in ("", self._strings.get(key))}
        return [x for text, x in variants.items() if text in ("", "*") or text in values]

    def _lower_path(self, invocation: Invocation, outcomes: _Outcomes) -> LoweredPath:
        values = tuple(self._values.items())
        path = lower_path(invocation, values, self._parameter, frozenset(outcomes.items()))
        if self._parameter:
            self.depends_on_lengths |= path.depends_on_lengths
            self.glob_matches |= path.glob_matches
        return path


def _iterate_constants(
    invocation: Invocation, prefix: str = ""
) -> Iterator[tuple[str, str | ListArgument]]:
    """Yield the key and the value of each string or list argument."""
    for name, argument in invocation.arguments:
        if isinstance(argument, Invocation):
            yield from _iterate_constants(argument, f"{prefix}{name}.")
        elif isinstance(argument, str | tuple):
            yield prefix + name, argument


def _vary_constant(invocation: Invocation, key: str) -> Iterator[Invocation]:
    """Yield `invocation` with each other string that the argument `key` may be compared with.

    The first two are the patterns that match no name and every name. A list is replaced by a
    string, so that lowering fails if the rule uses the list.
    """
    name, _, inner_key = key.partition(".")
    arguments = dict(invocation.arguments)
    current = arguments[name]
    alternatives: list[Invocation] | list[str]
    if isinstance(current, Invocation):
        alternatives = list(_vary_constant(current, inner_key))
    elif isinstance(current, tuple):
        alternatives = [""]
    else:
        alternatives = sorted({"", "*", *_list_compared_strings(invocation.definition)} - {current})
    for alternative in alternatives:
        yield replace(invocation, arguments=tuple((arguments | {name: alternative}).items()))


@functools.lru_cache(maxsize=256)
def _list_compared_strings(definition: Definition) -> list[str]:
    return [
        node.value
        for reachable in collect_reachable_definitions([definition])
        for test in walk.iter_nodes(reachable.declaration)
        if isinstance(test, syntax.Comparison | syntax.Membership | syntax.ListLiteral)
        for node in walk.iter_nodes(test)
        if isinstance(node, syntax.Constant) and isinstance(node.value, str)
    ]
