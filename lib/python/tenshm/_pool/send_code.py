"""Sends the functions, classes and globals of __main__ to a process pool's workers.

They travel by value, through cloudpickle, but for their globals. In a worker they all share its
own __main__, as they would under multiprocessing, so what an initializer sets is there for the
tasks. Each global has a version and a blob of its own, and is sent again only when it changes.
An object that several globals share is in one blob, which the others refer to.
"""

from __future__ import annotations

import dis
import functools
import io
import itertools
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from .. import _compat, _core
from .._channels.dict import Dict
from .._channels.pickling import Packed, multiprocessing_reducer, pack, reduce_special
from .._handle import Loan
from . import receive_code
from .mapped_arrays import reduce_dataset_view, reduce_file_view
from .reducers import (
    CACHE,
    Spawning,
    is_importable,
    is_ordinary,
    is_shared_by_torch,
    reduce_decoration,
    with_sendable_annotations,
)
from .snapshot import CONSTANT, Snapshot

_CACHED = 256
_SLOW_CHECK = 0.001  # seconds for one global
_SECONDS_BEFORE_WARNING = 2.0  # seconds of such checks, before the user is told
_DEFINED = (FunctionType, type)
_CODE = (*_DEFINED, BuiltinFunctionType, CACHE)
_MISSING = object()


def _main() -> dict[str, Any]:
    return sys.modules["__main__"].__dict__


