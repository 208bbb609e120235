"""Sends a NumPy array that lies in shared memory as a reference to that memory, not as a copy."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import pickle
import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _compat, _core
from .._data.arrays import is_instance
from .layouts import span_of

if TYPE_CHECKING:
    from .picklers import Contents


class _File(NamedTuple):
    """One that is mapped shared."""

    address_of_start: int
    path: str
    inode: int


# By the id of the object that has the mapping. None is private memory.
_files: dict[int, _File | None] = {}


def _owner_of(array: Any) -> Any:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return array


def _is_ctypes(value: Any) -> bool:
    try:
        sys.modules["ctypes"].addressof(value)
    except TypeError:
        return False
    return True


def _may_be_shared(owner: Any) -> bool:
    if is_instance(owner, "torch", "Tensor"):
        return bool(owner.is_shared())
    if "multiprocessing.sharedctypes" in sys.modules and _is_ctypes(owner):
        return bool(_compat.is_raw_array(owner))
    return isinstance(owner, mmap.mmap)


def _find_file(address: int) -> _File | None:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, access, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end and access.endswith("s"):
                return _File(start - int(offset, 16), "".join(path), int(inode))
    return None


def _file_of(array: Any) -> _File | None:
    owner = _owner_of(array)
    if type(array) not in (np.ndarray, np.memmap) or not array.size or not _may_be_shared(owner):
        return None
    if id(owner) not in _files:
        _files[id(owner)] = _find_file(array.ctypes.data)
        weakref.finalize(owner, _files.pop, id(owner), None)
    return _files[id(owner)]


def lies_in_a_file(value: Any) -> bool:
    """Whether it is a NumPy array over a shared mapping, such as np.memmap's or a RawArray's."""
    return isinstance(value, np.ndarray) and _file_of(value) is not None


def _descriptor_of(file: _File, writable: bool) -> int:
    """Python's mmap keeps one open, which serves even if the file has no name."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_it = os.readlink(f"/proc/self/fd/{number}") == file.path
            mode = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            can = mode == os.O_RDWR or (mode == os.O_RDONLY and not writable)
            if is_it and can and os.fstat(number).st_ino == file.inode:
                return number
    raise pickle.PicklingError(
        f"a global array lies in shared memory that workers cannot open ({file.path}); "
        "keep it in a tenshm.Dataset"
    )


def _map_file(descriptor: Any, low: int, high: int, writable: bool, kind: Any, *form: Any) -> Any:
    position, shape, dtype, strides = form
    low -= low % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    with open(descriptor.detach(), "rb", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), high - low, access=access, offset=low)
    return np.ndarray.__new__(kind, shape, dtype, memory, position - low, strides)


def reduce_file_view(value: Any, contents: Contents) -> Any:
    """An array that lies_in_a_file(), as a reference to the same memory. Else None."""
    if not (isinstance(value, np.ndarray) and (file := _file_of(value))):
        return None
    position, writable = value.ctypes.data - file.address_of_start, value.flags.writeable
    low, high = span_of(position, value.shape, value.strides, value.itemsize)
    form = position, value.shape, value.dtype, value.strides
    descriptor = contents.DupFd(contents.duplicate_for_child(_descriptor_of(file, writable)))
    return _map_file, (descriptor, low, high, writable, type(value), *form)


def _bytes_of(view: _core.View) -> Any:
    return np.frombuffer(view, np.uint8)  # type: ignore[call-overload]


def _view_dataset(dataset: Any, name: str, offset: int, shape: Any, *form: Any) -> Any:
    dtype, strides = form
    return np.ndarray(shape, dtype, _bytes_of(dataset.view(name)), offset, strides)


def reduce_dataset_view(value: Any) -> Any:
    """A NumPy array that lies in a dataset, as a reference to the same memory. Else None."""
    if type(value) is not np.ndarray or not value.size:
        return None
    view = _owner_of(value)
    if not (isinstance(view, _core.View) and view._origin) or view._origin[0].closed:
        return None
    dataset, name = view._origin
    offset = value.ctypes.data - _bytes_of(view).ctypes.data
    return _view_dataset, (dataset, name, offset, value.shape, value.dtype, value.strides)
