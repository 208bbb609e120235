"""`await call`. Each event loop polls one eventfd, which is signalled when a call is done."""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from collections.abc import Generator
from typing import Any

from .. import _core


class _Watcher:
    """The calls that one loop's tasks await. The loop's reader keeps this alive until it closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._waiters: dict[asyncio.Future[None], _core.Call] = {}
        self._loop = loop
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        loop.add_reader(self._fd, self._wake_waiters)

    def __del__(self) -> None:
        for waiter in list(self._waiters):
            self.remove(waiter)
        with contextlib.suppress(AttributeError):  # there was no descriptor to be had
            os.close(self._fd)

    def add(self, call: _core.Call) -> asyncio.Future[None]:
        waiter = self._loop.create_future()
        call._watch(self._fd)
        self._waiters[waiter] = call
        return waiter

    def remove(self, waiter: asyncio.Future[None]) -> None:
        if call := self._waiters.pop(waiter, None):
            call._unwatch()

    def _wake_waiters(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._fd)
        for waiter in [waiter for waiter, call in self._waiters.items() if call.done()]:
            if not waiter.done():
                waiter.set_result(None)


# By the id of the loop, which is not used again while its watcher holds the loop.
_watchers: weakref.WeakValueDictionary[int, _Watcher] = weakref.WeakValueDictionary()


def await_call(call: _core.Call) -> Generator[Any, None, Any]:
    """This is Call.__await__()."""
    if not call.done():
        loop = asyncio.get_running_loop()
        watcher = _watchers.get(id(loop)) or _watchers.setdefault(id(loop), _Watcher(loop))
        waiter = watcher.add(call)
        try:
            yield from waiter
        except asyncio.CancelledError:
            call.cancel()
            raise
        finally:
            watcher.remove(waiter)
    if call.cancelled():
        raise asyncio.CancelledError
    return call.result()
