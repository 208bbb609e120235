"""Records: how a user reads an array whose rows differ in length, such as strings."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from .. import _core
from .arrays import Entry, from_view


class Records(Sequence[Any]):
    """Strings, byte strings or arrays of varying length in shared memory, read like a list."""

    def __init__(self, owner: object, entry: Entry) -> None:
        self._owner = owner
        self._entry = entry

    @functools.cached_property
    def values(self) -> Any:
        """Every record, joined along the first axis."""
        return from_view(self._entry.values, self._entry.numpy_dtype)

    @functools.cached_property
    def offsets(self) -> Any:
        """Record i is values[offsets[i] : offsets[i + 1]]."""
        return from_view(self._entry.offsets)

    def __len__(self) -> int:
        return int(self._entry.offsets.shape[0]) - 1

    def _iterate(self, positions: range) -> Iterator[Any]:
        values, offsets = np.asarray(self.values), memoryview(self._entry.offsets)
        return (values[offsets[i] : offsets[i + 1]] for i in positions)

    def __getitem__(self, index: Any) -> Any:
        try:
            found = range(len(self))[index]
        except IndexError:
            raise IndexError(f"no record {index} among {len(self)}") from None
        if isinstance(found, range):
            return list(self._iterate(found))
        return next(self._iterate(range(found, found + 1)))

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Records):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._owner, self._entry.name)

    def __repr__(self) -> str:
        return f"<tenshm.Records {self._entry.name!r}: {len(self)} records>"


class _Strings(_core.Strings, Records):
    """Records of text or bytes. The extension decodes them, which is quicker."""

    def __new__(cls, owner: object, entry: Entry) -> Self:
        return super().__new__(cls, entry.values)


def from_entry(owner: object, fields: tuple[Any, ...]) -> Any:
    """Give what a user gets for the Entry `fields` of `owner`, which is a dataset or weights."""
    _, values, _, numpy_dtype, ragged, _ = fields
    if not ragged:
        return from_view(values, numpy_dtype)
    return (Records if ragged == _core.RAGGED_ARRAYS else _Strings)(owner, Entry(*fields))
