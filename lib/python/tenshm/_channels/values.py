"""The Manager's Value, Namespace and Array. Each pickles as a reference to its dict or list."""

from __future__ import annotations

import array
import importlib
import operator
from typing import Any

from .dict import Dict
from .list import List
from .proxy import Copyable

_CHUNK_LENGTH = 64


def _plain(class_name: str) -> Any:
    """Give one of multiprocessing's classes. Importing those is slow, and seldom needed."""
    return getattr(importlib.import_module("multiprocessing.managers"), class_name)


class Value(Copyable):
    """Holds any picklable object in `value`. As in multiprocessing, the typecode is only a note."""

    def __init__(self, typecode: Any, value: Any, lock: object = True) -> None:
        self._shared = Dict.create()
        self._shared.update(typecode=typecode, value=value)

    def get(self) -> Any:
        return self._shared["value"]

    def set(self, value: Any) -> None:
        self._shared["value"] = value

    value = property(get, set)

    def _getvalue(self) -> Any:
        return _plain("Value")(**self._shared.copy())


class Namespace(Copyable):
    """Shares its attributes, except for those whose names start with an underscore."""

    _shared: Dict

    def __init__(self, /, **attributes: Any) -> None:
        self._shared = Dict.create()
        self._shared.update(attributes)

    def __getattr__(self, name: str) -> Any:
        try:
            if name[:1] != "_":
                return self._shared[name]
        except KeyError:
            pass
        raise _no_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[:1] == "_":
            object.__setattr__(self, name, value)
        else:
            self._shared[name] = value

    def __delattr__(self, name: str) -> None:
        if name[:1] == "_":
            object.__delattr__(self, name)
            return
        try:
            del self._shared[name]
        except KeyError:
            raise _no_attribute(name) from None

    def __getstate__(self) -> dict[str, Any]:
        return {"_shared": self._shared}  # the other private attributes stay in this process

    def _getvalue(self) -> Any:
        plain = _plain("Namespace")()
        vars(plain).update(self._shared.copy())
        return plain


def _no_attribute(name: str) -> AttributeError:
    return AttributeError(f"'Namespace' object has no attribute {name!r}", name=name)


def _split(items: array.array[Any]) -> list[bytes]:
    """Cut an array into full chunks, and a last one that is shorter and may be empty."""
    starts = range(0, len(items) + 1, _CHUNK_LENGTH)
    return [items[start : start + _CHUNK_LENGTH].tobytes() for start in starts]


class Array(Copyable):
    """An array.array whose items and slices can be read and assigned, each atomically.

    It is stored as a list of chunks, so that assigning one item copies little.
    """

    def __init__(self, typecode: str, sequence: Any, lock: object = True) -> None:
        self._typecode = typecode
        self._chunks = List.create(_split(array.array(typecode, sequence)))

    def _getvalue(self) -> array.array[Any]:
        return array.array(self._typecode, b"".join(self._chunks[:]))

    def _length(self) -> int:
        last = array.array(self._typecode, self._chunks[-1])
        return (len(self._chunks) - 1) * _CHUNK_LENGTH + len(last)

    def __len__(self) -> int:
        return self._chunks._locked(self._length)

    def _from_start(self, index: int) -> int:
        if (index := index + self._length()) < 0:
            raise IndexError("array index out of range")
        return index

    def _chunk_with(self, index: int) -> array.array[Any]:
        """Past the end it is empty, so that the array raises its own IndexError."""
        try:
            return array.array(self._typecode, self._chunks[index // _CHUNK_LENGTH])
        except IndexError:
            return array.array(self._typecode)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._chunks._locked(self._get_slice, index)
        if (index := operator.index(index)) < 0:
            return self._chunks._locked(lambda: self[self._from_start(index)])
        return self._chunk_with(index)[index % _CHUNK_LENGTH]

    def __setitem__(self, index: Any, value: Any) -> None:
        change = self._set_slice if type(index) is slice else self._set_item
        self._chunks._locked(change, index, value)

    def _set_item(self, index: Any, value: Any) -> None:
        if (index := operator.index(index)) < 0:
            index = self._from_start(index)
        items = self._chunk_with(index)
        items[index % _CHUNK_LENGTH] = value
        self._chunks[index // _CHUNK_LENGTH] = items.tobytes()

    def _cover(self, indices: range) -> tuple[slice, array.array[Any], slice]:
        """Give the chunks that hold some items, their contents, and the items' places in those."""
        low, high = sorted((indices[0], indices[-1])) if indices else (0, -1)
        chunks = slice(low // _CHUNK_LENGTH, high // _CHUNK_LENGTH + 1)
        offset = chunks.start * _CHUNK_LENGTH
        stop = indices.stop - offset
        within = slice(indices.start - offset, None if stop < 0 else stop, indices.step)
        return chunks, array.array(self._typecode, b"".join(self._chunks[chunks])), within

    def _get_slice(self, where: slice) -> array.array[Any]:
        _, items, within = self._cover(range(self._length())[where])
        return items[within]

    def _set_slice(self, where: slice, values: Any) -> None:
        indices = range(self._length())[where]
        if indices and isinstance(values, array.array) and len(values) == len(indices):
            chunks, items, within = self._cover(indices)
            items[within] = values
            self._chunks[chunks] = _split(items)[: chunks.stop - chunks.start]
        else:  # the length changes, or the array raises its own error
            items = self._getvalue()
            items[where] = values
            self._chunks[:] = _split(items)
