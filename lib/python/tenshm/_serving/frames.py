"""Gives a served function frames that are like its example.

Only the values of a frame's columns travel, under names that are strings. An index that is more
than row numbers travels as further columns, which come first.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


class FrameMaker:
    """Puts back the example's index, the labels of its columns, and the dtypes of pandas's own."""

    def __init__(self, example: Any) -> None:
        self._kind = type(example)
        self._columns, self._levels = example.columns, example.index.names
        index = example.index
        dtypes = [index.get_level_values(i).dtype for i in range(index.nlevels)]
        self._dtypes = [*dtypes, *example.dtypes]

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        pandas = sys.modules["pandas"]
        dtypes = self._dtypes[-len(arrays) :]
        values = list(map(_restore, arrays, arrays.values(), dtypes))
        levels = len(values) - len(self._columns)
        frame = self._kind(dict(enumerate(values[levels:])))
        frame.columns = self._columns.copy()
        if levels > 1:
            frame.index = pandas.MultiIndex.from_arrays(values[:levels], names=self._levels)
        elif levels:
            frame.index = pandas.Index(values[0], name=self._levels[0])
        return frame


def _restore(name: str, array: Any, dtype: Any) -> Any:
    pandas = sys.modules["pandas"]
    if isinstance(dtype, pandas.CategoricalDtype):
        codes = dtype.categories.get_indexer(array)
        # pandas would turn a value that is no category into a missing one, as NaN is.
        if (unknown := array[(codes < 0) & pandas.notna(array)]).size:
            raise ValueError(
                f"the column {name!r} has {unknown[0].item()!r}, which is none of the example's "
                "categories; give serve() an example whose dtype has them all"
            )
        return pandas.Categorical.from_codes(codes, dtype=dtype)
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return array
    return pandas.Series(array, dtype=dtype)
