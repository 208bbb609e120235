"""The owner's side of a threaded pool, which accepts tasks and assigns them to processes.

A submitter makes a queue of requests, and puts its name in the pool's connect queue, which is
named after the pool. The scheduler makes the queue of replies, so that each side learns of the
other's death. Tasks pass through packed, so the owner imports nothing on their account.

Threads only turn what arrives into events. One thread acts on those, so nothing needs a lock.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import itertools
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _core
from .._channels.channel import Queue
from .._channels.pickling import Packed
from .launch import launch

# Seconds for a cancelled task to end, after which its process takes no more and is then killed.
_GRACE = 2.0


class Order(enum.IntEnum):
    RUN = 0
    CANCEL = 1


class Report(enum.IntEnum):
    VALUE = 0
    ERROR = 1
    CANCELLED = 2
    STALE = 3  # the process has old code
    POISONED = 4  # the process has lost the GPU, and is ending
    READY = 5
    BROKEN = 6  # the initializer failed
    # From the scheduler alone
    STARTED = 7
    DIED = 8  # with the reason


class Task(NamedTuple):
    id: int
    form: int
    packed: Packed  # the function and its arguments
    path: list[str]
    carrier: str  # for the handles in its result


class Settings(NamedTuple):
    reports: str
    rank: int
    processes: int
    preload: list[str]
    initializer: Packed | None


def connect_queue_name(pool: str) -> str:
    return pool + ".pool"


def replies_name(requests: str) -> str:
    return requests + "-replies"


def start_thread(target: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="tenshm-pool", daemon=True)
    thread.start()
    return thread


@dataclasses.dataclass(eq=False)
class _Submitter:
    requests: Queue
    replies: Queue
    path: list[str]
    trials: dict[int, _Trial] = dataclasses.field(default_factory=dict)  # by its own numbers


@dataclasses.dataclass(eq=False)
class _Trial:
    task: Task
    submitter: _Submitter
    number: int
    process: _Process | None = None
    is_suspect: bool = False  # it was running when a process died, and now runs alone
    is_cancelled: bool = False
    is_stuck: bool = False
    error: Any = None  # what it raised as the GPU was lost


class _Process:
    def __init__(self, scheduler: Scheduler, rank: int) -> None:
        self.rank = rank
        self.orders, self._reports = Queue.create(), Queue.create()
        self.trials: dict[int, _Trial] = {}
        self.is_ready = self.is_retiring = False
        self.started = 0
        self.orders.put(tuple(scheduler.settings._replace(reports=self._reports.name, rank=rank)))
        self.workers = launch(1, "thread_worker", self.orders.name, scheduler.environment)
        start_thread(self._watch, scheduler, start_thread(self._read, scheduler))

    def _read(self, scheduler: Scheduler) -> None:
        with contextlib.suppress(_core.PeerDied):
            for report in self._reports:
                scheduler.call_soon(scheduler.on_report, self, *report)

    def _watch(self, scheduler: Scheduler, reader: threading.Thread) -> None:
        endings = []
        poller = select.poll()
        poller.register(self.workers, select.POLLIN)
        with contextlib.suppress(OSError):
            while not (endings := self.workers.endings()):
                poller.poll()
        self._reports.shutdown()
        reader.join()
        scheduler.call_soon(scheduler.on_death, self, endings[0] if endings else "exited")

    def kill(self) -> None:
        self.is_retiring = True
        self.workers.wind_down()
        self.workers.signal(0, 9)

    def close(self) -> None:
        for handle in self.workers, self.orders, self._reports:
            handle.close()


class Scheduler:
    def __init__(
        self,
        name: str,
        settings: Settings,
        threads: int,
        max_tasks: int | None,
        environment: dict[str, str],
    ) -> None:
        self.connect_queue = Queue.create(connect_queue_name(name))
        self.settings = settings
        self.environment = environment
        self._threads, self._max_tasks = threads, max_tasks
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._submitters: set[_Submitter] = set()
        self._waiting: collections.deque[_Trial] = collections.deque()
        self._is_closing = False
        self._failure: tuple[Report, Any] | None = None  # the answer to everything, from now on
        self._processes = [_Process(self, rank) for rank in range(settings.processes)]
        self._acceptor = start_thread(self._accept_submitters)
        self.thread = start_thread(self._run)

    def call_soon(self, *event: Any) -> None:
        """Have event[0] called with the rest, on the scheduler's thread."""
        self._events.put(event)

    def _run(self) -> None:
        try:
            while self._processes or not self._is_closing or self._waiting:
                action, *args = self._events.get()
                action(*args)
                self._schedule()
        finally:
            with contextlib.suppress(FileNotFoundError):
                _core.remove(self.connect_queue.name)
            self.connect_queue.shutdown()
            self._acceptor.join()
            self.connect_queue.close()
            for process in self._processes:
                process.close()
            for submitter in self._submitters:
                submitter.replies.shutdown()
                submitter.requests.shutdown()

    # Submitters

    def _accept_submitters(self) -> None:
        for name, path in self.connect_queue:
            with contextlib.suppress(OSError):  # it has left already
                submitter = _Submitter(Queue.open(name), Queue.create(replies_name(name)), path)
                submitter.replies.put(sys.implementation.cache_tag)
                self.call_soon(self._submitters.add, submitter)
                start_thread(self._listen, submitter)

    def _listen(self, submitter: _Submitter) -> None:
        with contextlib.suppress(_core.PeerDied):
            for request in submitter.requests:
                self.call_soon(self._on_request, submitter, *request)
        self.call_soon(self._on_departure, submitter)

    def _on_request(self, submitter: _Submitter, number: int, form: int, packed: Any) -> None:
        if packed is None:
            if trial := submitter.trials.get(number):
                self._cancel(trial)
            return
        task = Task(next(self._ids), form, packed, submitter.path, submitter.replies.name)
        submitter.trials[number] = trial = _Trial(task, submitter, number)
        if self._failure or self._is_closing:
            self._conclude(trial, *self._failure or (Report.DIED, "the pool has been closed"))
        else:
            self._waiting.append(trial)

    def _on_departure(self, submitter: _Submitter) -> None:
        self._submitters.discard(submitter)
        for trial in list(submitter.trials.values()):
            self._cancel(trial)
        submitter.requests.close()
        submitter.replies.close()

    def _tell(self, trial: _Trial, kind: Report, contents: Any = None) -> None:
        replies = trial.submitter.replies
        if trial.is_cancelled or replies.closed:
            return
        try:
            replies.put((kind.value, trial.number, contents))
        except OSError as error:  # /dev/shm is full
            with contextlib.suppress(OSError):
                replies.put((Report.DIED.value, trial.number, f"its result was lost: {error}"))

    def _conclude(self, trial: _Trial, kind: Report, contents: Any) -> None:
        self._tell(trial, kind, contents)
        trial.submitter.trials.pop(trial.number, None)

    def _cancel(self, trial: _Trial) -> None:
        trial.is_cancelled = True
        del trial.submitter.trials[trial.number]
        if trial.process is not None:
            trial.process.orders.put((Order.CANCEL.value, trial.task.id))
            timer = threading.Timer(_GRACE, self.call_soon, (self._on_overdue, trial))
            timer.daemon = True
            timer.start()

    def _on_overdue(self, trial: _Trial) -> None:
        if trial.process is not None:
            trial.is_stuck = trial.process.is_retiring = True

    # Processes

    def on_report(self, process: _Process, kind: int, task: int, contents: Any) -> None:
        if kind == Report.READY:
            process.is_ready = True
            process.workers.wind_down()  # the scheduler replaces it, and not its supervisor
        elif kind == Report.BROKEN:
            self._break(Report.ERROR, contents)
        elif kind == Report.POISONED:
            process.is_retiring = True
            process.trials[task].error = contents
        else:
            trial = process.trials.pop(task)
            trial.process = None
            if kind == Report.STALE:
                process.is_retiring = True
                self._waiting.appendleft(trial)
            else:
                self._conclude(trial, Report(kind), contents)

    def on_death(self, process: _Process, ending: str) -> None:
        self._processes.remove(process)
        process.close()
        if not (process.is_ready or process.is_retiring):
            self._break(Report.DIED, f"the pool's process {ending} as it started")
        for trial in reversed(process.trials.values()):
            trial.process = None
            if self._failure:
                self._conclude(trial, *self._failure)
            elif not trial.is_suspect:
                trial.is_suspect, trial.error = True, None
                self._waiting.appendleft(trial)
            elif trial.error:
                self._conclude(trial, Report.ERROR, trial.error)
            else:
                self._conclude(
                    trial, Report.DIED, f"a process {ending} while it ran this task alone"
                )

    def _break(self, kind: Report, contents: Any) -> None:
        self._failure = self._failure or (kind, contents)
        while self._waiting:
            self._conclude(self._waiting.pop(), *self._failure)
        for process in self._processes:
            process.kill()

    def _has_room(self, process: _Process, trial: _Trial) -> bool:
        if not process.is_ready or process.is_retiring:
            return False
        if trial.is_suspect:
            return not process.trials
        # Tasks that a retiring process is finishing still count.
        busy = [t for p in self._processes if p.rank == process.rank for t in p.trials.values()]
        is_reserved = any(other.is_suspect for other in process.trials.values())
        return not is_reserved and sum(not other.is_stuck for other in busy) < self._threads

    def _assign(self) -> None:
        while self._waiting:
            trial = self._waiting[0]
            if not trial.is_cancelled:
                roomy = [process for process in self._processes if self._has_room(process, trial)]
                if not roomy:
                    return
                self._start(trial, min(roomy, key=lambda process: len(process.trials)))
            self._waiting.popleft()

    def _start(self, trial: _Trial, process: _Process) -> None:
        try:
            process.orders.put((Order.RUN.value, tuple(trial.task)))
        except OSError as error:
            return self._conclude(trial, Report.DIED, f"it could not be passed on: {error}")
        trial.process, process.trials[trial.task.id] = process, trial
        process.started += 1
        process.is_retiring = process.started == self._max_tasks
        self._tell(trial, Report.STARTED)

    def _schedule(self) -> None:
        self._assign()
        is_done = self._is_closing and not self._waiting
        for process in self._processes:
            if (process.is_retiring or is_done) and not process.trials:
                process.is_retiring = True
                process.workers.wind_down()
                process.orders.shutdown()
            elif process.is_retiring and all(trial.is_stuck for trial in process.trials.values()):
                process.kill()
        if not (self._failure or is_done):
            serving = {process.rank for process in self._processes if not process.is_retiring}
            for rank in set(range(self.settings.processes)) - serving:
                self._processes.append(_Process(self, rank))

    # Ending

    def close(self) -> None:
        self._is_closing = True

    def terminate(self) -> None:
        self._is_closing = True
        self._break(Report.CANCELLED, None)
