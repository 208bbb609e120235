"""Detects whether an object has changed, at any depth, since it was sent to the workers."""

from __future__ import annotations

import abc
import contextlib
import enum
import gc
import pickle
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from .. import _compat, _core
from .._channels.pickling import multiprocessing_reducer, reduce_special
from .._data.arrays import is_instance
from .._handle import Shared
from .mapped_arrays import lies_in_a_file, reduce_dataset_view
from .reducers import (
    CACHE,
    is_importable,
    is_shared_by_torch,
    reduce_decoration,
)

CONSTANT = (type(None), bool, int, float, complex, str, bytes)
_CODE = (FunctionType, type, CACHE)
_CONTAINERS = (dict, list, set, tuple, frozenset, CellType)
_WRAPPERS = (staticmethod, classmethod, property)
_MAX_WALKED = 1024  # items of a container; pickle is quicker to take in more
_MAX_SLIGHT = 100_000  # referents


def _is_reference(value: Any) -> bool:
    """Whether a worker gets the object itself, or its own equal, and not a copy of its state."""
    if isinstance(value, _CODE):
        return is_importable(value)
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType)
    if isinstance(value, ModuleType | Shared) or lies_in_a_file(value):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package == "torch":
        return is_shared_by_torch(value)
    return package == "multiprocessing" or bool(multiprocessing_reducer(value))


def _is_mutable(value: Any) -> bool:
    """Whether it is data that a program could tell from a copy."""
    kind: Any = type(value)
    if kind in (list, dict, set):
        return True
    if kind.__module__ in ("torch", "torch.nn.parameter"):
        return is_instance(value, "torch", "Tensor") and not is_shared_by_torch(value)
    return kind.__hash__ in (None, object.__hash__) and not (
        isinstance(value, _CODE + _WRAPPERS) or _is_reference(value)
    )


def _is_own_member(name: str, member: Any) -> bool:
    """Whether a class's author put it there, and it can have something inside."""
    if isinstance(member, _CODE + _WRAPPERS):
        return True
    is_machinery = name in vars(abc.ABC) or name[:1] == name[-1:] == "_"
    return not (is_machinery or isinstance(member, enum.Enum) or hasattr(type(member), "__get__"))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Code and references count by identity, and are added to `met`."""

    def __init__(self, file: object, met: list[Any]) -> None:
        super().__init__(file, protocol=5)
        self._met = met

    def reducer_override(self, value: Any) -> Any:
        if value is id:
            return NotImplemented
        if isinstance(value, _CODE) or _is_reference(value):
            self._met.append(value)
            return id, (id(value),)
        reduced = reduce_decoration(value) or reduce_dataset_view(value)
        return reduced or reduce_special(value, "", [])


class _Changed(Exception):
    pass


class _Pickle:
    """Some objects, and the pieces of their pickle."""

    def __init__(self, values: list[Any], met: list[Any], objects: list[Any]) -> None:
        self._values = values
        self._pieces: list[bytes] = []
        self._position: int | None = None  # of the piece to compare, once all are recorded
        pickler = _Pickler(self, met)
        with contextlib.suppress(Exception):  # sending it will say what is wrong
            pickler.dump(values)
            objects += (value for _, value in pickler.memo.copy().values())

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        if self._position is None:
            return self._pieces.append(bytes(raw))
        piece = self._pieces[self._position]
        self._position += 1
        if len(piece) != len(raw) or not piece.startswith(raw):  # == would go byte by byte
            raise _Changed

    def holds(self) -> bool:
        self._position = 0
        try:
            _Pickler(self, []).dump(self._values)
        except Exception:
            return False
        return self._position == len(self._pieces)


class Snapshot:
    """Code and small or flat containers are compared by their referents, the rest by pickle."""

    def __init__(self, value: Any) -> None:
        self._met: dict[int, Any] = {}  # held, so that their ids stay theirs
        self._nodes: list[Any] = []
        self._pickles: list[_Pickle] = []
        self._objects: list[Any] = []
        self._machinery: set[int] = set()
        pending = [value]
        while pending:
            if data := self._walk(pending):
                self._pickles.append(_Pickle(data, pending, self._objects))
        self._referents = _core.referents(self._nodes)
        self.is_slight = not self._pickles and len(self._referents) < _MAX_SLIGHT

    def mutable_objects(self) -> dict[int, Any]:
        """Those inside it, by their ids. Ask once: some were made only to be pickled."""
        objects, self._objects = [*self._met.values(), *self._objects], []
        data = (x for x in objects if type(x) not in CONSTANT and id(x) not in self._machinery)
        return {id(x): x for x in data if _is_mutable(x)}

    def _walk(self, pending: list[Any]) -> list[Any]:
        """Empty `pending`, and give what is left to pickle."""
        data = []
        while pending:
            value = pending.pop()
            if type(value) in CONSTANT or id(value) in self._met:
                continue
            self._met[id(value)] = value
            if (parts := self._open(value)) is None:
                data.append(value)
            else:
                pending += parts
        return data

    def _open(self, value: Any) -> list[Any] | None:
        """Watch what an object refers to, and give what to look into. None if it takes pickle."""
        kind = type(value)
        if kind in _CONTAINERS:
            return self._open_container(value)
        if kind in _WRAPPERS:
            return [part for part in gc.get_referents(value) if callable(part)]
        if _is_reference(value):
            return []
        if kind is CACHE:
            return [value.__wrapped__]
        if kind is FunctionType:
            return self._open_function(value)
        return self._open_class(value) if isinstance(value, type) else None

    def _open_container(self, container: Any) -> list[Any] | None:
        items = _core.referents([container])[1:]
        if set(map(type, items)).issubset(CONSTANT):
            items = []
        elif len(items) > _MAX_WALKED:
            return None
        self._nodes.append(container)
        return items

    def _open_function(self, function: FunctionType) -> list[Any]:
        # Python makes these two on first use, which would look like a change.
        attributes = vars(function)
        with contextlib.suppress(NameError):  # see with_sendable_annotations()
            _ = function.__annotations__
        self._nodes.append(function)
        self._machinery |= {id(attributes), id(function.__kwdefaults__)}
        return [attributes, function.__defaults__, function.__kwdefaults__, function.__closure__]

    def _open_class(self, kind: type) -> list[Any]:
        _compat.slot_names(kind)  # adds a member now, which pickling would add later
        # From Python 3.14 this computes the annotations. It is never sent, and its closure holds
        # the whole class dict, parts of which cannot be pickled and so would always seem changed.
        annotate = getattr(kind, "__annotate__", None)
        members = vars(kind)
        self._nodes += gc.get_referents(members)  # the dict behind the proxy
        own = (x for name, x in members.items() if x is not annotate and _is_own_member(name, x))
        return [*kind.__bases__, *own]

    def holds(self) -> bool:
        """Whether all is as it was. One thread at a time may ask, unless it `is_slight`."""
        return _core.has_referents(self._nodes, self._referents) and (
            not self._pickles or all(part.holds() for part in self._pickles)
        )
