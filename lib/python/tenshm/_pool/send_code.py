"""How functions and classes of __main__ reach a pool's workers.

They travel by value, through cloudpickle, but for their globals. In a worker they all share its
own __main__, as they would under multiprocessing, so what an initializer sets is there for the
tasks. Each global has a version and a parcel of its own, and is sent again only when it changes.
An object that several globals share is in one parcel, which the others refer to.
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
_SLOW_LOOK = 0.001  # seconds for one global
_PATIENCE = 2.0  # seconds of such looks, before the user is told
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

    parcel: Parcel | None = None

    def __init__(self, value: Any, version: int) -> None:
        self.value, self.version = value, version
        self.snapshot = None if type(value) in CONSTANT else Snapshot(value)
        self.uses: set[str] = set()  # the globals of the code in it
        self.places: dict[int, _Place] = {}  # of its mutable objects, by their ids


class Parcel:
    """Something packed. While this lives, so do the handles and the globals that it refers to."""

    packed: Packed = ((),)
    key = ""
    loans: tuple[Loan, ...] = ()
    spawning: Spawning  # has its file descriptors
    snapshot: Snapshot | None = None  # of a definition that is no global
    objects: list[Any]  # a global's mutable ones, held so that their ids stay theirs

    def __init__(self, board: Dict) -> None:
        self._board = board
        self._pid = os.getpid()
        self.needs: list[Parcel] = []
        # The globals that it brings, and the names that its code might come to use.
        self.globals: dict[str, _Global] = {}
        self.undefined: set[str] = set()

    def post(self, key: str) -> Parcel:
        """Put it on the board, where workers look for it."""
        self._board[key] = self.packed
        self.key, self.packed = key, ((),)
        return self

    def __del__(self, redeem: Any = _core.redeem, getpid: Any = os.getpid) -> None:
        if (self.loans or self.key) and self._pid == getpid():
            redeem(self.loans)
            if self.key and not self._board.closed:
                del self._board[self.key]


# The parcels of the functions and classes that one call has met, so that it checks each once.
Definitions = dict[Any, Parcel]

_Place = tuple[Parcel, int]  # an index into its objects


class _Settling:
    """When it is unpickled it sets globals, and becomes the value of one."""

    def __init__(self, *args: Any) -> None:
        self._args = args

    def __reduce__(self) -> Any:
        return receive_code.settle, self._args


class _PlainPickler(pickle.Pickler):
    """For small arguments, several times as quick as _Pickler. It gives up on what needs that."""

    __slots__ = "definitions", "needs", "shipper"
    shipper: Shipper
    needs: list[Parcel]
    definitions: Definitions

    def reducer_override(self, value: Any) -> Any:
        if value is receive_code.definition:
            return NotImplemented
        if isinstance(value, _DEFINED):
            if reference := self.shipper.refer_to(value, self.definitions, self.needs):
                return reference
            if is_importable(value) and not cloudpickle.list_registry_pickle_by_value():
                return NotImplemented
        elif is_ordinary(value):
            return NotImplemented
        raise pickle.PicklingError


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    shipper: Shipper
    parcel: Parcel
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
        return self.shipper.refer_to(code, self.definitions, self.parcel.needs)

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
        return make, args, (set_state, state, needs, own), None, None, receive_code.land

    def _own(self, value: Any) -> tuple[str, int] | None:
        """Its name and version. Bound to that name in the worker too, it can come back by name."""
        return self._bound_to(value.__name__) if _is_named(value) else None

    def _bound_to(self, name: str) -> tuple[str, int]:
        return name, self.shipper.enclose(self.parcel, name).version

    def _use(self, names: frozenset[str]) -> str | None:
        """The key of a parcel that sets these globals, if a function has to open one."""
        if not names:
            return None
        parcel = self.shipper.globals_of(names)
        self.parcel.needs.append(parcel)
        self.parcel.globals |= parcel.globals
        self.parcel.undefined |= parcel.undefined
        return parcel.key


class _GlobalPickler(_Pickler):
    """Packs one global, and only notes those that its code uses. `parcel` is what sets them all."""

    uses: set[str]
    places: dict[int, _Place]  # of the objects that are in other parcels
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


class Shipper:
    """Packs what one pool sends. Any thread may use it."""

    def __init__(self, board: Dict) -> None:
        self._board = board
        self._lock = threading.RLock()
        self._counter = itertools.count(1)
        self._globals: dict[str, _Global] = {}
        self._by_names: dict[frozenset[str], Parcel] = {}
        self._definitions: dict[Any, Parcel] = {}
        self._patience = _PATIENCE

    def _holds(self, name: str, snapshot: Snapshot) -> bool:
        if snapshot.is_slight:
            return snapshot.holds()
        with self._lock:
            start = time.thread_time()
            holds = snapshot.holds()
            if (seconds := time.thread_time() - start) > _SLOW_LOOK and self._patience > 0:
                self._patience -= seconds
                if self._patience <= 0:
                    warnings.warn(
                        f"each call of the pool spends {seconds * 1000:.0f} ms looking for changes "
                        f"in {name!r}; keep it in a tenshm.Dataset, or make one call of map()",
                        RuntimeWarning,
                        stacklevel=1,
                    )
        return holds

    def _is_current(self, parcel: Parcel) -> bool:
        main = _main()
        for name, known in parcel.globals.items():
            if main.get(name, _MISSING) is not known.value or (
                known.snapshot and not self._holds(name, known.snapshot)
            ):
                return False
        if parcel.snapshot and not self._holds("a function", parcel.snapshot):
            return False
        return not parcel.undefined or main.keys().isdisjoint(parcel.undefined)

    def _global(self, name: str) -> _Global:
        value, known = _main().get(name, _MISSING), self._globals.get(name)
        if known:
            if known.value is value and (not known.snapshot or self._holds(name, known.snapshot)):
                return known
            self._forget(name)
        self._globals[name] = known = _Global(value, next(self._counter))
        return known

    def _forget(self, name: str) -> None:
        """Let go of the parcels that have an old value of a global."""
        del self._globals[name]
        cache: dict[Any, Parcel]
        for cache in self._by_names, self._definitions:
            for key, parcel in list(cache.items()):
                if name in parcel.globals:
                    del cache[key]

    def enclose(self, parcel: Parcel, name: str) -> _Global:
        """Record that a global is part of `parcel`."""
        if name not in parcel.globals:
            parcel.globals[name] = self._global(name)
        return parcel.globals[name]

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

    def _pack_global(self, known: _Global, setter: Parcel) -> Parcel:
        unplaced = known.snapshot.mutable_objects() if known.snapshot else {}
        self._share(known, unplaced)
        places, parcel = known.places, Parcel(self._board)
        parcel.needs, parcel.objects = list({place[0] for place in places.values()}), []
        state = {"places": places, "unplaced": unplaced, "objects": parcel.objects}
        # The list is full by the time that the pickler comes to it.
        contents = known.value, parcel.objects
        self._fill(parcel, contents, _GlobalPickler, parcel=setter, uses=known.uses, **state)
        places.update((id(x), (parcel, i)) for i, x in enumerate(parcel.objects))
        known.parcel = self._post(parcel)
        return parcel

    def _gather(self, setter: Parcel, names: Iterable[str], seen: set[str]) -> Iterator[Any]:
        """The name, version and key of each of these globals, after those that its code uses."""
        for name in sorted(names):
            if name not in _main():
                setter.undefined.add(name)
            elif name not in seen:
                seen.add(name)
                known = self.enclose(setter, name)
                try:
                    parcel = known.parcel or self._pack_global(known, setter)
                except Exception as error:
                    error.add_note(f"The task uses the global {name!r}.")
                    raise
                yield from self._gather(setter, known.uses, seen)
                yield name, known.version, parcel.key

    def _setter(self, names: Iterable[str], value: str | None = None) -> Parcel:
        setter = Parcel(self._board)
        setter.packed = (), pickle.dumps(_Settling(list(self._gather(setter, names, set())), value))
        return setter

    def globals_of(self, names: frozenset[str]) -> Parcel:
        parcel = self._by_names.get(names)
        if parcel is None or not self._is_current(parcel):
            parcel = self._post(self._setter(names))
            _remember(self._by_names, names, parcel)
        return parcel

    def _fill(self, parcel: Parcel, value: Any, kind: type[_Pickler], /, **state: Any) -> Parcel:
        def new_pickler(*args: Any, **options: Any) -> _Pickler:
            pickler: _Pickler = kind(*args, **options)
            pickler.__dict__.update({"shipper": self, "parcel": parcel} | state)
            return pickler

        outer, parcel.spawning = _compat.get_spawning_popen(), Spawning()
        _compat.set_spawning_popen(parcel.spawning)
        try:
            parcel.packed = pack(value, self._board.name, new_pickler)
        finally:
            _compat.set_spawning_popen(outer)
        parcel.loans = parcel.packed[0]
        return parcel

    def _post(self, parcel: Parcel) -> Parcel:
        return parcel.post(f"parcel {next(self._counter)}")

    def _pack(self, value: Any, met: Definitions) -> Parcel:
        with self._lock:
            return self._fill(Parcel(self._board), value, _Pickler, definitions=met)

    def post(self, value: Any) -> Parcel:
        return self._post(self._pack(value, {}))

    def pack(self, value: Any, met: Definitions) -> tuple[Packed, object]:
        """A task's arguments, and something to hold for as long as they may be unpacked."""
        pickler = _PlainPickler(file := io.BytesIO(), 5)
        pickler.shipper, pickler.definitions, pickler.needs = self, met, []
        try:
            pickler.dump(value)
            return ((), file.getvalue()), pickler.needs
        except Exception:
            pass
        parcel = self._pack(value, met)
        packed, parcel.packed = parcel.packed, ()
        return packed, parcel

    def refer_to(self, code: Any, met: Definitions, needs: list[Parcel]) -> Any:
        """Reduce a function or a class of __main__ to its parcel's key. None for any other."""
        if (parcel := met.get(code)) is None:
            if not _is_named(code) or (parcel := self.definition_of(code)) is None:
                return None
            met[code] = parcel
        needs.append(parcel)
        return receive_code.definition, (parcel.key,)

    def definition_of(self, code: Callable[..., Any]) -> Parcel | None:
        """The parcel of a function or a class as it is now, if it is one that tasks can share."""
        if not isinstance(code, _CODE):
            return None
        parcel = self._definitions.get(code)
        if parcel and self._is_current(parcel):
            return parcel
        if not _is_lasting(code):
            return None
        with self._lock:
            if _is_named(code):
                parcel = self._setter([code.__name__], code.__name__)
            else:
                parcel = self._pack(code, {})
                parcel.snapshot = None if is_importable(code) else Snapshot(code)
            _remember(self._definitions, code, self._post(parcel))
        return parcel

    def clear(self) -> None:
        for cache in self._globals, self._by_names, self._definitions:
            cache.clear()
