"""The arrays of a request or an answer, and the names under which they travel.

A message is an array, a tuple of arrays or a dict of arrays. Only a flat list of named arrays
crosses shared memory, so the names tell the other side which of the three it was:

    array               ""
    (a, b)              "#0", "#1"
    {"x": a, "y": b}    "x", "y"

A dict's key that could be taken for one of the other forms gets "=" in front.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._data import tree
from .._data.arrays import Entry, to_entry, to_host

_POSITION = "#"
_ESCAPE = "="


def name_of_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"arrays are named by str, not by {key!r}")
    is_ambiguous = key in _core.LONE_NAMES or key.startswith((_POSITION, _ESCAPE))
    return _ESCAPE + key if is_ambiguous else key


def _split(message: Any) -> tree.Container | None:
    if isinstance(message, tuple):
        return tuple, range(len(message)), message
    return (dict, tuple(message), message.values()) if isinstance(message, Mapping) else None


@functools.lru_cache(maxsize=256)
def _names_of(structure: tree.Structure) -> list[str]:
    if structure is None:
        return [""]
    kind, keys, _ = structure
    return [f"{_POSITION}{key}" if kind is tuple else name_of_key(key) for key in keys]


def flatten(message: Any) -> dict[str, Any]:
    """Give the message's arrays by name, on the host."""
    values, structure = tree.flatten(message, _split, 1)
    names = _names_of(structure)
    return {name: to_host(name, values[index]) for index, name in enumerate(names)}


def rebuild(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    """The reverse of flatten()."""
    if len(names) == 1 and names[0] in _core.LONE_NAMES:
        return arrays[0]
    if names and names[0].startswith(_POSITION):
        return arrays
    return {name.removeprefix(_ESCAPE): array for name, array in zip(names, arrays, strict=True)}


def to_entries(arrays: Mapping[str, Any]) -> tuple[Entry, ...]:
    entries = tuple(map(to_entry, arrays, arrays.values()))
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
