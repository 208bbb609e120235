"""The Manager's list. Indexing, slicing, append, insert and pop are in ext/objects/list.c."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any, Self

from .. import _core
from .channel import Channel
from .proxy import Copyable

_SEARCH_LENGTH = 256


class List(Channel, Copyable, _core.List):
    """A list that any number of processes use at once. Each method is atomic.

    Items are copied in and out. A loop over it reads one item at a time, as with multiprocessing.
    """

    @classmethod
    def create(cls, items: Iterable[Any] = (), /) -> Self:
        shared = cls._create(None, 0)
        shared.extend(items)
        return shared

    def _rewrite(self, change: Callable[[list[Any]], object]) -> None:
        """Call `change` on a copy of the items, and store that, while other processes wait."""

        def rewrite() -> None:
            items = self[:]
            change(items)
            self[:] = items

        self._locked(rewrite)

    def _assign_with_step(self, where: slice, values: tuple[Any, ...] | None) -> None:
        """The extension calls this for a slice whose step is not 1. None deletes the items."""
        if values is None:
            self._rewrite(lambda items: operator.delitem(items, where))
        else:
            self._rewrite(lambda items: operator.setitem(items, where, values))

    def extend(self, items: Iterable[Any] | List, /) -> None:
        self[sys.maxsize :] = self[:] if items is self else items

    def remove(self, value: Any, /) -> None:
        def remove() -> None:
            del self[self.index(value)]

        self._locked(remove)

    def reverse(self) -> None:
        self._rewrite(list.reverse)

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self._rewrite(lambda items: items.sort(key=key, reverse=reverse))

    def clear(self) -> None:
        del self[:]

    def copy(self) -> list[Any]:
        """An ordinary list with the same items."""
        items: list[Any] = self[:]
        return items

    _getvalue = copy

    def count(self, value: Any, /) -> int:
        return self.copy().count(value)

    def index(self, value: Any, start: int = 0, stop: int = sys.maxsize, /) -> int:
        index = self._locked(self._find, value, slice(start, stop))
        if index is None:
            raise ValueError(f"{value!r} is not in list")
        return index

    def __contains__(self, value: object) -> bool:
        return self._locked(self._find, value, slice(None)) is not None

    def _find(self, value: object, where: slice) -> int | None:
        """Search a part at a time, so that the items after a match are not read."""
        start, stop, _ = where.indices(len(self))
        for first in range(start, stop, _SEARCH_LENGTH):
            if value in (items := self[first : min(first + _SEARCH_LENGTH, stop)]):
                return first + list.index(items, value)
        return None

    def __reversed__(self) -> Iterator[Any]:
        return iter(self.copy()[::-1])

    def __add__(self, other: list[Any]) -> list[Any]:
        return self.copy() + other

    def __mul__(self, times: int) -> list[Any]:
        return self.copy() * times

    __rmul__ = __mul__

    def __iadd__(self, items: Iterable[Any]) -> Self:
        self.extend(items)
        return self

    def __imul__(self, times: int) -> Self:
        self._rewrite(lambda items: items.__imul__(times))
        return self


MutableSequence.register(List)
