"""The worker's half of send_code.py, which loads code and globals into its own __main__."""

from __future__ import annotations

import functools
import io
import itertools
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .._channels.channel import Ring
from .._channels.dict import Dict
from .._channels.pickling import unpack
from .protocol import WANTED

_MISSING = object()

_shared_dict: Dict
_replies: Ring
_received: dict[str, tuple[int, Any]] = {}  # the version and the value of each global
_latest: dict[str, tuple[int, _Contents]] = {}  # the same, whether or not it was then set
_contents: weakref.WeakValueDictionary[str, _Contents] = weakref.WeakValueDictionary()
_opened: set[str] = set()
_requests = itertools.count()

sent_classes: weakref.WeakSet[type] = weakref.WeakSet()  # in the pool's own process


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def connect(shared_dict: Dict, replies: Ring) -> None:
    global _shared_dict, _replies
    _shared_dict, _replies = shared_dict, replies
    _main()["__getattr__"] = _ask_for


def _ask(subject: str | int) -> Any:
    slot = f"wanted {os.getpid()} {next(_requests)}"
    _replies.put((0, WANTED, (subject, slot)))
    answer = _shared_dict.wait(slot)
    del _shared_dict[slot]
    return answer


def _ask_for(name: str) -> Any:
    """Fetch what a pickle names, such as the class of an object that came through a Queue."""
    if not name.startswith("__") and (key := _ask(name)):
        return load_blob(key)
    raise AttributeError(f"module '__main__' has no function or class {name!r}")


class RemoteDescriptor(NamedTuple):
    """A file descriptor of the pool's own process."""

    number: int

    def detach(self) -> int:
        return int(_ask(self.number).detach())


def load_blob(key: str) -> Any:
    return unpack(_shared_dict[key])


@functools.lru_cache(maxsize=64)
def definition(key: str) -> Any:
    return load_blob(key)


def _bind(name: str, version: int, value: Any) -> None:
    """Set a global, unless this worker has a later version or has assigned it itself."""
    old_version, old_value = _received.get(name, (0, _MISSING))
    if version > old_version and _main().get(name, old_value) is old_value:
        _received[name] = version, value
        _main()[name] = value


class _Contents:
    """What is in a global's blob. While this is held, no second copy of it is made."""

    def __init__(self, key: str) -> None:
        self._others: set[_Contents] = set()
        packed = _shared_dict[key]
        unpickler: Any = _Unpickler(io.BytesIO(packed[1]), buffers=packed[2:])
        unpickler.others = self._others
        self.value, self.objects = unpickler.load()
        _contents[key] = self


def _contents_of(key: str) -> _Contents:
    return _contents.get(key) or _Contents(key)


class _Unpickler(pickle.Unpickler):
    others: set[_Contents]

    def persistent_load(self, place: tuple[str, int]) -> Any:
        self.others.add(contents := _contents_of(place[0]))
        return contents.objects[place[1]]


def set_globals(globals_: list[tuple[str, int, str]], wanted: str | None) -> Any:
    """Set globals from their names, versions and keys, and give the value of the one `wanted`."""
    value = None
    for name, version, key in globals_:
        if name not in _latest or version > _latest[name][0]:
            _latest[name] = version, _contents_of(key)
            _bind(name, version, _latest[name][1].value)
        if name == wanted:
            value = _contents_of(key).value
    return value


def _or_known(value: Any, own: tuple[str, int] | None) -> Any:
    """The copy of a global that is here already, else `value`."""
    version, known = _received.get(own[0], (0, None)) if own else (0, None)
    return known if own and version == own[1] else value


def new_function(code: CodeType, closure: Any, own: tuple[str, int] | None) -> Any:
    return _or_known(FunctionType(code, _main(), None, None, closure), own)


def cached(function: Any, parameters: dict[str, Any], own: tuple[str, int] | None) -> Any:
    """A function under lru_cache(). One with a name keeps its cache from task to task."""
    wrapper = functools.lru_cache(**parameters)(function)
    if own:
        _bind(*own, wrapper)
    return _or_known(wrapper, own)


def finish_returned_class(kind: type, payload: tuple[Callable[[Any, Any], None], Any]) -> None:
    """Finish unpickling a class in a reply. One of the pool's own keeps its own methods."""
    if kind not in sent_classes:
        payload[0](kind, payload[1])


def finish_definition(
    value: Any, payload: tuple[Callable[[Any, Any], None], Any, Any, Any]
) -> None:
    """Finish unpickling a function or a class. It may name a blob that sets its globals."""
    set_state, state, needs, own = payload
    version, known = _received.get(own[0], (0, None)) if own else (0, None)
    # A class that is here already keeps what this worker has set on it.
    if known is not value or version < own[1]:
        set_state(value, state)
    if needs and needs not in _opened:
        load_blob(needs)
        if len(_opened) > 4096:
            _opened.clear()
        _opened.add(needs)
    if own:
        _bind(own[0], own[1], value)
