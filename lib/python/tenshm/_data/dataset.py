"""Datasets and weights: named arrays, once in memory."""

from __future__ import annotations

import operator
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .. import _core
from .._handle import Loan, Shared, flags
from .arrays import Entry, Records, device_of, from_entry, layout, named_arrays, to_entries

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Path = str | os.PathLike[str]
Metadata = Mapping[str, str] | None
Options = tuple[int, int, tuple[tuple[str, str], ...] | None, int]


def _parse_device(device: object) -> int:
    text = str(device)
    if text in ("cpu", "auto"):
        return _core.HOST if text == "cpu" else _core.AUTO
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", text):
        return int(match[1] or 0) + 1
    raise ValueError(f"{text!r} is no device; give 'cpu', 'cuda', 'cuda:N' or 'auto'")


def _place(device: object, arrays: Mapping[str, Any]) -> int:
    """The device that was asked for, else the arrays' GPU if it can share them, else the host."""
    if device is not None:
        return _parse_device(device)
    gpu = max(map(device_of, arrays.values()), default=_core.HOST)
    return gpu if gpu and _core.shares_memory(gpu) else _core.HOST


def _options(flags: int, device: int, metadata: Metadata) -> Options:
    return flags, device, None if metadata is None else tuple(metadata.items()), 0


class _Arrays(Shared):
    """Reading, which is the same for a dataset and for weights."""

    if TYPE_CHECKING:

        def _names(self) -> list[str]: ...
        def _notes(self) -> dict[str, str]: ...
        def _device(self) -> int: ...
        def _entry(self, name: str, /) -> tuple[Any, ...]: ...

    def _array(self, name: str) -> Any:
        return from_entry(self, Entry(*self._entry(name)))

    def view(self, name: str) -> _core.View:
        """An array as a View, which any framework's from_dlpack() takes without a copy."""
        view: _core.View = Entry(*self._entry(name)).values
        return view

    @property
    def metadata(self) -> dict[str, str]:
        return {key: text for key, text in self._notes().items() if not key.startswith("tenshm.")}

    @property
    def device(self) -> str:
        """Where the arrays are: "cpu" or "cuda:N"."""
        device = self._device()
        return f"cuda:{device - 1}" if device else "cpu"

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __contains__(self, name: object) -> bool:
        return name in self._names()


class Dataset(_Arrays, _core.Dataset):
    """Named arrays that any number of processes read in place.

    data["x"] is a NumPy view; Records for strings and ragged arrays; and a View on a GPU or for a
    dtype that NumPy lacks. As with a frame, iteration gives the names and len() counts the rows.
    data[i] is a dict with row i of each array.
    """

    _is_draft = False

    @classmethod
    def create(
        cls,
        name: str | None,
        arrays: Any,
        *,
        device: object = None,
        metadata: Metadata = None,
        writable: bool = False,
        public: bool = False,
        keep: bool = False,
        replace: bool = False,
    ) -> Self:
        """Copy a mapping of arrays, or a pandas frame, into shared memory.

        A name of None gets a unique one. `keep` makes the dataset live until it is removed,
        `replace` takes the name from a live object, and `public` lets other users read it.
        """
        arrays = named_arrays(arrays)
        bits = flags(keep, replace) | writable * _core.WRITABLE | public * _core.PUBLIC
        options = _options(bits, _place(device, arrays), metadata)
        return cls._create(name, to_entries(arrays), options)

    @classmethod
    def declare(
        cls,
        name: str | None,
        layouts: Mapping[str, tuple[int | Sequence[int], DTypeLike]],
        *,
        device: object = "cpu",
        metadata: Metadata = None,
        writable: bool = False,
        keep: bool = False,
        replace: bool = False,
    ) -> Self:
        """Reserve zeroed arrays, each given as (shape, dtype), to fill in place and then publish().

        Until then nobody can open it by name, but processes that are sent the handle can write.
        """
        entries = tuple(
            layout(key, np.broadcast_shapes(shape), np.dtype(dtype))
            for key, (shape, dtype) in layouts.items()
        )
        bits = flags(keep, replace) | writable * _core.WRITABLE
        dataset = cls._declare(name, entries, _options(bits, _parse_device(device), metadata))
        dataset._is_draft = True
        return dataset

    @classmethod
    def once(
        cls,
        name: str,
        build: Callable[[], Any],
        *,
        key: str | None = None,
        timeout: float | None = None,
        device: object = "cpu",
        metadata: Metadata = None,
        writable: bool = False,
        keep: bool = False,
    ) -> Self:
        """Open a dataset. If there is none, one of the processes that ask makes it from build().

        `key` says what it is built from: finding a dataset that has another key is an error.
        """
        bits = flags(keep, False) | writable * _core.WRITABLE
        options = _options(bits, _parse_device(device), metadata)
        return cls._once(name, key, lambda: to_entries(named_arrays(build())), options, timeout)

    @classmethod
    def load(
        cls,
        name: str | None,
        path: Path | Sequence[Path] | Mapping[str, Path],
        *,
        raw: str | None = None,
        timeout: float | None = None,
        device: object = "cpu",
        metadata: Metadata = None,
        keep: bool = False,
        replace: bool = False,
    ) -> Self:
        """Load files as `tenshm load` does, unless a process has loaded them under that name.

        `path` is one file or folder, a list of them, or a mapping from the names for their arrays.
        `raw` reads bare elements, such as "F32:-1,28,28".
        """
        if isinstance(path, Mapping):
            sources: Any = tuple((os.fsencode(file), array, raw) for array, file in path.items())
        else:
            files = [path] if isinstance(path, str | os.PathLike) else path
            sources = tuple((os.fsencode(file), None, raw) for file in files)
        options = _options(flags(keep, replace), _parse_device(device), metadata)
        return cls._load(name, sources, options, timeout)

    def save(self, path: Path) -> None:
        """Write a .safetensors or .safetensors.lz4 file."""
        self._save(os.fsencode(path))

    def publish(self) -> None:
        """Make a declared dataset visible, and read-only unless it was declared writable.

        It raises OSError, and can be called again, if a process that was sent it still has it.
        """
        self._publish()
        self._is_draft = False

    def pin(self) -> None:
        """Lock the dataset in RAM for as long as it lives."""
        self._pin(_core.PIN_RAM, _core.HOST)

    def keys(self) -> list[str]:
        return self._names()

    def values(self) -> list[Any]:
        return [self._array(name) for name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self._array(name)) for name in self]

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return self._array(key)
        rows = key if isinstance(key, slice) else operator.index(key)
        return {name: array[rows] for name, array in self.items()}

    def __len__(self) -> int:
        shapes = [(len(a),) if isinstance(a, Records) else a.shape[:1] for a in self.values()]
        if len(set(shapes)) > 1 or () in shapes:
            raise TypeError(f"the arrays of {self.name!r} differ in length; take the len() of one")
        return int(shapes[0][0]) if shapes else 0

    def __bool__(self) -> bool:
        return True

    def _lend(self, carrier: str) -> Loan | None:
        return None if self._is_draft else super()._lend(carrier)

    def _address(self, loan: Loan | None) -> tuple[type[Self], str, int, Loan | None]:
        return type(self), self._draft_name() if self._is_draft else self.name, self.id, loan


