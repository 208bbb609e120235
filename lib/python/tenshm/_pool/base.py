"""BasePool: multiprocessing.Pool's map, imap and apply methods, which both kinds of pool share."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from . import protocol
from .results import AsyncResult, Callback, Job, MapResult, ResultIterator

T = TypeVar("T")


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def _check_chunksize(size: int) -> None:
    if size < 1:
        raise ValueError(f"Chunksize must be 1+, not {size}")


class BasePool(abc.ABC):
    _processes: int

    @abc.abstractmethod
    def _check_running(self) -> None:
        """Raise ValueError if it takes no more work."""

    @abc.abstractmethod
    def _start(self, job: Job, func: Callable[..., Any], form: int, chunks: Iterable[Any]) -> None:
        """Run a task of that form for each of `chunks`, and report to `job`."""

    @abc.abstractmethod
    def terminate(self) -> None: ...

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[T]:
        result: AsyncResult[T] = AsyncResult(self, callback, error_callback)
        self._start(result, func, protocol.CALL, ((args, kwds or {}),))
        return result

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
    ) -> T:
        return self.apply_async(func, args, kwds).get()

    def _map(
        self,
        func: Callable[..., T],
        iterable: Iterable[Any],
        form: int,
        chunksize: int | None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        self._check_running()
        items = list(iterable)
        if chunksize is None or not items:
            chunksize = math.ceil(len(items) / (4 * self._processes)) or 1
        _check_chunksize(chunksize)
        starts = range(0, len(items), chunksize)
        result: MapResult[T] = MapResult(self, len(starts), callback, error_callback)
        if items:
            self._start(result, func, form, (items[i : i + chunksize] for i in starts))
        return result

    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        return self._map(func, iterable, protocol.MAP, chunksize, callback, error_callback)

    def map(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[T]:
        return self._map(func, iterable, protocol.MAP, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[T]]:
        return self._map(func, iterable, protocol.STARMAP, chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[T]:
        return self._map(func, iterable, protocol.STARMAP, chunksize).get()

    def _imap(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int, ordered: bool
    ) -> ResultIterator[T]:
        _check_chunksize(chunksize)
        results: ResultIterator[T] = ResultIterator(self, ordered)
        chunks = ([item] for item in iterable) if chunksize == 1 else _chunks(iterable, chunksize)
        self._start(results, func, protocol.MAP, chunks)
        return results

    def imap(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1
    ) -> ResultIterator[T]:
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int = 1
    ) -> ResultIterator[T]:
        return self._imap(func, iterable, chunksize, ordered=False)

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __reduce__(self) -> Any:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")
