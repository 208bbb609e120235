"""How the arrays in a shared model's arguments and results are nested, and what they are called.

A shared model's description has this as JSON, so that any process can take a call apart and put
its answer together. In that JSON an array is its name, None is null, and a container is
[kind, {key: child}].
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from .._data import tree
from .._data.arrays import named_arrays
from .message import is_frame

# None has no arrays, so it is treated as an empty container of a kind of its own.
_NONE = "none"


class Record(dict[str, Any]):
    """Stands for a dataclass or a library's result type, so that a worker need not import that."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has {', '.join(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@functools.cache
def _namedtuple_type(fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        return build, ("namedtuple", fields, list(self))  # pickle cannot find this type by name

    base = collections.namedtuple("base", fields)  # type: ignore[misc]
    return type("Result", (base,), {"__slots__": (), "__reduce__": reduce})


@functools.lru_cache(maxsize=256)
def _index_keys(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _split(value: Any) -> tree.Container | None:
    if type(value) is tuple:  # a common case, which the tests below would slow down
        return "tuple", _index_keys(len(value)), value
    if value is None:
        return _NONE, (), ()
    if type(value) is dict or isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError("a shared model's dicts must have str keys")
        return "dict" if type(value) is dict else "record", tuple(value), value.values()
    if is_frame(value):
        return _split(named_arrays(value))
    if dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
        return "record", names, [getattr(value, name) for name in names]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", tuple(value._fields), value
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", _index_keys(len(value)), value
    return None


def build(kind: str, keys: Sequence[str], children: list[Any]) -> Any:
    if kind == "tuple":
        return tuple(children)
    if kind == "list":
        return children
    if kind == "namedtuple":
        return _namedtuple_type(keys)(*children)
    if kind == _NONE:
        return None
    return (dict if kind == "dict" else Record)(zip(keys, children, strict=False))


def pattern_node(kind: str, keys: Sequence[str], children: list[Any]) -> Any:
    """Make a container's part of a pattern; see ext/objects/form.h."""
    if kind == _NONE:
        return None
    container = {"tuple": tuple, "namedtuple": tuple, "list": list}.get(kind, dict)
    return container, None if kind in ("tuple", "list") else tuple(keys), tuple(children)


def template_node(kind: str, keys: Sequence[str], children: list[Any]) -> Any:
    """Make the part of a template that does what build() does."""
    if kind == _NONE:
        return None
    if kind == "namedtuple":
        return None, tuple(children), functools.partial(tuple.__new__, _namedtuple_type(keys))
    finish = {"list": list, "record": Record}.get(kind)
    return None if kind in ("tuple", "list") else tuple(keys), tuple(children), finish


def _split_json(part: Any) -> tree.Container | None:
    if isinstance(part, str):
        return None
    return (_NONE, (), ()) if part is None else (part[0], tuple(part[1]), part[1].values())


def _build_json(kind: str, keys: Sequence[str], children: list[Any]) -> Any:
    return None if kind == _NONE else [kind, dict(zip(keys, children, strict=True))]


def _children_of(value: Any, wanted_kind: str, wanted: Sequence[str]) -> list[Any]:
    """Any kind of container will do in place of the example's, if it has the same keys."""
    kind, keys, children = _split(value) or (None, (), ())
    if (kind == _NONE) == (wanted_kind == _NONE):
        if keys == wanted:
            return list(children)
        if set(keys) == set(wanted):
            return list(map(dict(zip(keys, children, strict=True)).__getitem__, wanted))
    found = type(value).__name__ if kind in (None, _NONE) else list(keys)
    raise TypeError(f"the model was shared with {list(wanted) or None}, and was given {found}")


@functools.lru_cache(maxsize=256)
def _names_of(structure: tree.Structure) -> tuple[str, ...]:
    paths = tree.paths(structure)
    if len(paths) == 1:
        return ("",)  # it can then travel as a lone array
    names: list[str] = []
    for name in map(".".join, paths):
        # Keys that have dots in them can give two arrays the same path.
        names.append(name + "'" * len(names) if name in names else name)
    return tuple(names)


class Nesting(NamedTuple):
    structure: tree.Structure
    names: tuple[str, ...]  # of the arrays, in the order of the structure's leaves

    @classmethod
    def of(cls, value: Any, is_array: Callable[[Any], bool]) -> tuple[Self, dict[str, Any]]:
        """Give the nesting of `value`, and its arrays by name."""

        def split(part: Any) -> tree.Container | None:
            if is_array(part):
                return None
            if container := _split(part):
                return container
            raise TypeError(
                f"a shared model takes and gives tensors, alone or in tuples, lists and dicts, and "
                f"not a {type(part).__name__}; share a method that does, with method="
            )

        arrays, structure = tree.flatten(value, split)
        names = _names_of(structure)
        return cls(structure, names), dict(zip(names, arrays, strict=False))

    @classmethod
    def from_json(cls, description: Any) -> Self:
        names, structure = tree.flatten(description, _split_json)
        return cls(structure, tuple(names))

    def to_json(self) -> Any:
        return tree.unflatten(iter(self.names), self.structure, _build_json)

    def matches(self, other: Nesting) -> bool:
        """Whether the two are the same, but perhaps for the order of a dict's keys."""
        return self == other or bool(self.to_json() == other.to_json())

    def flatten(self, value: Any) -> dict[str, Any]:
        """Give the arrays of `value` by name, or raise TypeError if it is nested in another way."""
        arrays = tree.flatten_like(value, self.structure, _children_of)
        return dict(zip(self.names, arrays, strict=False))

    def rebuild(self, arrays: Mapping[str, Any]) -> Any:
        """The reverse of flatten()."""
        return tree.unflatten(map(arrays.__getitem__, self.names), self.structure, build)
