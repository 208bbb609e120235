"""tenshm.Dict. The atomic operations are in the extension, and this builds the rest on them."""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Self

from .. import _core
from .._handle import flags
from .channel import Channel
from .dict_keys import canonical_key, fits_int64
from .proxy import Copyable

_ABSENT = 0  # the version of a key that is not there
_MISSING: Any = object()
_RECHECK_SECONDS = 0.5


class Dict(Channel, Copyable, _core.Dict):
    """A dict that any number of processes use at once. Values are copied in and out."""

    # The extension calls these for a key that is not simple plain data; see dict_keys.py.
    _canonical_key = canonical_key
    _label = staticmethod(pickle.dumps)
    _unlabel = staticmethod(pickle.loads)

    @classmethod
    def create(cls, name: str | None = None, *, keep: bool = False, replace: bool = False) -> Self:
        return cls._create(name, flags(keep, replace))

    def apply(self, key: Any, function: Callable[[Any], Any], default: Any = _MISSING) -> Any:
        """Replace a value with function(value), atomically, and give the result.

        A missing key has the value `default`, if one is given. The function runs again if another
        process wrote the key meanwhile, so it should do nothing but compute.
        """
        while True:
            value, version = self._read(key, default)
            if value is _MISSING:
                raise KeyError(key)
            if version == _ABSENT:
                value = pickle.loads(pickle.dumps(default))  # the function may change it
            value = function(value)
            if self._swap(key, value, version):
                return value

    def add(self, key: Any, amount: Any = 1) -> Any:
        """Add to a value, atomically, and give the sum. A missing key counts as 0."""
        total = self._add(key, amount) if type(amount) is int and fits_int64(amount) else None
        return self.apply(key, lambda value: value + amount, 0) if total is None else total

    def wait(self, key: Any, timeout: float | None = None) -> Any:
        """The value of a key, once it is there."""
        deadline = time.monotonic() + (left := math.inf if timeout is None else timeout)
        # An opaque key may arrive as an equal key with another pickle, which would not wake us.
        longest = math.inf if self._canonical_key(key)[1] is None else _RECHECK_SECONDS
        while True:
            value, version = self._read(key, None, min(left, longest))
            if version != _ABSENT:
                return value
            if not left:
                raise TimeoutError(f"the key {key!r} did not appear in {self.name!r}")
            left = max(0, deadline - time.monotonic())

    def setdefault(self, key: Any, default: Any = None) -> Any:
        while True:
            value, version = self._read(key, default)
            if version != _ABSENT or self._swap(key, value, _ABSENT):
                return value

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        """Store the items atomically: others see all of them or none."""
        items: dict[Any, Any] = {}
        try:
            items.update(*args, **kwargs)
        finally:  # as a dict does, keep the items that came before a bad one
            self._update(items)

    def items(self) -> list[tuple[Any, Any]]:
        """A list of the keys, each with a copy of its value."""
        return list(zip(*self._keys_and_values(), strict=True))

    def copy(self) -> dict[Any, Any]:
        """An ordinary dict with the same items."""
        return dict(zip(*self._keys_and_values(), strict=True))

    _getvalue = copy
    fromkeys = dict.fromkeys

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self.keys()[::-1])

    def __or__(self, other: Any) -> dict[Any, Any]:
        return self.copy() | dict(other)

    def __ror__(self, other: Any) -> dict[Any, Any]:
        return dict(other) | self.copy()

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __str__(self) -> str:
        return repr(self) if self.closed else str(self.copy())


MutableMapping.register(Dict)
