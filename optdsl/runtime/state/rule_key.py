"""The key of `rule` in a functional state, which changes when an argument is assigned."""

from typing import Any, Self


class RuleKey(str):
    """Has its own text, but finds the entry of `lookup_key` in a dict.

    `tree_map(function, new_state, old_state)` looks up each key of one state in the other.
    """

    _lookup_key: str

    def __new__(cls, text: str, lookup_key: str) -> Self:
        self = super().__new__(cls, text)
        self._lookup_key = _get_lookup_key(lookup_key)
        # `mx.compile` calls this attribute to select a trace, whereas a dict calls the class's.
        vars(self)["__hash__"] = text.__hash__
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return RuleKey, (str(self), self._lookup_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and self._lookup_key == _get_lookup_key(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._lookup_key)


def _get_lookup_key(key: str) -> str:
    return key._lookup_key if isinstance(key, RuleKey) else key
