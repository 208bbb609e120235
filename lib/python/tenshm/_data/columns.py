"""Reading columns, which are arrays with more to them than their values.

The note "tenshm.column.NAME" is a JSON object. Its "parts" lists the arrays NAME.PART that hold the
column; docs/formats.md describes each. Values that a program could misread without the other parts
never have the column's own name, so the library and the command need know nothing of columns.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .. import _core
from .records import Records

if TYPE_CHECKING:
    from .dataset import Dataset

PREFIX = "tenshm.column."
# The kinds of dtype in which NaN or NaT can stand for a missing value.
SELF_MARKING = "fcmM"


def note_of(dataset: _core.Dataset, name: str) -> dict[str, Any]:
    return _parse(dataset._note(PREFIX + name) or "{}")


@functools.lru_cache(1024)
def _parse(note: str) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(note)
    return facts


def names_of(arrays: list[str], notes: dict[str, str]) -> list[str]:
    """Give the names that a user sees: the arrays', with a column's in place of its parts."""
    column_of = {
        f"{key.removeprefix(PREFIX)}.{part}": key.removeprefix(PREFIX)
        for key, note in notes.items()
        if key.startswith(PREFIX)
        for part in _parse(note).get("parts", ())
    }
    return list(dict.fromkeys(column_of.get(name, name) for name in arrays))


def check_is_plain(dataset: _core.Dataset, name: str) -> None:
    parts = note_of(dataset, name).get("parts")
    if parts and name not in dataset._names():
        arrays = " and ".join(repr(f"{name}.{part}") for part in parts)
        raise TypeError(f"{name!r} is no single array; take its parts, which are {arrays}")


class _Derived(Records):
    """Records of which each is worked out from a column's parts."""

    _owner: Dataset

    def __init__(self, owner: Dataset, name: str, count: int, read: Callable[[int], Any]) -> None:
        self._owner, self._name, self._count, self._read = owner, name, count, read

    def _refuse(self) -> NoReturn:
        parts = note_of(self._owner, self._name)["parts"]
        raise AttributeError(f"{self._name!r} has its values in {self._name}.{parts[0]}")

    values = offsets = property(_refuse)

    def __len__(self) -> int:
        return self._count

    def _iterate(self, positions: range) -> Iterator[Any]:
        return map(self._read, positions)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._owner, self._name)

    def __repr__(self) -> str:
        return f"<tenshm.Records {self._name!r}: {len(self)} records>"


def _read_values(dataset: Dataset, name: str, parts: list[str]) -> Any:
    if "digits" in parts:
        from decimal import Decimal

        digits = dataset._array(f"{name}.digits")
        return _Derived(dataset, name, len(digits), lambda i: Decimal(digits[i]))
    if "items" in parts:
        items, bounds = dataset._array(f"{name}.items"), dataset._array(f"{name}.bounds")
        return _Derived(dataset, name, len(bounds) - 1, lambda i: items[bounds[i] : bounds[i + 1]])
    if "flat" not in parts:
        return dataset._array(f"{name}.filled" if "filled" in parts else name)
    flat, shapes = dataset._array(f"{name}.flat"), dataset._array(f"{name}.shapes")
    return _Derived(dataset, name, len(flat), lambda i: flat[i].reshape(shapes[i]))


def read(dataset: Dataset, name: str, note: str) -> Any:
    """Give what a user gets for the column `name`."""
    parts = _parse(note).get("parts", [])
    if dataset._device() != _core.HOST:
        return dataset.view(name) if parts else dataset._array(name)
    if "codes" in parts and isinstance(texts := dataset.categories(name), Records):
        codes = dataset._array(f"{name}.codes")
        return _Derived(
            dataset, name, len(codes), lambda i: None if codes[i] < 0 else texts[codes[i]]
        )
    values = _read_values(dataset, name, parts)
    if "missing" not in parts:
        return values
    missing = dataset._array(f"{name}.missing")
    if isinstance(values, Records):
        return _Derived(dataset, name, len(values), lambda i: None if missing[i] else values[i])
    return np.ma.MaskedArray(values, missing)


def row_of(array: Any, row: int) -> Any:
    """Give one row of what read() gave. A missing number is None there, as a missing string is."""
    if isinstance(array, _core.View) and array.device == "cpu" and array.shape:
        import torch  # NumPy lacks the dtype.

        return torch.from_dlpack(array)[row].clone()
    value = array[row]
    if type(array) is np.ndarray or isinstance(array, Records):
        return value
    return None if value is np.ma.masked else value
