"""The submitter's side of a threaded pool, whose tasks share a process and its CUDA context."""

from __future__ import annotations

import contextlib
import errno
import itertools
import operator
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from .. import _core
from .._channels.channel import Queue
from .._channels.pickling import pack
from . import protocol
from .base import BasePool
from .launch import worker_environment
from .replies import ByValuePickler, deliver, rebuild_error
from .results import Future, Job, WorkerDied
from .scheduler import Report, Scheduler, Settings, connect_queue_name, replies_name, start_thread

T = TypeVar("T")

_MAX_AHEAD = 1024  # tasks of a map that are sent and not done
_ANSWER_SECONDS = 10
_MAX_CUDA_QUEUES = 32


class _Requests(Queue):
    """Ends when its maker does, even in good order."""

    maker = 0

    def _leave(self) -> None:
        if self.maker == os.getpid():
            self.shutdown()
        super()._leave()


def _unique_name() -> str:
    return f"pool-{secrets.token_hex(8)}"


def _connect(name: str, timeout: float | None) -> tuple[Queue, Queue]:
    """The queues of a new submitter: its requests, and their replies."""
    try:
        connect_queue = Queue.open(connect_queue_name(name), timeout)
    except FileNotFoundError:
        problem = f"no pool is called {name!r}; start one with Pool(1, threads=N, name={name!r})"
        raise FileNotFoundError(errno.ENOENT, problem) from None
    with connect_queue:
        requests = _Requests.create(_unique_name())
        requests.maker = os.getpid()
        connect_queue.put((requests.name, [os.path.abspath(folder) for folder in sys.path]))
    try:
        replies = Queue.open(replies_name(requests.name), _ANSWER_SECONDS)
    except FileNotFoundError:
        problem = f"the pool {name!r} did not answer; see whether its owner is stopped"
        raise TimeoutError(errno.ETIMEDOUT, problem) from None
    if (python := replies.get()) != sys.implementation.cache_tag:
        requests.shutdown()
        raise RuntimeError(f"the pool {name!r} runs {python}; submit from the same Python version")
    return requests, replies


class _Connection:
    """A submitter's side. Its threads do not refer to the pool, so that can be collected."""

    def __init__(self, name: str, timeout: float | None) -> None:
        self.pid = os.getpid()
        self._requests, self._replies = _connect(name, timeout)
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._sent: dict[int, tuple[Job, int, Any]] = {}  # with its index there, and its loans
        self._running: set[int] = set()
        self._feeding = 0
        self._failure: BaseException | None = None
        self._collector = start_thread(self._collect)

    def send(
        self, job: Job, index: int, function: Callable[..., Any], form: int, args: Any
    ) -> None:
        number = next(self._numbers)
        try:
            packed = pack((function, args), self._requests.name, ByValuePickler)
            with self._changed:
                if self._failure:
                    raise self._failure
                self._requests.put((number, form, packed))
                self._sent[number] = job, index, packed[0]
                if isinstance(job, Future):
                    job._task = number
        except Exception as error:
            job._fail(index, error)

    def feed(
        self, job: Job, function: Callable[..., Any], form: int, chunks: Iterable[Any]
    ) -> None:
        with self._changed:
            self._feeding += 1
        start_thread(self._feed, job, function, form, chunks)

    def _feed(
        self, job: Job, function: Callable[..., Any], form: int, chunks: Iterable[Any]
    ) -> None:
        count = 0
        try:
            for args in chunks:
                with self._changed:
                    self._changed.wait_for(lambda: len(self._sent) < _MAX_AHEAD)
                if self._failure:
                    return job._abort(self._failure)
                self.send(job, count, function, form, args)
                count += 1
        except Exception as error:
            job._fail(count, error)
            count += 1
        finally:
            with self._changed:
                self._feeding -= 1
                self._changed.notify_all()
        job._end(count)

    def _retire(self, number: int) -> None:
        with self._changed:
            if sent := self._sent.pop(number, None):
                _core.redeem(sent[2])
            self._running.discard(number)
            self._changed.notify_all()

    def _deliver(self, job: Job, index: int, kind: int, contents: Any) -> None:
        if kind == Report.ERROR:
            job._fail(index, rebuild_error(*contents))
        elif kind == Report.DIED:
            job._fail(index, WorkerDied(contents))
        elif kind == Report.VALUE:
            deliver(job, index, contents)

    def _collect(self) -> None:
        failure: BaseException = CancelledError("the pool was terminated")
        try:
            for kind, number, contents in self._replies:
                with self._changed:
                    sent = self._sent.get(number)
                if sent and kind == Report.STARTED:
                    self._running.add(number)
                elif sent and kind != Report.CANCELLED:
                    self._deliver(sent[0], sent[1], kind, contents)
                    self._retire(number)
                sent = contents = None
        except _core.PeerDied:
            failure = WorkerDied("the pool's owner has died; start it again, and open it anew")
        with self._changed:
            self._failure = failure
        for job in {id(job): job for job, _, _ in self._sent.copy().values()}.values():
            job._abort(failure)
        for number in list(self._sent):
            self._retire(number)
        self._requests.close()
        self._replies.close()

    def is_running(self, number: int) -> bool:
        return number in self._running

    def cancel(self, number: int) -> None:
        with contextlib.suppress(OSError, ValueError):  # the pool has ended
            self._requests.put((number, 0, None))
        self._retire(number)

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._sent or self._feeding))

    def end(self) -> None:
        if self.pid == os.getpid():
            for channel in self._requests, self._replies:
                with contextlib.suppress(ValueError):  # it is closed
                    channel.shutdown()
            if self._collector is not threading.current_thread():
                self._collector.join()


