"""A dict compares keys as bytes, so keys that are equal in Python get the same *stand-in*.

That is plain data, in which a list, which no key is, marks a new kind.
"""

from __future__ import annotations

import cmath
import contextlib
import functools
import math
import os
import pickle
import sys
import threading
from typing import Any

import numpy as np

from .. import _core
from .._data.arrays import is_instance


class _Opaque(Exception):
    """Only the key's own __eq__ knows what it equals."""


def fits_int64(number: int) -> bool:
    return -(1 << 63) <= number < 1 << 63


def _unequal() -> list[Any]:
    """A stand-in that no other key has."""
    return ["unequal", os.urandom(16)]


def _number_stand_in(number: Any) -> Any:
    try:
        numerator, denominator = number.as_integer_ratio()
    except OverflowError:
        return math.inf if number > 0 else -math.inf
    except ValueError:
        return _unequal()
    if denominator == 1 and fits_int64(numerator):
        return int(numerator)
    with contextlib.suppress(OverflowError):
        if denominator > 1 and (real := numerator / denominator).as_integer_ratio() == (
            numerator,
            denominator,
        ):
            return real
    return ["ratio", hex(numerator), hex(denominator)]


def _compares_as(key: object, base: Any) -> bool:
    return isinstance(key, base) and type(key).__eq__ is base.__eq__


def _canonical(key: Any) -> Any:
    if isinstance(key, np.number | np.bool_ | np.character) and key.dtype.kind != "m":
        key = key.item()
    if key is None:
        return None
    if _compares_as(key, str):
        text = str.__str__(key)
        raw = text.encode(errors="surrogatepass")
        return text if raw == text.encode(errors="ignore") else ["surrogates", raw]
    if _compares_as(key, bytes) or isinstance(key, memoryview):
        return bytes(key)
    if _compares_as(key, tuple):
        return tuple(map(_canonical, key))
    if _compares_as(key, frozenset):
        return ["set", *sorted(map(_canonical, key), key=repr)]
    if _compares_as(key, complex) and key.imag and not cmath.isnan(key):
        return ["complex", _number_stand_in(key.real), _number_stand_in(key.imag)]
    if _compares_as(key, complex):
        return _unequal() if key.imag else _number_stand_in(key.real)
    if (
        _compares_as(key, int)
        or _compares_as(key, float)
        or is_instance(key, "fractions", "Fraction")
        or is_instance(key, "decimal", "Decimal")
    ):
        return _number_stand_in(key)
    if "uuid" in sys.modules and _compares_as(key, sys.modules["uuid"].UUID):
        return ["uuid", key.bytes]
    raise _Opaque


class _Index:
    """A dict's opaque keys, in an ordinary dict of this process's own.

    Such a key's stand-in is its pickle, or that of an equal key that came first. It is inserted
    only if no other has been since the index was read, so equal keys never get two entries.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._stand_ins: dict[Any, Any] = {}
        self._cursor = b""

    def _catch_up(self, owner: _core.Dict) -> None:
        if len(self._stand_ins) > 2 * len(owner) + 64:  # most have been deleted
            self._stand_ins, self._cursor = {}, b""
        news, cursor = owner._stand_ins(self._cursor)
        for new in news:
            if type(new) is list and new[0] == "pickle":
                self._stand_ins[pickle.loads(new[1])] = new
        self._cursor = cursor

    def find(self, owner: _core.Dict, key: Any) -> tuple[Any, bytes]:
        with self._lock:
            self._catch_up(owner)
            found, cursor = self._stand_ins.get(key), self._cursor
        if found is None:
            pickled = pickle.dumps(key)
            found = ["pickle", pickled] if pickle.loads(pickled) == key else _unequal()
        return found, cursor


@functools.lru_cache(maxsize=8)
def _index_of(identity: int) -> _Index:
    """Shared by a process's handles to a dict, since a worker gets a new one with each task."""
    return _Index()


os.register_at_fork(after_in_child=_index_of.cache_clear)  # another thread may have held a lock


def stand_in(owner: _core.Dict, key: Any) -> tuple[Any, bytes | None]:
    """A key's stand-in and, if that depends on the dict's other keys, how far they were read."""
    hash(key)
    try:
        return _canonical(key), None
    except _Opaque:
        pass
    state = vars(owner)
    if state.get("_indexed_in") != os.getpid():  # else it may have dropped out of the cache
        state.update(_index=_index_of(owner.id), _indexed_in=os.getpid())
    index: _Index = state["_index"]
    return index.find(owner, key)
