"""Reading arrays by name, which is the same for a dataset and for weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import _core
from .._handle import Shared
from .arrays import Entry
from .records import from_entry


class ArrayReader(Shared):
    """The base of Dataset and Weights. Their types in the extension supply the methods below."""

    if TYPE_CHECKING:

        def _names(self) -> list[str]: ...
        def _notes(self) -> dict[str, str]: ...
        def _device(self) -> int: ...
        def _entry(self, name: str, /) -> tuple[Any, ...]: ...

    def _array(self, name: str) -> Any:
        return from_entry(self, self._entry(name))

    def view(self, name: str) -> _core.View:
        """An array as a View, which any framework's from_dlpack() takes without a copy."""
        view: _core.View = Entry(*self._entry(name)).values
        return view

    @property
    def metadata(self) -> dict[str, str]:
        return {key: text for key, text in self._notes().items() if not key.startswith("tenshm.")}

    @property
    def device(self) -> str:
        """Where the arrays are: "cpu" or "cuda:N"."""
        device = self._device()
        return f"cuda:{device - 1}" if device else "cpu"

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __contains__(self, name: object) -> bool:
        return name in self._names()
