"""Pickling rules for what a pool must send and cloudpickle cannot."""

from __future__ import annotations

import fcntl
import functools
import importlib
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import numpy as np

from .. import _compat
from .._channels.pickling import multiprocessing_reducer
from .._data.arrays import is_instance
from .._handle import Shared
from . import receive_code

CACHE = type(functools.cache(len))
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # from Python 3.15
_SPECIAL = frozenset(
    (
        *cloudpickle.Pickler.dispatch_table,
        CACHE,
        functools.cached_property,
        weakref.WeakKeyDictionary,
        np.ndarray,
    )
)


def is_ordinary(value: Any) -> bool:
    """Whether plain pickle sends an object as a pool should."""
    kind = type(value)
    if kind is MethodType:  # pickle sends its name
        return bool(getattr(value.__self__, value.__name__, None) == value)
    return not (
        kind in _SPECIAL
        or kind.__module__.startswith(("torch", "multiprocessing"))
        or isinstance(value, Shared)
        or multiprocessing_reducer(value)
    )


def is_importable(code: Any) -> bool:
    """Whether a worker finds a function or a class by its name."""
    try:
        module = code.__module__
        found = operator.attrgetter(code.__qualname__)(sys.modules.get(module))
    except AttributeError:
        return False
    return found is code and module != "__main__"


def reduce_decoration(value: Any, own: Callable[[Any], object] = lambda _: None) -> Any:
    """Reduce a lazy import, or what functools makes of a function. Gives None for the rest."""
    if type(value) is CACHE and not is_importable(value):
        return receive_code.cached, (value.__wrapped__, value.cache_parameters(), own(value))
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is weakref.WeakKeyDictionary:
        return weakref.WeakKeyDictionary, (dict(value),)
    if type(value) is _LAZY_IMPORT:
        return operator.getitem, ((value.resolve(),), 0)
    return None


def with_sendable_annotations(value: Any) -> Any:
    """Give `value`, or a copy of it if it is a function whose annotations cannot be evaluated.

    From Python 3.14 an annotation may name what is imported only under TYPE_CHECKING, but
    cloudpickle evaluates them all. The copy has them as strings.
    """
    if type(value) is not FunctionType or is_importable(value):
        return value
    try:
        _ = value.__annotations__
    except NameError:
        copy = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
        for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
            setattr(copy, f"__{name}__", getattr(value, f"__{name}__"))
        library = importlib.import_module("annotationlib")
        copy.__annotations__ = library.get_annotations(value, format=library.Format.STRING)
        return copy
    return value


def is_shared_by_torch(value: Any) -> bool:
    if is_instance(value, "torch", "TypedStorage"):
        value = value._untyped_storage  # using it directly would warn
    dense = is_instance(value, "torch", "Tensor") and value.layout == sys.modules["torch"].strided
    if dense or is_instance(value, "torch", "UntypedStorage"):
        return bool(value.device.type == "cpu" and value.is_shared())
    return False


class Descriptor:
    """A copy of a file descriptor, which each worker that needs it asks the pool for."""

    def __init__(self, number: int) -> None:
        self.number = os.dup(number)
        weakref.finalize(self, os.close, self.number)


_descriptors: weakref.WeakValueDictionary[object, Descriptor] = weakref.WeakValueDictionary()


class Spawning:
    """Has multiprocessing pickle as it does for a process that it starts, here any number of them.

    That lets its locks, values and queues travel, and what torch has put in shared memory.
    """

    DupFd = receive_code.RemoteDescriptor

    descriptors: tuple[Descriptor, ...] = ()  # those that the pickle refers to

    def duplicate_for_child(self, number: int) -> int:
        _compat.require("DupFd")  # to answer the workers that ask for the descriptor
        status = os.fstat(number)
        file = status.st_dev, status.st_ino, fcntl.fcntl(number, fcntl.F_GETFL)
        copy = _descriptors[file] = _descriptors.get(file) or Descriptor(number)
        self.descriptors += (copy,)
        return copy.number
