"""multiprocessing.Manager()'s objects, with no server process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from . import channel, events, locks, values
from .dict import Dict
from .list import List


class Manager:
    """Makes objects that behave as those of multiprocessing's Manager.

    They do not depend on the manager: each lives for as long as some process holds it.
    """

    Lock = locks.Lock
    RLock = locks.RLock
    Semaphore = locks.Semaphore
    BoundedSemaphore = locks.BoundedSemaphore
    Condition = events.Condition
    Event = events.Event
    Barrier = events.Barrier
    Value = values.Value
    Array = values.Array
    Namespace = values.Namespace

    def Queue(self, maxsize: int = 0) -> channel.Queue:
        return channel.Queue.create(None, maxsize)

    def JoinableQueue(self, maxsize: int = 0, *, redeliver: bool = False) -> channel.JoinableQueue:
        """With `redeliver`, a job whose taker goes away before task_done() is handed out again."""
        return channel.JoinableQueue.create(None, maxsize, redeliver=redeliver)

    def dict(self, /, *args: Any, **kwargs: Any) -> Dict:
        shared = Dict.create()
        shared.update(*args, **kwargs)
        return shared

    def list(self, items: Iterable[Any] = (), /) -> List:
        return List.create(items)

    def shutdown(self) -> None:
        """There is no server to stop."""

    def join(self, timeout: float | None = None) -> None:
        """There is no server to wait for."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
