"""Stack: one array that grows by rows, which may differ in shape."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _core
from .arrays import NUMPY_DTYPES, Array, Entry, to_entry
from .contents import Contents, bytes_of
from .spool import Spool


class Stack:
    def __init__(self, name: str) -> None:
        self._name = name
        self._spool = Spool()
        self._element: Entry | None = None
        # Runs of rows that have the same shape: the shape, and how many rows have it.
        self._runs: list[tuple[tuple[int, ...], int]] = []

    def extend(self, rows: Array, element: Entry) -> None:
        """Append rows of one shape. `element` is the layout of a single one of their elements."""
        shape, first = rows.shape[1:], self._runs[0][0] if self._runs else rows.shape[1:]
        if element != (self._element or element) or len(shape) != len(first):
            raise ValueError(
                f"the rows of {self._name!r} differ in their dtype or their number of axes; "
                f"convert them to one"
            )
        self._element = element
        joined = self._runs.pop()[1] if self._runs and self._runs[-1][0] == shape else 0
        self._runs.append((shape, joined + len(rows)))
        self._spool.write(bytes_of(rows))

    def parts(self) -> list[Any]:
        """Give buffers whose bytes, taken together, stand for all the rows."""
        return [repr((self._element, self._runs)).encode(), *self._spool.read()]

    def add_to(self, contents: Contents) -> None:
        name, element, pieces = self._name, self._element, self._spool.read()
        assert element is not None

        def layout(name: str, *shape: int) -> Entry:
            return element._replace(name=name, values=(*shape, *element.values))

        kinds, counts = [shape for shape, _ in self._runs], [count for _, count in self._runs]
        if len(set(kinds)) == 1:
            return contents.add_pieces(layout(name, sum(counts), *kinds[0]), pieces)
        shapes = np.repeat(np.array(kinds, np.int64), counts, axis=0)
        if len({shape[1:] for shape in kinds}) == 1:
            lengths = shapes[:, 0]
            entry = layout(name, int(lengths.sum()), *kinds[0][1:])
        else:
            lengths = shapes.prod(axis=1)
            entry = layout(contents.part(name, "flat"), int(lengths.sum()))
            contents.entries.append(to_entry(contents.part(name, "shapes"), shapes))
        if entry.dtype not in NUMPY_DTYPES:
            raise TypeError(f"the rows of {name!r} differ in shape, so they need a NumPy dtype")
        entry = entry._replace(ragged=_core.RAGGED_ARRAYS, offsets=len(shapes))
        contents.add_pieces(entry, pieces, [lengths])
