"""The arrays of a request or an answer, and the names under which they travel.

A message is an array, a tuple of arrays or a dict of arrays. Only a flat list of named arrays
crosses shared memory, so the names tell the other side which of the three it was:

    array               ""
    (a, b)              "#0", "#1"
    {"x": a, "y": b}    "x", "y"

A dict's key that could be taken for one of the other forms gets "=" in front.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .. import _core
from .._data.arrays import Entry, to_entry, to_host

_POSITION = "#"
_ESCAPE = "="


def name_of_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"arrays are named by str, not by {key!r}")
    is_ambiguous = key in _core.LONE_NAMES or key.startswith((_POSITION, _ESCAPE))
    return _ESCAPE + key if is_ambiguous else key


def flatten(message: Any) -> dict[str, Any]:
    """Give the message's arrays by name, on the host."""
    if isinstance(message, tuple):
        named: Iterable[tuple[str, Any]] = ((f"{_POSITION}{i}", x) for i, x in enumerate(message))
    elif isinstance(message, Mapping):
        named = ((name_of_key(key), value) for key, value in message.items())
    else:
        named = [("", message)]
    return {name: to_host(name, value) for name, value in named}


def rebuild(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    """The reverse of flatten()."""
    if len(names) == 1 and names[0] in _core.LONE_NAMES:
        return arrays[0]
    if names and names[0].startswith(_POSITION):
        return arrays
    return {name.removeprefix(_ESCAPE): array for name, array in zip(names, arrays, strict=True)}


def to_entries(arrays: Mapping[str, Any]) -> tuple[Entry, ...]:
    entries = tuple(to_entry(name, array) for name, array in arrays.items())
    for entry in entries:
        if entry.numpy_dtype or entry.ragged:
            dtype = arrays[entry.name].dtype
            raise TypeError(
                f"{describe_array(entry.name)} holds {dtype}, which a call cannot carry"
            )
    return entries


def describe_array(name: str) -> str:
    """Give the words by which an error message refers to the array `name`."""
    return f"the array {name.removeprefix(_ESCAPE)!r}" if name else "the array"
