"""The other half of send.py, which binds the globals that a message needs and then loads it."""

from __future__ import annotations

import importlib
import io
import itertools
import os
import pickle
import secrets
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import reduce
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .._channels.dict import Dict
from .._channels.pickling import Packed
from . import names
from .members import BoundHolders

# For each global that is needed, the key of its blob. INHERITED is its value at the fork.
Versions = dict[str, int]
Message = tuple[Versions, Packed]
INHERITED = 0

_MISSING = object()
_loading = threading.local()  # its `receiver` is the one that this thread last loaded for
sent_classes: weakref.WeakSet[type] = weakref.WeakSet()  # in the sender's process


class CodeReceiver:
    """Loads the messages of one CodeSender, whose globals it keeps in `namespace`.

    `ask` must get its arguments to the sender's answer(). `classes` are those of the sender's
    Baseline, if this process was forked from the sender.
    """

    def __init__(
        self,
        blobs: Dict,
        namespace: dict[str, Any],
        ask: Callable[[str | int, str], object],
        classes: Mapping[int, type] | None = None,
    ) -> None:
        self._blobs, self.namespace, self._ask, self.classes = blobs, namespace, ask, classes or {}
        self._is_guest = namespace is not names.main()
        self._inherited = namespace.copy()  # which also keeps them from being finalized here
        self._bound = namespace.copy()
        self._versions: Versions = {}
        self._holders: dict[str, BoundHolders] = {}
        self._never_finalized: list[Any] = []

    def watch_inherited(self) -> None:
        """Call this before running code that has not come in a message, and may assign members."""
        for name, value in self._inherited.items():
            if not name.startswith("__"):
                self._holders[name] = BoundHolders(value, None)

    def update(self, versions: Versions) -> None:
        """Bind these versions, but leave alone the globals that this process has assigned."""
        if versions.items() <= self._versions.items():
            return
        # A blob refers only to the blobs before it.
        changes = sorted((key, name) for name, key in versions.items() - self._versions.items())
        for key, group in itertools.groupby(changes, lambda change: change[0]):
            self._bind(key, [name for _, name in group])

    def _bind(self, key: int, group: list[str]) -> None:
        if key == INHERITED:  # those that have been watched since the fork are as they should be
            watched = {x: key for x in group if x in self._holders and x not in self._versions}
            self._versions |= watched
            group = [name for name in group if name not in watched]
        # This comes first, since loading a class changes the one that is here.
        assigned = {x: self._holders[x].assignments() for x in group if x in self._holders}
        values, identities = self._inherited, {}
        if key != INHERITED:
            values, finalizable, identities = self.load(self._blobs[key], has_imports=True)
            self._never_finalized += finalizable
        for name in group:
            old = self._bound.get(name, _MISSING)
            if name in values and self.namespace.get(name, old) is old:
                self.namespace[name] = self._bound[name] = values[name]
                self._holders[name] = BoundHolders(values[name], identities.get(name))
            else:
                assigned.pop(name, None)
            self._versions[name] = key
        for name, assignments in assigned.items():
            self._holders[name].assign(assignments)

    def load(self, packed: Packed, has_imports: bool = False) -> Any:
        _loading.receiver = self
        if not (self._is_guest or has_imports):
            return pickle.loads(packed[1], buffers=packed[2:])
        kind = _GuestUnpickler if self._is_guest else _Unpickler
        return kind(io.BytesIO(packed[1]), buffers=packed[2:]).load()

    def unpack(self, message: Message) -> Any:
        self.update(message[0])
        return self.load(message[1])

    def fetch(self, name: str) -> Any:
        """Get what a pickle names, such as the class of an object that came through a Queue."""
        if not name.startswith("__"):
            self._ask(name, key := secrets.token_hex(8))
            self._blobs.wait(key)
            self.update({**self._blobs.pop(key), **self._versions})
        if name not in self.namespace:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return self.namespace[name]

    def fetch_descriptor(self, number: int) -> int:
        with (
            tempfile.TemporaryDirectory() as folder,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox,
        ):
            inbox.bind(address := os.path.join(folder, "inbox"))
            self._ask(number, address)
            self._blobs.wait(address)
            if problem := self._blobs.pop(address):
                raise OSError(f"the caller could not pass on a file descriptor: {problem}")
            (descriptor,) = socket.recv_fds(inbox, 1, 1)[1]
        os.set_inheritable(descriptor, False)
        return descriptor


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: tuple[str, str, str]) -> Any:
        module, name, kind = place
        value = getattr(importlib.import_module(module), name, None)
        if type(value).__name__ != kind:
            raise pickle.UnpicklingError(
                f"a global is the {kind} {module}.{name}, but importing {module} does not make "
                "that; pass it as an argument, or set it in an initializer"
            )
        return value


class _GuestUnpickler(_Unpickler):
    """For a sender whose __main__ is not this process's."""

    def find_class(self, module: str, name: str) -> Any:
        if module != "__main__":
            return super().find_class(module, name)
        first, *path = name.split(".")
        return reduce(getattr, path, _loading.receiver.namespace[first])


# Pickles call the rest.


class RemoteDescriptor(NamedTuple):
    """A file descriptor of the sender's."""

    number: int

    def detach(self) -> int:
        return int(_loading.receiver.fetch_descriptor(self.number))


def new_function(code: CodeType, closure: Any, module: str) -> FunctionType:
    is_main = module == "__main__"
    members = _loading.receiver.namespace if is_main else vars(importlib.import_module(module))
    return FunctionType(code, members, None, None, closure)


def inherited_class(identity: int) -> Any:
    return _loading.receiver.classes[identity]


def call_without_hooks(hooks: list[tuple[type, str]], make: Callable[..., Any], args: Any) -> Any:
    hidden = [(owner, name, vars(owner)[name]) for owner, name in hooks if name in vars(owner)]
    for owner, name, _ in hidden:
        delattr(owner, name)
    try:
        return make(*args)
    finally:
        for owner, name, method in hidden:
            setattr(owner, name, method)


def finish_returned_class(kind: type, payload: tuple[Callable[[Any, Any], None], Any]) -> None:
    """Finish unpickling a class in a result. One of the sender's own keeps its own methods."""
    if kind not in sent_classes:
        payload[0](kind, payload[1])
