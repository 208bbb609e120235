"""The nesting of a model's arguments and results, as JSON, apart from the arrays in it.

A skeleton is None, the name of an array, or [kind, {key: skeleton}].
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

Skeleton = Any


class Record(dict[str, Any]):
    """Stands for a dataclass or a library's result type, which a worker need not import."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has {', '.join(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def _parts(value: Any) -> tuple[str, dict[str, Any]] | None:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a shared model's dicts must have str keys")
        return "dict" if type(value) is dict else "record", dict(value)
    if dataclasses.is_dataclass(value):
        return "record", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return kind, {str(index): item for index, item in enumerate(value)}
    return None


def split(value: Any, is_array: Callable[[Any], bool]) -> tuple[Skeleton, dict[str, Any]]:
    """The skeleton of `value`, and its arrays by name. A lone array is called ""."""
    arrays: dict[str, Any] = {}

    def visit(item: Any, path: tuple[str, ...]) -> Skeleton:
        if item is None:
            return None
        if is_array(item):
            name = "" if lone else ".".join(path)
            name += "'" * len(arrays) if name in arrays else ""
            arrays[name] = item
            return name
        if not (parts := _parts(item)):
            raise TypeError(
                f"a shared model takes and gives tensors, alone or in tuples, lists and dicts, and "
                f"not a {type(item).__name__}; share a method that does, with method="
            )
        return [parts[0], {key: visit(part, (*path, key)) for key, part in parts[1].items()}]

    lone = False
    skeleton = visit(value, ())
    if len(arrays) == 1:
        lone = True
        arrays.clear()
        skeleton = visit(value, ())
    return skeleton, arrays


def pick(skeleton: Skeleton, value: Any, arrays: dict[str, Any]) -> None:
    """Add the arrays of `value`, which must be nested as `skeleton` is, to `arrays`."""
    if isinstance(skeleton, str):
        arrays[skeleton] = value
        return
    parts = _parts(value)
    given = parts[1] if parts else {}
    wanted = skeleton[1] if skeleton else {}
    if given.keys() != wanted.keys() or (value is None) != (skeleton is None):
        found = list(given) if parts else type(value).__name__
        raise TypeError(f"the model was shared with {list(wanted) or None}, and was given {found}")
    for key, part in wanted.items():
        pick(part, given[key], arrays)


@functools.cache
def _namedtuple(fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        return _make_namedtuple, (self._asdict(),)

    base = collections.namedtuple("base", fields)  # type: ignore[misc]
    return type("Result", (base,), {"__slots__": (), "__reduce__": reduce})


def _make_namedtuple(parts: dict[str, Any]) -> Any:
    return _namedtuple(tuple(parts))(*parts.values())


_MAKERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "dict": dict,
    "record": Record,
    "namedtuple": _make_namedtuple,
    "tuple": lambda parts: tuple(parts.values()),
    "list": lambda parts: list(parts.values()),
}


def join(skeleton: Skeleton, arrays: Mapping[str, Any]) -> Any:
    """The reverse of split()."""
    if skeleton is None:
        return None
    if isinstance(skeleton, str):
        return arrays[skeleton]
    kind, parts = skeleton
    return _MAKERS[kind]({key: join(part, arrays) for key, part in parts.items()})