class PoolLink(BasePool):
    """What Pool.open() gives. Its tasks end when it is terminated or this process dies."""

    _processes = 1 << 20  # so that map() sends its items one by one

    def __init__(self, name: str, timeout: float | None = 0) -> None:
        self.name = name
        self._connection = _Connection(name, timeout)
        self._is_closed = False
        self._end = weakref.finalize(self, self._connection.end)

    def _check_running(self) -> None:
        if self._is_closed:
            raise ValueError("Pool not running")
        if self._connection.pid != os.getpid():
            raise ValueError(f"in another process, reach the pool by Pool.open({self.name!r})")

    def _start(self, job: Job, func: Callable[..., Any], form: int, chunks: Iterable[Any]) -> None:
        self._check_running()
        if form == protocol.CALL:
            self._connection.send(job, 0, func, form, *chunks)
        else:
            self._connection.feed(job, func, form, chunks)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run fn(*args, **kwargs) on one of the pool's threads."""
        future: Future[T] = Future(self, self._connection)
        self._start(future, fn, protocol.CALL, ((args, kwargs),))
        return future

    def close(self) -> None:
        """Take no more work."""
        self._is_closed = True

    def terminate(self) -> None:
        """End this handle's tasks now. They raise CancelledError."""
        self._is_closed = True
        self._end()

    def join(self) -> None:
        if not self._is_closed:
            raise ValueError("Pool is still running")
        self._connection.wait_until_idle()
        self._end()


def _end_scheduler(scheduler: Scheduler, pid: int, order: Callable[[], None]) -> None:
    if pid == os.getpid():
        scheduler.call_soon(order)
        if scheduler.thread is not threading.current_thread():
            scheduler.thread.join()


class ThreadedPool(PoolLink):
    """What Pool() gives with `threads` or `name`: each process runs `threads` tasks at once.

    A task that uses PyTorch has a CUDA stream and random generators of its own.
    """

    def __init__(
        self,
        processes: int | None = 1,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        preload: Iterable[str] | None = None,
        threads: int | None = None,
        name: str | None = None,
    ) -> None:
        processes, threads = (1 if n is None else operator.index(n) for n in (processes, threads))
        if min(processes, threads, 1 if maxtasksperchild is None else maxtasksperchild) < 1:
            raise ValueError("processes, threads and maxtasksperchild must each be at least 1")
        name = _unique_name() if name is None else name
        self._carrier = Queue.create()
        packed = initializer and pack(
            (initializer, tuple(initargs)), self._carrier.name, ByValuePickler
        )
        settings = Settings("", 0, processes, list(preload or ()), packed or None)
        # Streams that share one of the driver's queues wait for each other. Each takes 10 MiB.
        queues = str(min(max(8, threads + 2), _MAX_CUDA_QUEUES))
        environment = {"CUDA_DEVICE_MAX_CONNECTIONS": queues, **worker_environment()}
        self._scheduler = scheduler = Scheduler(
            name, settings, threads, maxtasksperchild, environment
        )
        self._stop = weakref.finalize(
            self, _end_scheduler, scheduler, os.getpid(), scheduler.terminate
        )
        super().__init__(name)

    def wait(self, timeout: float | None = None) -> None:
        """Serve other programs until another thread ends the pool, or Ctrl-C."""
        self._scheduler.thread.join(timeout)

    def terminate(self) -> None:
        """Stop the processes now, with every program's tasks."""
        super().terminate()
        self._stop()

    def join(self) -> None:
        """Wait for the tasks that any program has submitted so far."""
        super().join()
        _end_scheduler(self._scheduler, self._connection.pid, self._scheduler.close)
