"""A worker process of a threaded pool, which runs several tasks at once on threads."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import queue
import sys
import threading
from typing import Any, NoReturn

from .. import _compat, _core
from .._channels.channel import Queue, leave_all
from .._channels.pickling import unpack
from . import stale_modules
from .replies import describe_error, pack_reply
from .scheduler import Order, Report, Settings, Task
from .worker import flush, line_buffer, run_form


class Cancelled(BaseException):
    """Raised in a task that was cancelled, or whose submitter has died."""


def _raise_in(thread: threading.Thread, error: type[BaseException] | None) -> None:
    """It takes effect when the thread next runs Python. None takes it back."""
    pending = ctypes.py_object(error) if error else None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), pending)


class _Slot(threading.Thread):
    """Lasts for many tasks, since libraries keep GPU memory for each thread that they have seen."""

    def __init__(self, process: _Process) -> None:
        super().__init__(name="tenshm-trial", daemon=True)
        self._process = process
        self._torch: Any = None  # tenshm.torch._trial, once this task has torch
        self.start()

    def _notice_torch(self) -> None:
        torch = sys.modules.get("torch")
        if self._torch is None and torch and not _compat.is_importing(torch):
            self._torch = False
            trial = importlib.import_module("tenshm.torch._trial")
            trial.begin()
            self._torch = trial

    def _compute(self, task: Task) -> Any:
        stale_modules.begin(task.path, self._notice_torch)
        function, arguments = unpack(task.packed)
        self._notice_torch()
        return pack_reply(run_form(function, task.form, arguments), task.carrier)

    def _attempt(self, task: Task) -> tuple[Report, Any]:
        try:
            try:
                self._process.arm(task.id, self)
                return Report.VALUE, self._compute(task)
            finally:
                self._process.disarm(task.id)
        except Cancelled:
            self._process.disarm(task.id)  # it may have come in the middle of the first
            return Report.CANCELLED, None
        except stale_modules.Stale:
            return Report.STALE, None
        except BaseException as error:
            return Report.ERROR, describe_error(error, task.carrier)

    def _run(self, task: Task) -> None:
        self._torch = None
        kind, contents = self._attempt(task)
        stale_modules.end()
        if self._torch and not self._torch.end():
            # Every task now sees the same error, whoever caused it.
            error = contents if kind == Report.ERROR else None
            self._process.report(Report.POISONED, task.id, error)
            flush()
            os._exit(1)
        if self._process.finish(task.id) and self._torch:
            self._torch.rest()
        self._process.report(kind, task.id, contents)

    def run(self) -> None:
        try:
            while True:
                self._run(self._process.tasks.get())
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)


class _Process:
    def __init__(self, reports: Queue) -> None:
        self.tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._reports = reports
        self._lock = threading.Lock()
        self._unfinished: set[int] = set()
        self._cancelled: set[int] = set()
        self._running: dict[int, _Slot] = {}
        self._slots = 0

    def report(self, kind: Report, task: int = 0, contents: Any = None) -> None:
        self._reports.put((kind.value, task, contents))

    def add(self, task: Task) -> None:
        self._unfinished.add(task.id)
        if len(self._unfinished) > self._slots:
            self._slots += 1
            _Slot(self)
        self.tasks.put(task)

    def arm(self, task: int, slot: _Slot) -> None:
        with self._lock:
            if task in self._cancelled:
                raise Cancelled
            self._running[task] = slot

    def disarm(self, task: int) -> None:
        with self._lock:
            self._running.pop(task, None)
            _raise_in(threading.current_thread(), None)

    def cancel(self, task: int) -> None:
        with self._lock:
            if task in self._unfinished:
                self._cancelled.add(task)
            if slot := self._running.pop(task, None):
                _raise_in(slot, Cancelled)

    def finish(self, task: int) -> bool:
        """Whether that was the last."""
        with self._lock:
            self._unfinished.discard(task)
            self._cancelled.discard(task)
            return not self._unfinished


def _initialize(settings: Settings) -> None:
    os.environ.update(TENSHM_RANK=str(settings.rank), TENSHM_WORKERS=str(settings.processes))
    line_buffer()
    stale_modules.install()
    for module in settings.preload:
        importlib.import_module(module)
    if settings.initializer:
        function, args = unpack(settings.initializer)
        function(*args)


def _serve(orders: Queue) -> None:
    settings = Settings(*orders.get())
    process = _Process(Queue.open(settings.reports))
    try:
        _initialize(settings)
    except BaseException as error:
        return process.report(Report.BROKEN, 0, describe_error(error, settings.reports))
    process.report(Report.READY)
    for kind, contents in orders:
        if kind == Order.RUN:
            process.add(Task(*contents))
        else:
            process.cancel(contents)


def main(orders: str) -> NoReturn:
    _core.Workers.supervise()
    with contextlib.suppress(EOFError, OSError):
        _serve(Queue.open(orders))
    leave_all()
    flush()
    os._exit(0)
