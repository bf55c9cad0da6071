"""A bounded cache for items that are found by a test, not by a hash."""

from collections.abc import Iterable, Iterator


class LruList[T]:
    """Iterates over its items, most recently used first.

    The items are held in a tuple that is replaced whole, so iteration needs no lock.
    """

    def __init__(self, capacity: int, items: Iterable[T] = ()) -> None:
        self.capacity, self._items = capacity, tuple(items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def mark_used(self, item: T) -> T:
        """Move or add `item` to the front, and return it."""
        items = self._items
        if not items or items[0] is not item:
            self._items = (item, *(other for other in items if other is not item))[: self.capacity]
        return item
