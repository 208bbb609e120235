"""Pickles the objects that the extension cannot encode itself.

Arrays and tensors travel beside the pickle, which saves copying them into it. Handles travel as
references, with loans that keep their objects alive on the way.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _compat, _core
from .._data.arrays import Array
from .._handle import Loan, Shared, reopen

# A packed object: the loans for its handles, its pickle, and then the bytes of each of its arrays.
Packed = tuple[Any, ...]


def _bytes_of(array: Array) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data)


def _writable(buffer: Any) -> Any:
    """Undo the read-only wrapper that pickle adds if the sender's array was read-only."""
    return buffer.obj if isinstance(buffer, memoryview) else buffer


def _rebuild_array(buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...], flip: bool) -> Array:
    array: Array = _writable(buffer).view(dtype).reshape(shape)
    return array.T if flip else array


def _reduce_array(array: Array) -> Any:
    if array.dtype.hasobject or not array.itemsize:
        return NotImplemented
    flip = array.flags.f_contiguous and not array.flags.c_contiguous
    array = np.asarray(array.T if flip else array, order="C")
    return _rebuild_array, (_bytes_of(array), array.dtype, array.shape, flip)


def _rebuild_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    # Unpickling the dtype has imported torch.
    tensor = sys.modules["torch"].from_numpy(_writable(buffer))
    return tensor.view(dtype).view(shape).requires_grad_(requires_grad)


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    ordinary = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (ordinary and tensor.is_cpu and tensor.numel()) or vars(tensor):
        return NotImplemented
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    buffer = _bytes_of(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy())
    return _rebuild_tensor, (buffer, tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def multiprocessing_reducer(value: Any) -> Any:
    """Give multiprocessing's reducer for a connection, a socket or the like, or else None."""
    if sys.modules.get("multiprocessing.reduction") and not callable(value):
        return _compat.extra_reducers.get(type(value))
    return None


def reduce_special(value: Any, carrier: str, loans: list[Loan]) -> Any:
    """Do the work of a pickler's reducer_override().

    Each handle is lent to the object named `carrier`, and its loan is added to `loans`.
    """
    kind = type(value)
    if kind is np.ndarray:
        return _reduce_array(value)
    if isinstance(value, Shared):
        if loan := value._lend(carrier):
            loans.append(loan)
        return reopen, value._reopen_arguments(loan)
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        return _reduce_tensor(value)
    # PyTorch's reducers are not used. They would move a storage into shared memory, where only
    # one receiver could fetch it, and only once.
    reducer = multiprocessing_reducer(value)
    return reducer(value) if reducer and not kind.__module__.startswith("torch") else NotImplemented


class Pickler(pickle.Pickler):
    carrier: str
    loans: list[Loan]

    def reducer_override(self, value: Any) -> Any:
        return reduce_special(value, self.carrier, self.loans)


def pack(value: Any, carrier: str, new_pickler: Callable[..., Any] = Pickler) -> Packed:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = new_pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.carrier, pickler.loans = carrier, []
    try:
        pickler.dump(value)
    except BaseException:
        _core.redeem(tuple(pickler.loans))
        raise
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return tuple(pickler.loans), file.getvalue(), *arrays


def unpack(packed: Packed) -> Any:
    return pickle.loads(packed[1], buffers=packed[2:])