@functools.lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> frozenset[str]:
    names = (x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL"))
    inner = (_globals_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(names).union(*inner)


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _CACHED:
        del cache[next(iter(cache))]
    cache[key] = value


def _is_named(code: Any) -> bool:
    """Whether a function or a class is defined at the top of __main__."""
    return bool(
        code.__module__ == "__main__" and _main().get(getattr(code, "__name__", "")) is code
    )


def _is_lasting(code: Any) -> bool:
    """Whether it is worth keeping for later tasks. A closure would keep its data alive."""
    if isinstance(code, BuiltinFunctionType):
        return isinstance(code.__self__, ModuleType)
    if is_importable(code) or _is_named(code):
        return True
    return (
        isinstance(code, FunctionType)
        and code.__globals__ is _main()
        and not (code.__closure__ or code.__kwdefaults__ or vars(code))
        and all(type(value) in CONSTANT for value in code.__defaults__ or ())
    )


class _Global:
    """One version of a global."""

    blob: Blob | None = None

    def __init__(self, value: Any, version: int) -> None:
        self.value, self.version = value, version
        self.snapshot = None if type(value) in CONSTANT else Snapshot(value)
        self.uses: set[str] = set()  # the globals of the code in it
        self.places: dict[int, _Place] = {}  # of its mutable objects, by their ids


class Blob:
    """Something packed. While this lives, so do the handles and the globals that it refers to."""

    packed: Packed = ((),)
    key = ""
    loans: tuple[Loan, ...] = ()
    spawning: Spawning  # has its file descriptors
    snapshot: Snapshot | None = None  # of a definition that is no global
    objects: list[Any]  # a global's mutable ones, held so that their ids stay theirs

    def __init__(self, shared_dict: Dict) -> None:
        self._shared_dict = shared_dict
        self._pid = os.getpid()
        self.needs: list[Blob] = []
        # The globals that it brings, and the names that its code might come to use.
        self.globals: dict[str, _Global] = {}
        self.undefined: set[str] = set()

    def store(self, key: str) -> Blob:
        """Put it in the shared dict, where workers look for it."""
        self._shared_dict[key] = self.packed
        self.key, self.packed = key, ((),)
        return self

    def __del__(self, redeem: Any = _core.redeem, getpid: Any = os.getpid) -> None:
        if (self.loans or self.key) and self._pid == getpid():
            redeem(self.loans)
            if self.key and not self._shared_dict.closed:
                del self._shared_dict[self.key]


# The blobs of the functions and classes that one call has met, so that it checks each once.
Definitions = dict[Any, Blob]

_Place = tuple[Blob, int]  # an index into its objects


class _SetGlobals:
    """When it is unpickled it sets globals, and becomes the value of one."""

    def __init__(self, *args: Any) -> None:
        self._args = args

    def __reduce__(self) -> Any:
        return receive_code.set_globals, self._args


class _PlainPickler(pickle.Pickler):
    """For small arguments, several times as quick as _Pickler. It gives up on what needs that."""

    __slots__ = "code_sender", "definitions", "needs"
    code_sender: CodeSender
    needs: list[Blob]
    definitions: Definitions

    def reducer_override(self, value: Any) -> Any:
        if value is receive_code.definition:
            return NotImplemented
        if isinstance(value, _DEFINED):
            if reference := self.code_sender.refer_to(value, self.definitions, self.needs):
                return reference
            if is_importable(value) and not cloudpickle.list_registry_pickle_by_value():
                return NotImplemented
        elif is_ordinary(value):
            return NotImplemented
        raise pickle.PicklingError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    code_sender: CodeSender
    blob: Blob
    definitions: Definitions

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _DEFINED):
            return self._refer_to(value) or self._reduce_definition(value)
        if (reducer := multiprocessing_reducer(value)) and is_shared_by_torch(value):
            return reducer(value)
        return reduce_decoration(value, self._own) or self._reduce_data(value)

    def _reduce_data(self, value: Any) -> Any:
        return reduce_special(value, self.carrier, self.loans)

    def _refer_to(self, code: Any) -> Any:
        return self.code_sender.refer_to(code, self.definitions, self.blob.needs)

    def _reduce_definition(self, value: Any) -> Any:
        reduced = super().reducer_override(with_sendable_annotations(value))
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, args, state, _, _, set_state = reduced
        needs, own = None, self._own(value)
        if isinstance(value, FunctionType) and value.__globals__ is _main():
            make, args = receive_code.new_function, (value.__code__, args[-1], own)
            state[1]["__globals__"] = {}
            needs = self._use(_globals_in(value.__code__))
        if isinstance(value, type):
            receive_code.sent_classes.add(value)
        return (
            make,
            args,
            (set_state, state, needs, own),
            None,
            None,
            receive_code.finish_definition,
        )

    def _own(self, value: Any) -> tuple[str, int] | None:
        """Its name and version. Bound to that name in the worker too, it can come back by name."""
        return self._bound_to(value.__name__) if _is_named(value) else None

    def _bound_to(self, name: str) -> tuple[str, int]:
        return name, self.code_sender.enclose(self.blob, name).version

    def _use(self, names: frozenset[str]) -> str | None:
        """The key of a blob that sets these globals, if a function has to open one."""
        if not names:
            return None
        blob = self.code_sender.globals_of(names)
        self.blob.needs.append(blob)
        self.blob.globals |= blob.globals
        self.blob.undefined |= blob.undefined
        return blob.key


class _GlobalPickler(_Pickler):
    """Packs one global, and only notes those that its code uses. `blob` is what sets them all."""

    uses: set[str]
    places: dict[int, _Place]  # of the objects that are in other blobs
    unplaced: dict[int, Any]
    objects: list[Any]  # those of them that it has met

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if place := self.places.get(id(value)):
            return place[0].key, place[1]
        if id(value) in self.unplaced:
            self.objects.append(self.unplaced.pop(id(value)))
        return None

    def _reduce_data(self, value: Any) -> Any:
        return reduce_dataset_view(value) or reduce_file_view(value) or super()._reduce_data(value)

    def _refer_to(self, code: Any) -> None:
        return None

    def _own(self, value: Any) -> tuple[str, int] | None:
        if _is_named(value):
            self.uses.add(value.__name__)
            return self._bound_to(value.__name__)
        names = (name for name, other in list(_main().items()) if other is value)
        return next(map(self._bound_to, names), None)

    def _use(self, names: frozenset[str]) -> None:
        self.uses |= names


class CodeSender:
    """Packs what one pool sends. Any thread may use it."""

    def __init__(self, shared_dict: Dict) -> None:
        self._shared_dict = shared_dict
        self._lock = threading.RLock()
        self._counter = itertools.count(1)
        self._globals: dict[str, _Global] = {}
        self._by_names: dict[frozenset[str], Blob] = {}
        self._definitions: dict[Any, Blob] = {}
        self._seconds_until_warning = _SECONDS_BEFORE_WARNING

    def _holds(self, name: str, snapshot: Snapshot) -> bool:
        if snapshot.is_slight:
            return snapshot.holds()
        with self._lock:
            start = time.thread_time()
            holds = snapshot.holds()
            if (
                seconds := time.thread_time() - start
            ) > _SLOW_CHECK and self._seconds_until_warning > 0:
                self._seconds_until_warning -= seconds
                if self._seconds_until_warning <= 0:
                    warnings.warn(
                        f"each call of the pool spends {seconds * 1000:.0f} ms looking for changes "
                        f"in {name!r}; keep it in a tenshm.Dataset, or make one call of map()",
                        RuntimeWarning,
                        stacklevel=1,
                    )
        return holds

    def _is_current(self, blob: Blob) -> bool:
        main = _main()
        for name, known in blob.globals.items():
            if main.get(name, _MISSING) is not known.value or (
                known.snapshot and not self._holds(name, known.snapshot)
            ):
                return False
        if blob.snapshot and not self._holds("a function", blob.snapshot):
            return False
        return not blob.undefined or main.keys().isdisjoint(blob.undefined)

    def _global(self, name: str) -> _Global:
        value, known = _main().get(name, _MISSING), self._globals.get(name)
        if known:
            if known.value is value and (not known.snapshot or self._holds(name, known.snapshot)):
                return known
            self._forget(name)
        self._globals[name] = known = _Global(value, next(self._counter))
        return known

    def _forget(self, name: str) -> None:
        """Let go of the blobs that have an old value of a global."""
        del self._globals[name]
        cache: dict[Any, Blob]
        for cache in self._by_names, self._definitions:
            for key, blob in list(cache.items()):
                if name in blob.globals:
                    del cache[key]

    def enclose(self, blob: Blob, name: str) -> _Global:
        """Record that a global is part of `blob`."""
        if name not in blob.globals:
            blob.globals[name] = self._global(name)
        return blob.globals[name]

    def _share(self, new: _Global, objects: dict[int, Any]) -> None:
        """Find those of its objects that were sent in a global which has not changed since."""
        for name, known in list(self._globals.items()):
            if known is new or not (common := known.places.keys() & objects.keys()):
                continue
            if known.snapshot and self._holds(name, known.snapshot):
                new.places.update((key, known.places[key]) for key in common)
                new.uses |= known.uses
            else:
                self._forget(name)

    def _pack_global(self, known: _Global, setter: Blob) -> Blob:
        unplaced = known.snapshot.mutable_objects() if known.snapshot else {}
        self._share(known, unplaced)
        places, blob = known.places, Blob(self._shared_dict)
        blob.needs, blob.objects = list({place[0] for place in places.values()}), []
        state = {"places": places, "unplaced": unplaced, "objects": blob.objects}
        # The list is full by the time that the pickler comes to it.
        contents = known.value, blob.objects
        self._fill(blob, contents, _GlobalPickler, blob=setter, uses=known.uses, **state)
        places.update((id(x), (blob, i)) for i, x in enumerate(blob.objects))
        known.blob = self._store(blob)
        return blob

    def _gather(self, setter: Blob, names: Iterable[str], seen: set[str]) -> Iterator[Any]:
        """The name, version and key of each of these globals, after those that its code uses."""
        for name in sorted(names):
            if name not in _main():
                setter.undefined.add(name)
            elif name not in seen:
                seen.add(name)
                known = self.enclose(setter, name)
                try:
                    blob = known.blob or self._pack_global(known, setter)
                except Exception as error:
                    error.add_note(f"The task uses the global {name!r}.")
                    raise
                yield from self._gather(setter, known.uses, seen)
                yield name, known.version, blob.key

    def _setter(self, names: Iterable[str], value: str | None = None) -> Blob:
        setter = Blob(self._shared_dict)
        setter.packed = (
            (),
            pickle.dumps(_SetGlobals(list(self._gather(setter, names, set())), value)),
        )
        return setter

    def globals_of(self, names: frozenset[str]) -> Blob:
        blob = self._by_names.get(names)
        if blob is None or not self._is_current(blob):
            blob = self._store(self._setter(names))
            _remember(self._by_names, names, blob)
        return blob

    def _fill(self, blob: Blob, value: Any, kind: type[_Pickler], /, **state: Any) -> Blob:
        def new_pickler(*args: Any, **options: Any) -> _Pickler:
            pickler: _Pickler = kind(*args, **options)
            pickler.__dict__.update({"code_sender": self, "blob": blob} | state)
            return pickler

        outer, blob.spawning = _compat.get_spawning_popen(), Spawning()
        _compat.set_spawning_popen(blob.spawning)
        try:
            blob.packed = pack(value, self._shared_dict.name, new_pickler)
        finally:
            _compat.set_spawning_popen(outer)
        blob.loans = blob.packed[0]
        return blob

    def _store(self, blob: Blob) -> Blob:
        return blob.store(f"blob {next(self._counter)}")

    def _pack(self, value: Any, met: Definitions) -> Blob:
        with self._lock:
            return self._fill(Blob(self._shared_dict), value, _Pickler, definitions=met)

    def store(self, value: Any) -> Blob:
        return self._store(self._pack(value, {}))

    def pack(self, value: Any, met: Definitions) -> tuple[Packed, object]:
        """A task's arguments, and something to hold for as long as they may be unpacked."""
        pickler = _PlainPickler(file := io.BytesIO(), 5)
        pickler.code_sender, pickler.definitions, pickler.needs = self, met, []
        try:
            pickler.dump(value)
            return ((), file.getvalue()), pickler.needs
        except Exception:
            pass
        blob = self._pack(value, met)
        packed, blob.packed = blob.packed, ()
        return packed, blob

    def refer_to(self, code: Any, met: Definitions, needs: list[Blob]) -> Any:
        """Reduce a function or a class of __main__ to its blob's key. None for any other."""
        if (blob := met.get(code)) is None:
            if not _is_named(code) or (blob := self.definition_of(code)) is None:
                return None
            met[code] = blob
        needs.append(blob)
        return receive_code.definition, (blob.key,)

    def definition_of(self, code: Callable[..., Any]) -> Blob | None:
        """The blob of a function or a class as it is now, if it is one that tasks can share."""
        if not isinstance(code, _CODE):
            return None
        blob = self._definitions.get(code)
        if blob and self._is_current(blob):
            return blob
        if not _is_lasting(code):
            return None
        with self._lock:
            if _is_named(code):
                blob = self._setter([code.__name__], code.__name__)
            else:
                blob = self._pack(code, {})
                blob.snapshot = None if is_importable(code) else Snapshot(code)
            _remember(self._definitions, code, self._store(blob))
        return blob

    def clear(self) -> None:
        for cache in self._globals, self._by_names, self._definitions:
            cache.clear()
