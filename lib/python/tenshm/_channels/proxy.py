"""What the Manager's objects have in common with multiprocessing's proxies."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any


class Proxy:
    __slots__ = ()

    def __class_getitem__(cls, item: Any) -> types.GenericAlias:
        return types.GenericAlias(cls, item)

    def _callmethod(
        self, methodname: str, args: Sequence[Any] = (), kwds: Mapping[str, Any] | None = None
    ) -> Any:
        return getattr(self, methodname)(*args, **kwds or {})

    def __deepcopy__(self, memo: object) -> Any:
        raise TypeError(f"a Manager's {type(self).__name__} cannot be copied; pass it as it is")


class Copyable(Proxy):
    """An object that holds data. Its deep copy is an ordinary object, which is not shared."""

    __slots__ = ()

    def _getvalue(self) -> Any:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Any:
        return self._getvalue()

    def __str__(self) -> str:
        return repr(self._getvalue())
