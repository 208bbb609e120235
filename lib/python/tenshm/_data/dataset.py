"""Dataset: named arrays that are in memory once, for any number of processes to read."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .. import _core
from .._handle import Loan, flags
from .arrays import layout, named_arrays, to_entries
from .options import Metadata, choose_device, make_options, parse_device
from .reader import ArrayReader
from .records import Records

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Path = str | os.PathLike[str]


class Dataset(ArrayReader, _core.Dataset):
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
        options = make_options(bits, choose_device(device, arrays), metadata)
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
        dataset = cls._declare(name, entries, make_options(bits, parse_device(device), metadata))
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
        options = make_options(bits, parse_device(device), metadata)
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
        options = make_options(flags(keep, replace), parse_device(device), metadata)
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

    def _reopen_arguments(self, loan: Loan | None) -> tuple[type[Self], str, int, Loan | None]:
        return type(self), self._draft_name() if self._is_draft else self.name, self.id, loan