_all_weights: weakref.WeakSet[Weights] = weakref.WeakSet()


def _reset_weights() -> None:
    """In a forked child, the threads that held a lock or ran a server are gone."""
    for weights in _all_weights:
        weights._start()


os.register_at_fork(after_in_child=_reset_weights)


class Weights(_Arrays, _core.Weights, Mapping[str, Any]):
    """A name for a sequence of versions of the same arrays, on a GPU or on the host.

    A handle stays on one version until it refreshes or publishes. Its views then show the new
    version, at the same addresses.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _start(self) -> Self:
        self._lock = threading.RLock()
        # While a server refreshes this handle between its batches, this one does everything else.
        self._deputy: Weights | None = None
        self._served: dict[str, tuple[Any, ...]] = {}  # its entries, for that time
        _all_weights.add(self)
        return self

    @classmethod
    def create(
        cls,
        name: str | None,
        state: Any,
        *,
        device: object = None,
        metadata: Metadata = None,
        keep: bool = False,
        replace: bool = False,
    ) -> Self:
        """Make a copy of `state`, such as a state_dict, version 1. The rest is as for a Dataset."""
        arrays = named_arrays(state)
        options = _options(flags(keep, replace), _place(device, arrays), metadata)
        return cls._create(name, to_entries(arrays), options)._start()

    @classmethod
    def open(cls, name: str, timeout: float | None = 0) -> Self:
        """Open the current version, waiting up to `timeout` seconds (None: for ever)."""
        return cls._open(name, timeout)._start()

    def publish(self, state: Any, *, metadata: Metadata = None) -> int:
        """Make a copy of `state` the current version, all at once, and give its number."""
        entries = to_entries(named_arrays(state))
        with self._lock:
            handle = self if self._deputy is None else self._deputy
            handle._publish(entries, _options(0, _core.HOST, metadata))
            return handle._version()

    def refresh(self) -> int:
        """Move to the current version, and give its number. Nothing may use the views meanwhile."""
        with self._lock:
            if self._deputy is None:
                self._refresh()
            return self._version()

    @property
    def version(self) -> int:
        """The version that this handle's views show, counted from 1."""
        return self._version()

    @property
    def latest(self) -> int:
        """The current version."""
        return self._latest()

    def _hand_to_server(self) -> None:
        with self._lock:
            if self._deputy is not None:
                raise ValueError(f"this handle to {self.name!r} has a server; open another one")
            deputy = Weights.open(self.name)
            self._served = {name: self._entry(name) for name in self}
            self._deputy = deputy

    def _take_from_server(self) -> None:
        with self._lock:
            self._deputy, self._served = None, {}

    def _names(self) -> list[str]:
        if served := self._served:
            return list(served)
        with self._lock:
            return super()._names()

    def _notes(self) -> dict[str, str]:
        with self._lock:
            if self._deputy is None:
                return super()._notes()
            self._deputy.refresh()
            return self._deputy._notes()

    def _device(self) -> int:
        with self._lock:
            return super()._device()

    def _entry(self, name: str, /) -> tuple[Any, ...]:
        if served := self._served:
            return served[name]
        with self._lock:
            return super()._entry(name)

    def __getitem__(self, name: str) -> Any:
        return self._array(name)

    def __len__(self) -> int:
        return len(self._names())
