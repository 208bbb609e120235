"""Gives keys that are equal in Python, such as 1, 1.0 and True, the same canonical form.

The library's dict compares keys as bytes, so it stores the canonical form as the key, and a pickle
of the user's own key as its label. A canonical form is plain data. A key that has no plain
equivalent becomes a list that starts with a word, such as ["set", ...]. That cannot be mistaken for
another key, because lists are unhashable.
"""

from __future__ import annotations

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


class _OpaqueKey(Exception):
    """The key has no canonical form that we can compute: only its own __eq__ knows its equals."""


def fits_int64(number: int) -> bool:
    return -(1 << 63) <= number < 1 << 63


def _unique_form() -> list[Any]:
    """Give a form that no other key has, for a key such as NaN that equals nothing."""
    return ["unequal", os.urandom(16)]


def _canonical_number(number: Any) -> Any:
    """Give the int or else the float that equals a real number exactly, or else its ratio."""
    try:
        numerator, denominator = number.as_integer_ratio()
    except OverflowError:
        return math.inf if number > 0 else -math.inf
    except ValueError:
        return _unique_form()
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


def _canonical_form(key: Any) -> Any:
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
        return tuple(map(_canonical_form, key))
    if _compares_as(key, frozenset):
        return ["set", *sorted(map(_canonical_form, key), key=repr)]
    # item() has left NumPy's long types as they are, since Python has no number that wide.
    if _compares_as(key, complex) or isinstance(key, np.complexfloating):
        real = _canonical_number(key.real)
        return ["complex", real, _canonical_number(key.imag)] if key.imag else real
    if (
        _compares_as(key, int)
        or _compares_as(key, float)
        or isinstance(key, np.floating)
        or is_instance(key, "fractions", "Fraction")
        or is_instance(key, "decimal", "Decimal")
    ):
        return _canonical_number(key)
    if "uuid" in sys.modules and _compares_as(key, sys.modules["uuid"].UUID):
        return ["uuid", key.bytes]
    raise _OpaqueKey


class _OpaqueKeyIndex:
    """A copy of a shared dict's opaque keys, in an ordinary dict that can look them up by __eq__.

    An opaque key's canonical form is its pickle, or the pickle of an equal key that was inserted
    first. The library inserts such a key only if no other labelled key has been inserted since the
    index was last updated, so equal keys never get two entries.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._canonical_keys: dict[Any, Any] = {}
        self._cursor = b""

    def _catch_up(self, owner: _core.Dict) -> None:
        if len(self._canonical_keys) > 2 * len(owner) + 64:  # most have been deleted
            self._canonical_keys, self._cursor = {}, b""
        inserted, cursor = owner._canonical_keys(self._cursor)
        for new in inserted:
            if type(new) is list and new[0] == "pickle":
                self._canonical_keys[pickle.loads(new[1])] = new
        self._cursor = cursor

    def find(self, owner: _core.Dict, key: Any) -> tuple[Any, bytes]:
        with self._lock:
            self._catch_up(owner)
            found, cursor = self._canonical_keys.get(key), self._cursor
        if found is None:
            pickled = pickle.dumps(key)
            found = ["pickle", pickled] if pickle.loads(pickled) == key else _unique_form()
        return found, cursor


@functools.lru_cache(maxsize=8)
def _index_of(identity: int) -> _OpaqueKeyIndex:
    """A process's handles to one dict share an index, as each task brings a worker a new handle."""
    return _OpaqueKeyIndex()


os.register_at_fork(after_in_child=_index_of.cache_clear)  # another thread may have held a lock


def canonical_key(owner: _core.Dict, key: Any) -> tuple[Any, bytes | None]:
    """Give a key's canonical form, and a cursor or None.

    If the form depends on the dict's other keys, the cursor says how far those were read.
    """
    hash(key)  # raises TypeError for an unhashable key, as a dict does
    try:
        return _canonical_form(key), None
    except _OpaqueKey:
        pass
    state = vars(owner)
    # The handle keeps its index, since the cache may drop it. A forked child needs a new one.
    if state.get("_indexed_in") != os.getpid():
        state.update(_index=_index_of(owner.id), _indexed_in=os.getpid())
    index: _OpaqueKeyIndex = state["_index"]
    return index.find(owner, key)
