"""Pickles tensors and arrays so that they keep their strides, and views keep sharing memory."""

from __future__ import annotations

import bisect
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._data.arrays import is_instance

_ALIGNMENT = 16  # the largest of any dtype
_SMALL_SPAN = 1 << 20  # bytes
_MAX_WASTE = 4  # bytes that are sent for each that is wanted

_Span = tuple[int, int]  # an address, and the address past the end


def memory_of(value: Any) -> Any:
    """The object that owns an array's or a tensor's memory. Anything else is its own."""
    if _is_plain_tensor(value):
        return value.untyped_storage()
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return value.obj if isinstance(value, memoryview) else value


def span_of(address: int, shape: Any, strides: Any, itemsize: int) -> _Span:
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = address + sum(reach for reach in reaches if reach < 0)
    return low, address + sum(reach for reach in reaches if reach > 0) + itemsize


def _is_plain_tensor(value: Any) -> bool:
    return (
        type(value).__name__ == "Tensor"
        and is_instance(value, "torch", "Tensor")
        and value.is_cpu
        and value.layout == sys.modules["torch"].strided
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
    )


def _writable(buffer: Any) -> Any:
    return np.frombuffer(buffer, np.uint8)


class _Block:
    """Some memory, which a pickle has once however many views lie in it."""

    def __init__(self, span: _Span, views: list[Any]) -> None:
        self.low, self.high = span[0] - span[0] % _ALIGNMENT, span[1]
        self._views = views

    def __reduce__(self) -> Any:
        size = self.high - self.low
        interface = {"data": (self.low, False), "shape": (size,), "typestr": "|u1", "version": 3}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface, owners=self._views))
        return _writable, (pickle.PickleBuffer(memory.data),)


def _view_array(block: Any, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, block, offset, strides)


def _view_tensor(block: Any, offset: int, dtype: Any, *form: Any) -> Any:
    shape, strides, requires_grad = form
    torch = sys.modules["torch"]  # unpickling the dtype has imported it
    storage = torch.from_numpy(block).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(storage, offset // dtype.itemsize, shape, strides)
    return tensor.requires_grad_(requires_grad)


class Layouts:
    """Serves one value, which is pickled a second time if find_overlaps() says so.

    Arguments and results are copies, so a few elements that lie far apart in a large tensor travel
    by themselves. With `is_exact` they do not, and NumPy's arrays are treated as tensors are.
    """

    def __init__(self, is_exact: bool = False) -> None:
        self._is_exact = is_exact
        self._met: list[tuple[_Span, int, Any]] = []  # with the bytes that each has
        self._blocks: list[_Block] = []  # in order of address

    def _is_worth_sending(self, span: _Span, wanted: int) -> bool:
        return span[1] - span[0] <= max(_SMALL_SPAN, _MAX_WASTE * wanted)

    def _place(self, value: Any, address: int, strides: Any) -> tuple[_Block, int] | None:
        span = span_of(address, value.shape, strides, value.itemsize)
        self._met.append((span, value.nbytes, value))
        index = bisect.bisect(self._blocks, span[0], key=lambda block: block.low)
        if index and span[1] <= self._blocks[index - 1].high:
            block = self._blocks[index - 1]
        elif self._is_worth_sending(span, value.nbytes):
            block = _Block(span, [value])
        else:
            return None
        return block, address - block.low

    def reduce(self, value: Any) -> Any:
        """Give None for what is left to the usual reducers."""
        if type(value) is np.ndarray:
            is_ours = self._is_exact and value.nbytes and not value.dtype.hasobject
            place = is_ours and self._place(value, value.ctypes.data, value.strides)
            return (
                (_view_array, (*place, value.dtype, value.shape, value.strides)) if place else None
            )
        if not _is_plain_tensor(value) or not value.numel() or vars(value):
            return None
        size, address, strides = value.itemsize, value.data_ptr(), value.stride()
        place = address % size == 0 and self._place(value, address, [x * size for x in strides])
        form = value.dtype, tuple(value.shape), strides, value.requires_grad
        return (_view_tensor, (*place, *form)) if place else None

    def find_overlaps(self) -> bool:
        """Whether some views that were met overlap. From now on those share a block."""
        if len(self._met) < 2:
            return False
        runs: list[tuple[list[int], list[tuple[int, Any]]]] = []
        for (low, high), size, value in sorted(self._met, key=lambda met: met[0]):
            if not runs or low >= runs[-1][0][1]:
                runs.append(([low, high], []))
            runs[-1][0][1] = max(runs[-1][0][1], high)
            runs[-1][1].append((size, value))
        self._blocks = [
            _Block((low, high), views)
            for (low, high), views in runs
            if len(views) > 1
            and (self._is_exact or self._is_worth_sending((low, high), sum(x[0] for x in views)))
        ]
        return bool(self._blocks)
