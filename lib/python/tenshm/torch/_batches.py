"""Feeding a training from a dataset, with no workers and no staging copy."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._data.dataset import Dataset
from .._data.records import Records
from . import _compat, _cuda, _trial

# Many batches are gathered at once, since a call into PyTorch takes longer than moving a batch.
_CHUNK_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
_MAX_CHUNK_BATCHES = 256


class _Column:
    def __init__(self, dataset: Dataset, name: str, scale: float | None) -> None:
        if isinstance(dataset[name], Records) or getattr(dataset[name], "itemsize", 0) > 8:
            raise TypeError(f"{name!r} is no array of numbers; leave it out, with arrays=")
        view = dataset.view(name)
        if view.shape != dataset[name].shape or not view.shape:
            raise TypeError(f"{name!r} has no rows of numbers; leave it out, with arrays=")
        self.name, self.scale = name, 1.0 if scale is None else float(scale)
        self.rows, *self.row_shape = view.shape
        self.dtype = torch.from_dlpack(view).dtype if scale is None else torch.float32
        self.stored_as = view.dtype if scale is None else "F32"
        self.row_bytes = math.prod(self.row_shape) * self.dtype.itemsize


class Batches:
    """What batches() gives. Each pass over it is an epoch, in a new order if it shuffles."""

    def __init__(
        self,
        dataset: Dataset,
        size: int,
        *,
        shuffle: bool = False,
        device: Any = None,
        arrays: Sequence[str] | None = None,
        scale: Mapping[str, float] | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        """Batches of `size` rows, as a dict of tensors, or as a tuple of the named `arrays`.

        `device` is by default where the dataset is. A GPU reads the rows straight from it, on the
        current stream. `scale` multiplies the arrays that it names, and makes them float32.
        """
        if not isinstance(dataset, Dataset):
            raise TypeError("batches() takes a tenshm.Dataset; make one with Dataset.create()")
        if operator.index(size) < 1:
            raise ValueError("a batch must have at least 1 row")
        if isinstance(arrays, str):
            raise TypeError(f"arrays= takes a sequence of names, such as [{arrays!r}]")
        names, scale = list(dataset if arrays is None else arrays), scale or {}
        if unknown := sorted(scale.keys() - names):
            raise KeyError(f"scale= names {unknown[0]!r}, which is not among {names}")
        self._columns = [_Column(dataset, name, scale.get(name)) for name in names]
        if len({column.rows for column in self._columns}) != 1:
            raise ValueError(f"{names} are not of one length; choose some that are, with arrays=")
        self._dataset, self._size = dataset, size
        self._device = _cuda.resolve(dataset.device if device is None else device)
        self._names = names if arrays is None else None
        self._shuffle, self._generator = shuffle, generator
        rows = self._columns[0].rows
        self._rows = rows - rows % size if drop_last else rows
        if self._device.type == "cuda":
            _trial.hold(dataset)

    def __len__(self) -> int:
        return -(-self._rows // self._size)

    def _gather(self, column: _Column, indices: Any) -> Sequence[torch.Tensor]:
        device = self._device
        chunk = torch.empty(len(indices), *column.row_shape, dtype=column.dtype, device=device)
        stream = _compat.current_raw_stream(device.index) if chunk.is_cuda else 0
        place = chunk.data_ptr(), column.stored_as, _cuda.number_of(device)
        _core.gather(self._dataset, column.name, indices, place, column.scale, stream)
        # Unlike split(), this lets one batch be changed in place while autograd holds another.
        return tuple(chunk.unsafe_split(self._size))

    def _chunks(self) -> Iterator[Iterator[tuple[torch.Tensor, ...]]]:
        rows = self._columns[0].rows
        if self._shuffle:
            order = torch.randperm(rows, generator=self._generator, device="cpu").numpy()
        else:
            order = torch.arange(rows, device="cpu").numpy()
        batch_bytes = max(1, self._size * sum(column.row_bytes for column in self._columns))
        count = min(_CHUNK_BYTES[self._device.type] // batch_bytes, _MAX_CHUNK_BATCHES)
        step = max(1, count) * self._size
        for start in range(0, self._rows, step):
            indices = order[start : min(start + step, self._rows)]
            yield zip(*(self._gather(column, indices) for column in self._columns), strict=True)

    def __iter__(self) -> Iterator[Any]:
        tuples = itertools.chain.from_iterable(self._chunks())
        if (names := self._names) is None:
            return tuples
        return (dict(zip(names, batch, strict=True)) for batch in tuples)


batches = Batches
