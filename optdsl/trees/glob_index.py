"""Finds the globs that match a name, without testing every glob."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

# Everything from the first `[` to the last `]` is treated as a wildcard, which is conservative.
_WILDCARD_PATTERN = re.compile(r"\[.*\]|[*?]", re.DOTALL)


class GlobIndex:
    """Indexes each glob by its least common literal substring, which a matching name contains."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = tuple(globs)
        literals = [_WILDCARD_PATTERN.split(glob) for glob in self._globs]
        counts = Counter(literal for glob_literals in literals for literal in glob_literals)
        self._indices_by_literal: dict[str, list[int]] = {}
        for index, glob_literals in enumerate(literals):
            literal = min(glob_literals, key=lambda text: (not text, counts[text], -len(text)))
            self._indices_by_literal.setdefault(literal, []).append(index)
        self._literal_lengths = set(map(len, self._indices_by_literal))

    def match_name(self, name: str) -> tuple[str, ...]:
        """Return the globs that match `name`, in their original order."""
        substrings = {
            name[start : start + length]
            for length in self._literal_lengths
            for start in range(len(name) - length + 1)
        }
        indices = (i for text in substrings for i in self._indices_by_literal.get(text, ()))
        candidates = (self._globs[index] for index in sorted(indices))
        return tuple(glob for glob in candidates if fnmatchcase(name, glob))
