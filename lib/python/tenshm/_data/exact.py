"""Making one NumPy array of a list, without the losses that np.asarray() allows itself.

NumPy rounds large integers that stand beside floats, turns numbers beside text into text, drops a
string's trailing NULs, and drops masks. Each of these is refused here.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

_MAX_DEPTH = 32
_LARGEST_SAFE_INTEGER = 2**53


def unmasked(name: str, value: Any) -> Array:
    """np.asarray(), for a value that has no masked elements."""
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        mask = np.ma.getmask(value)
        if mask is not np.ma.nomask and any(np.asarray(mask).tobytes()):  # It may have fields.
            raise ValueError(f"the array {name!r} has masked values; use filled()")
    return np.asarray(value)


def _survives(part: Array, dtype: np.dtype[Any]) -> bool:
    if not (part.dtype.kind == dtype.kind or {part.dtype.kind, dtype.kind} <= set("biufc")):
        return False
    with np.errstate(all="ignore"):
        try:
            promoted = part.astype(dtype)
        except OverflowError:  # Newer releases of NumPy raise this for times.
            return False
        if dtype.kind == "c" and part.dtype.kind != "c":
            promoted = promoted.real
        # The way back saturates on some processors, and would then hide a rounding upwards.
        is_rounded = part.dtype.kind in "iu" and promoted.dtype.kind == "f"
        if is_rounded and (promoted >= float(np.iinfo(part.dtype).max + 1)).any():
            return False
        return np.array_equal(promoted.astype(part.dtype), part, equal_nan=dtype.kind in "fcmM")


def check_promotion(name: str, parts: Sequence[Any], dtype: np.dtype[Any]) -> None:
    """Refuse arrays whose values would not all be the same as elements of `dtype`."""
    for part in parts:
        if part.dtype != dtype and not dtype.hasobject and not _survives(np.asarray(part), dtype):
            raise ValueError(
                f"{name!r} mixes {part.dtype} with other values, and {dtype} cannot hold them all "
                f"exactly; convert them to one dtype, or give them as separate arrays"
            )


def _leaves(name: str, items: Sequence[Any]) -> tuple[Sequence[Any], set[type]]:
    """Give all that nested lists hold, and the types of that."""
    for _ in range(_MAX_DEPTH):
        types = set(map(type, items))
        lists = [issubclass(kind, list | tuple | range) for kind in types]
        if not any(lists):
            return items, types
        if not all(lists):
            items = [x if isinstance(x, list | tuple | range) else [x] for x in items]
        items = list(itertools.chain.from_iterable(items))
    raise ValueError(f"the lists of {name!r} nest deeper than the limit of {_MAX_DEPTH}")


def _check_leaves(name: str, leaves: Sequence[Any], dtype: np.dtype[Any]) -> None:
    parts = []
    for leaf in leaves:
        if type(leaf) is float and dtype == np.float64:
            continue
        if type(leaf) is int and dtype == np.float64 and abs(leaf) <= _LARGEST_SAFE_INTEGER:
            continue
        if isinstance(leaf, str | bytes) and leaf[-1:] in ("\0", b"\0"):
            raise ValueError(f"{name!r} has text that ends in NUL; give a flat list of strings")
        if type(leaf) is str and dtype.kind == "U":
            continue
        parts.append(np.asarray(leaf))
    check_promotion(name, parts, dtype)


def to_array(name: str, items: Sequence[Any]) -> Array:
    """Give a list, whose items may be lists or arrays of one shape, as an array of equal values."""
    leaves, types = _leaves(name, items)
    if any(kind is not np.ndarray and issubclass(kind, np.ndarray) for kind in types):
        for leaf in leaves:
            unmasked(name, leaf)
    try:
        array = np.asarray(items)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name!r} makes no array, nor a list of arrays: {error}") from None
    if array.dtype.hasobject:
        raise TypeError(f"the array {name!r} holds Python objects; give numbers or strings")
    if array.dtype.kind in "biufc" and types == {array.dtype.type}:
        return array
    if types <= {bool, float} or (types <= {bool, int} and array.dtype.kind in "iu"):
        return array
    # NumPy makes floats of integers that int64 and uint64 each hold only some of.
    if types <= {bool, int} and min(leaves) >= 0:
        return np.asarray(items, np.uint64)
    _check_leaves(name, leaves, array.dtype)
    return array
