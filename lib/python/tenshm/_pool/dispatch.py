"""The owner's side of a process pool, which sends tasks, takes replies and learns of deaths.

The feeder sends tasks as there is room for them, the collector takes replies, and the watcher
learns of deaths. None of them refers to the Pool, which can therefore be collected.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import os
import queue
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from .. import _compat
from .._channels.channel import Queue, Ring
from .._channels.dict import Dict
from . import protocol
from .launch import launch, worker_environment
from .protocol import CANCELLABLE, CANCELLED, NOT_RUNNING, PACKED, VALUE
from .replies import deliver, rebuild_error
from .results import Job, WorkerDied
from .send_code import Blob, CodeSender, Definitions

# How far the pool runs ahead of its workers, so that a long or endless map takes little memory.
_MAX_TASKS = 4096
_MAX_BYTES = 4 << 20  # and stays in the cache
_SMALL_TASK = 1024  # not counted in bytes
_GRACE = 0.25  # seconds for idle workers to leave before they are killed
_HOLE = getattr(functools, "Placeholder", object())  # in a partial, from Python 3.14

# A task's job and its index there, its form, and what it refers to.
_Sent = tuple[Job, int, int, Blob, object]


class Dispatcher:
    def __init__(self, size: int) -> None:
        self.shared_dict = Dict.create()
        self.tasks = Queue.create(redeliver=True)
        self.replies = Ring.create(patient=True)
        self.code_sender = CodeSender(self.shared_dict)
        self.blobs: dict[object, Blob] = {}  # those that last as long as the pool
        self.pid = os.getpid()
        self.closing = False
        self.failure: BaseException | None = None  # why it stopped early

        self._size = size
        self._ids = itertools.count(1)
        self._sent: dict[int, _Sent] = {}
        self._sizes: dict[int, int] = {}
        self._bytes = 0
        self._backlog: collections.deque[tuple[Job, Iterator[None]]] = collections.deque()
        self._lock = threading.RLock()
        self._stopping = threading.RLock()
        self._feeder_wakeup = threading.Event()  # for the feeder

    def start(self) -> None:
        self._workers = launch(self._size, "worker", self.shared_dict.name, worker_environment())
        self._stop_watching = os.eventfd(0)
        _, self._collector, self._watcher = self._threads = [
            threading.Thread(target=run, name=f"tenshm-pool{run.__name__}", daemon=True)
            for run in (self._feed, self._collect, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    # Sending

    def _has_room(self) -> bool:
        count = len(self._sent)
        return count <= self._size or (count < _MAX_TASKS and self._bytes < _MAX_BYTES)

    def _send(
        self, job: Job, index: int, function: Blob, form: int, arguments: Any, met: Definitions
    ) -> None:
        task = next(self._ids)
        # Recorded first, since the reply may come at once.
        self._sent[task] = job, index, form, function, None
        try:
            if form & CANCELLABLE and not self._assign(job, task):
                del self._sent[task]
                return
            size = self.tasks._put_plain((task, function.key, form, arguments))
            if size is None:
                packed, needs = self.code_sender.pack(arguments, met)
                self._sent[task] = job, index, form, function, needs
                self.tasks.put((task, function.key, form | PACKED, packed))
                size = sum(map(len, packed[1:]))
        except BaseException as error:
            if self._retire(task):
                job._fail(index, self.failure or error)
            if not isinstance(error, Exception):
                raise
        else:
            if size > _SMALL_TASK:
                self._count_bytes(task, size)

    @staticmethod
    def _assign(future: Any, task: int) -> bool:
        future._task = task
        return not future.cancelled()

    def _count_bytes(self, task: int, size: int) -> None:
        with self._lock:
            self._sizes[task] = size
            self._bytes += size
        if task not in self._sent:
            self._retire(task)

    def _sender(self, job: Job, function: Blob, form: int, chunks: Iterable[Any]) -> Iterator[None]:
        """Sends a task at each step."""
        count = 0
        met: Definitions = {}
        try:
            for arguments in chunks:
                self._send(job, count, function, form, arguments, met)
                count += 1
                yield
        except Exception as error:
            job._fail(count, error)
            count += 1
        job._end(count)

    def _resolve_call(self, function: Callable[..., Any], arguments: Any) -> tuple[Blob, Any]:
        """For a single task, a callable that has state travels among the arguments."""
        args, kwargs = arguments
        if type(function) is functools.partial and not any(x is _HOLE for x in function.args):
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        if blob := self.code_sender.definition_of(function):
            return blob, (args, kwargs)
        return self._resolve_call(operator.call, ((function, *args), kwargs))

    def submit(
        self, job: Job, function: Callable[..., Any], form: int, chunks: Iterable[Any]
    ) -> None:
        """Start a job that has a task for each of `chunks`."""
        single = not form & (protocol.MAP | protocol.STARMAP)
        try:
            blob = self.code_sender.definition_of(function)
            if blob is None and single:
                blob, *chunks = self._resolve_call(function, *chunks)
            elif blob is None:
                blob = self.code_sender.store(function)
        except Exception as error:
            return job._abort(error)
        if single and not self._backlog and self._has_room():
            (arguments,) = chunks
            return self._send(job, 0, blob, form, arguments, {})
        with self._lock:
            if not self.failure:
                self._backlog.append((job, self._sender(job, blob, form, chunks)))
                return self._wake_feeder()
        job._abort(self.failure)

    def _wake_feeder(self) -> None:
        if not self._feeder_wakeup.is_set():
            self._feeder_wakeup.set()

    def _feed(self) -> None:
        while not self.failure:
            self._feeder_wakeup.wait()
            self._feeder_wakeup.clear()
            with contextlib.suppress(IndexError):  # the backlog is empty
                while self._feed_job(self._backlog[0][1]):
                    self._backlog.popleft()
            self._end_if_done()

    def _feed_job(self, sender: Iterator[None]) -> bool:
        """Send while there is room. True once all is sent."""
        return self._has_room() and all(self._has_room() and not self.failure for _ in sender)

    # Receiving

    def _retire(self, task: int) -> _Sent | None:
        """Forget a task. Only one caller gets it, though a task that ran twice has two replies."""
        sent = self._sent.pop(task, None)
        if task in self._sizes:
            with self._lock:
                self._bytes -= self._sizes.pop(task, 0)
        return sent

    def _collect(self) -> None:
        get = self.replies.get
        with contextlib.suppress(EOFError):
            while True:
                self._handle(*get())

    def _handle(self, task: int, kind: int, contents: Any) -> None:
        if sent := self._retire(task):
            if sent[2] & CANCELLABLE:
                self.shared_dict.pop(task, None)
            if kind == VALUE:
                sent[0]._succeed(sent[1], contents)
            else:
                self._deliver(sent[0], sent[1], kind, contents)
            self._made_room()
        elif kind == protocol.WANTED:
            self._answer(*contents)
        elif kind == protocol.BROKEN:
            self._break(rebuild_error(*contents))

    def _made_room(self) -> None:
        if self._backlog:
            # Tiny tasks are fed in long runs, so that the threads seldom trade the GIL.
            if len(self._sent) <= max(_MAX_TASKS // 2, self._size) and self._has_room():
                self._wake_feeder()
        elif self.closing:
            self._end_if_done()

    def _deliver(self, job: Job, index: int, kind: int, contents: Any) -> None:
        if kind == protocol.ERROR:
            job._fail(index, rebuild_error(*contents))
        elif kind == protocol.PACKED_VALUE:
            deliver(job, index, contents)

    def _answer(self, subject: str | int, slot: str) -> None:
        """Give a worker a file descriptor, or a function or a class of __main__."""
        answer: object = None
        with contextlib.suppress(Exception):
            if isinstance(subject, int):
                answer = _compat.DupFd(subject)
            else:
                answer = self._store_from_main(subject)
        self.shared_dict[slot] = answer

    def _store_from_main(self, name: str) -> str | None:
        value = getattr(sys.modules["__main__"], name)
        if (value.__module__, value.__name__) != ("__main__", name):
            return None
        if value not in self.blobs:
            self.blobs[value] = self.code_sender.store(value)
        return self.blobs[value].key

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self._workers, select.POLLIN)
        poller.register(self._stop_watching, select.POLLIN)
        try:
            while self._stop_watching not in dict(poller.poll()):
                if endings := self._workers.endings():
                    self._fail_killers(endings[-1])
        except OSError as error:
            if not (self.closing and self._is_idle()):
                self._break(WorkerDied(f"the pool has no workers: {error.strerror}"))

    def _fail_killers(self, ending: str) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                task = self.tasks.get_failed()[0]
                self.tasks.task_done()
                if sent := self._retire(task):
                    self.shared_dict.pop(task, None)
                    deaths = f"{protocol.MAX_DEATHS} workers died running this task"
                    sent[0]._fail(sent[1], WorkerDied(f"{deaths}; the last {ending}"))
                    self._made_room()

    # Cancelling and ending

    def is_running(self, task: int) -> bool:
        return not self.failure and bool(self.shared_dict.get(task, NOT_RUNNING) > 0)

    def cancel(self, task: int) -> None:
        while task in self._sent:
            state, version = self.shared_dict._read(task, NOT_RUNNING)
            if self.shared_dict._swap(task, CANCELLED, version):
                if state > 0:
                    self._workers.signal(state, signal.SIGKILL)
                return

    def _is_idle(self) -> bool:
        return not self._backlog and not self._sent

    def _wind_down(self) -> None:
        with contextlib.suppress(ValueError):  # another thread has closed them
            self._workers.wind_down()
            self.tasks.shutdown()

    def _end_if_done(self) -> None:
        if self.closing and self._is_idle():
            self._wind_down()

    def close(self) -> None:
        self.closing = True
        self._end_if_done()

    def _break(self, error: BaseException) -> None:
        """Fail every job, now and later."""
        with self._lock:
            self.failure = self.failure or error
            jobs = {id(job): job for job, _ in self._backlog}
            self._backlog.clear()
        self._wind_down()
        for task in list(self._sent):
            if sent := self._retire(task):
                jobs[id(sent[0])] = sent[0]
        for job in jobs.values():
            job._abort(self.failure)
        self._feeder_wakeup.set()

    def join(self) -> None:
        self._watcher.join()
        self.terminate()

    def terminate(self) -> None:
        self.closing = True
        if self.pid != os.getpid():
            return
        if threading.current_thread() in self._threads:  # in a callback, so it cannot wait
            return threading.Thread(target=self.terminate, name="tenshm-pool_stop").start()
        with self._stopping:
            if not self.shared_dict.closed:
                self._stop()

    def _stop(self) -> None:
        if self._is_idle():
            self._wind_down()
            self._watcher.join(_GRACE)
        os.eventfd_write(self._stop_watching, 1)
        self._watcher.join()
        self._workers.close()
        self.replies.shutdown()
        self._collector.join()
        self._break(CancelledError("the pool was terminated"))
        self.code_sender.clear()
        self.blobs.clear()
        for channel in self.shared_dict, self.tasks, self.replies:
            channel.close()
        os.close(self._stop_watching)
