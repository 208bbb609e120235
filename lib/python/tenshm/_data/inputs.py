"""From all that Dataset.create() takes to the Contents of a dataset."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _core
from . import arrays, columns
from .arrays import Array, Entry, is_instance, to_entry
from .contents import Contents
from .exact import to_array
from .records import Records
from .row_form import ROW_KEY


def is_map_style(value: Any) -> bool:
    """Whether it is a dataset as PyTorch's DataLoader understands that, and no array."""
    if is_instance(value, "torch.utils.data", "Dataset"):
        return True
    kind = type(value)
    if not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
        return False
    marks = "__array__", "__array_interface__", "__dlpack__", "keys", "toarray", "ragged_rank"
    if isinstance(value, Sequence) or any(hasattr(kind, mark) for mark in marks):
        return False
    try:
        memoryview(value).release()
    except TypeError:
        return True
    return False


def name_of_values(contents: Contents, name: str, kind: str) -> str:
    """Give the name for the values of a column that has missing ones, of that kind of dtype."""
    return name if kind in columns.SELF_MARKING else contents.part(name, "filled")


def _add_with_missing(contents: Contents, name: str, entry: Entry, kind: str, mask: Array) -> None:
    contents.entries.append(entry._replace(name=name_of_values(contents, name, kind)))
    contents.entries.append(to_entry(contents.part(name, "missing"), mask))


def _add_masked(contents: Contents, name: str, values: Array, mask: Array) -> None:
    kind = values.dtype.kind
    if kind == "O" and values.ndim == 1:
        return _add_list(contents, name, np.where(mask, np.array(None), values).tolist())
    if kind in columns.SELF_MARKING:
        values = np.where(mask, np.array("NaT" if kind in "mM" else np.nan, values.dtype), values)
    if kind == "O":
        raise TypeError(f"the array {name!r} holds Python objects; give numbers or strings")
    _add_with_missing(contents, name, to_entry(name, values), kind, mask)


def _add_list(contents: Contents, name: str, items: Sequence[Any]) -> None:
    """Add a list in which None stands for a missing value."""
    if type(None) not in set(map(type, items)):
        return contents.entries.append(to_entry(name, items))
    mask = np.array([item is None for item in items])
    example: Any = next((item for item in items if item is not None), np.nan)
    if isinstance(example, str | bytes | list | tuple) or np.ndim(example):
        entry = to_entry(name, [example[:0] if item is None else item for item in items])
        return _add_with_missing(contents, name, entry, "V", mask)
    present = to_array(name, [item for item in items if item is not None])
    values = np.zeros(len(items), present.dtype)
    values[~mask] = present
    _add_masked(contents, name, values, mask)


def _zone_name(zone: datetime.tzinfo) -> str:
    """Give a zone's name as Arrow has it: one of the tz database, or an offset such as +01:00."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if zone.utcoffset(None) is None:
        return str(zone)
    offset = datetime.time(tzinfo=zone).isoformat().removeprefix("00:00:00")
    return "UTC" if offset == "+00:00" else offset


def _add_categorical(contents: Contents, name: str, series: Any) -> None:
    categories = arrays.from_series(name, arrays.as_series(series.cat.categories))
    entry, codes = to_entry(name, categories), series.cat.codes.to_numpy()
    if not entry.ragged:  # Numbers stay an array like any other, which a training can read.
        values = categories[codes] if len(categories) else np.full(len(codes), np.nan)
        add(contents, name, np.ma.MaskedArray(values, codes < 0))
    contents.entries.append(to_entry(contents.part(name, "codes"), codes))
    contents.entries.append(entry._replace(name=contents.part(name, "categories")))
    contents.describe(name, ordered=bool(series.cat.ordered))


def _add_series(contents: Contents, name: str, series: Any) -> None:
    dtype = series.dtype
    if is_instance(dtype, "pandas", "ArrowDtype"):
        return add(contents, name, series.array.__arrow_array__())
    is_categorical = is_instance(dtype, "pandas", "CategoricalDtype")
    if zone := getattr(dtype.categories if is_categorical else dtype, "tz", None):
        contents.describe(name, zone=_zone_name(zone))
    if is_categorical:
        return _add_categorical(contents, name, series)
    has_mask = hasattr(dtype, "numpy_dtype")  # as Int64 and Float64 have, unlike float64
    if (dtype.kind in columns.SELF_MARKING and not has_mask) or not series.hasnans:
        return contents.entries.append(to_entry(name, series))
    mask = series.isna().to_numpy()
    values = series.to_numpy(dtype.numpy_dtype, na_value=0) if has_mask else series.to_numpy(object)
    _add_masked(contents, name, values, mask)


def add(contents: Contents, name: str, value: Any) -> None:
    """Add one array or column, with its missing values, its categories and its zone."""
    if isinstance(value, np.ndarray):
        mask = np.ma.getmask(value) if type(value) is not np.ndarray else None
        if isinstance(mask, np.ndarray) and mask.dtype == bool and mask.any():
            _add_masked(contents, name, np.asarray(value), mask)
        elif value.dtype.kind in "OT" and value.ndim == 1:
            _add_list(contents, name, value.tolist())
        else:
            contents.entries.append(to_entry(name, value))
    elif isinstance(value, list | tuple | Records):
        _add_list(contents, name, value)
    elif (series := arrays.as_series(value)) is not None:
        _add_series(contents, name, series)
    elif arrays.offers_arrow(value):
        from . import from_arrow

        from_arrow.add(contents, name, value)
    elif is_map_style(value):
        from . import from_rows

        from_rows.add(contents, f"{name}.", value)
    else:
        contents.entries.append(to_entry(name, value))


def add_dataset(contents: Contents, dataset: Any) -> None:
    """Add a copy of a tenshm dataset, array by array as it is stored."""
    for name in dataset._names():
        entry = Entry(*dataset._entry(name))
        if dataset._device() != _core.HOST:
            contents.gpu = dataset._device()
            if entry.ragged:
                raise TypeError(f"the records {name!r} are on a GPU; copy them from the host")
            entry = entry._replace(values=to_entry(name, entry.values).values)
        elif not isinstance(arrays.from_view(entry.values), np.ndarray):
            entry = entry._replace(values=entry.values.__dlpack__())
        contents.entries.append(entry)
    for key, note in dataset._notes().items():
        if key.startswith(columns.PREFIX) or key == ROW_KEY:
            contents.notes[key] = note


def contents_of(source: Any) -> Contents:
    contents = Contents()
    if isinstance(source, _core.Dataset):
        add_dataset(contents, source)
        return contents
    if is_instance(source, "datasets", "Dataset"):
        from . import from_arrow

        contents.metadata = from_arrow.class_names(source)
        source = from_arrow.read(source)
    if not arrays.offers_arrow(source) and is_map_style(source):
        from . import from_rows

        contents.notes[ROW_KEY] = from_rows.add(contents, "", source)
        return contents
    named = arrays.named_arrays(source)
    contents.gpu = arrays.gpu_of(named)
    for name, value in named.items():
        add(contents, name, value)
    return contents
