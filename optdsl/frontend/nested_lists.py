"""Measures and formats the nested tuples that represent lists."""

from collections.abc import Sequence

from optdsl.frontend.limits import MAX_LIST_DEPTH, MAX_LIST_LENGTH, MAX_LIST_SIZE

_MAX_TEXT_LENGTH = 100

type ListArgument = tuple[float | str | ListArgument, ...]
"""A list that the host passes. Like a string, it is compiled into the code."""


def find_list_excess(items: Sequence[object]) -> str | None:
    """Describe the limit that the nested list or tuple `items` exceeds, if there is one."""
    level, size = [items], 0
    for _ in range(MAX_LIST_DEPTH):
        if any(len(nested) > MAX_LIST_LENGTH for nested in level):
            return f"has more than {MAX_LIST_LENGTH:,} elements"
        size += sum(map(len, level))
        if size > MAX_LIST_SIZE:
            return f"has more than {MAX_LIST_SIZE:,} elements, including nested ones"
        level = [item for nested in level for item in _select_lists(nested)]
        if not level:
            return None
    return f"nests more than {MAX_LIST_DEPTH} deep"


def count_list_elements(items: Sequence[object]) -> int:
    """Count the elements of `items`, including those of nested tuples."""
    return len(items) + sum(map(count_list_elements, _select_lists(items)))


def _select_lists(items: Sequence[object]) -> list[Sequence[object]]:
    # Testing the few distinct types first keeps a loop that appends to a long list fast.
    if not any(issubclass(item_type, list | tuple) for item_type in set(map(type, items))):
        return []
    return [item for item in items if isinstance(item, list | tuple)]


def format_list(items: ListArgument) -> str:
    """Format `items` in the language's syntax, shortened for an error message."""

    def format_item(item: float | str | ListArgument) -> str:
        if isinstance(item, tuple):
            return f"[{', '.join(map(format_item, item))}]"
        return f'"{item}"' if isinstance(item, str) else f"{item:.12g}"

    text = format_item(items)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."
