"""A few of libtenshm's calls, so that C shares a process and a CUDA context with its peers."""

import ctypes as c
import os
from pathlib import Path

HOST, CUDA = 0, 1
U8, F32 = 2, 12
PIN_CUDA = 2


class Array(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("dtype", c.c_int),
        ("ndim", c.c_uint),
        ("shape", c.c_uint64 * 32),
        ("data", c.c_void_p),
        ("device", c.c_int),
        ("ragged", c.c_int),
        ("records", c.c_uint64),
        ("offsets", c.c_void_p),
        ("numpy_dtype", c.c_char_p),
        ("reserved", c.c_uint64 * 4),
    )


class Source(c.Structure):
    _fields_ = (("path", c.c_char_p), ("zeros", c.c_uint64 * 10))


class LoadOptions(c.Structure):
    _fields_ = (("flags", c.c_uint), ("device", c.c_int), ("zeros", c.c_uint64 * 22))


_library = c.CDLL(os.path.abspath(".libs/libtenshm.so"))
_library.tenshm_error.restype = c.c_char_p
_library.tenshm_dataset_array.restype = c.POINTER(Array)
_POINTER, _SIZE = c.c_void_p, c.c_size_t
_library.tenshm_copy.argtypes = (_POINTER, c.c_int, _POINTER, c.c_int, _SIZE, _POINTER)
_gather = _library.tenshm_dataset_gather
_gather.argtypes = (_POINTER, _POINTER, _POINTER, _SIZE, _POINTER, c.c_double, _POINTER)


def _check(code: int) -> None:
    if code < 0:
        raise OSError(-code, _library.tenshm_error().decode())


def copy(to: int, to_device: int, source: Array, size: int) -> None:
    _check(_library.tenshm_copy(to, to_device, source.data, source.device, size, None))


class Dataset:
    def __init__(self, name: str, path: Path, device: int) -> None:
        self._handle = c.c_void_p()
        source = c.byref(Source(bytes(path)))
        options = c.byref(LoadOptions(device=device))
        out, load = c.byref(self._handle), _library.tenshm_dataset_load
        _check(load(name.encode(), source, _SIZE(1), options, c.c_double(), out))

    @classmethod
    def of_rows(cls, address: int, rows: int, row_bytes: int) -> "Dataset":
        """A host dataset whose array "data" is a copy of these bytes."""
        self = cls.__new__(cls)
        self._handle = c.c_void_p()
        array = c.byref(Array(b"data", U8, 2, (rows, row_bytes), address))
        _check(_library.tenshm_dataset_create(None, array, _SIZE(1), None, c.byref(self._handle)))
        return self

    def array(self, name: str) -> Array:
        found: Array = _library.tenshm_dataset_array(self._handle, name.encode()).contents
        return found

    def save(self, path: Path) -> None:
        _check(_library.tenshm_dataset_save(self._handle, bytes(path), None))

    def register(self) -> None:
        _check(_library.tenshm_dataset_pin(self._handle, PIN_CUDA, CUDA))

    def gather(self, array: Array, indices: int, count: int, to: Array, scale: float) -> None:
        _check(_gather(self._handle, c.addressof(array), indices, count, c.addressof(to), scale, 0))

    def close(self) -> None:
        _library.tenshm_dataset_close(self._handle)
