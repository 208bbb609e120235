"""A process pool's fork server, which imports what the workers share, and the workers' loop."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import itertools
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.random

from .. import _core
from .._channels.channel import Queue, Ring, leave_all
from .._channels.dict import Dict
from .._channels.pickling import unpack
from . import protocol, receive_code
from .protocol import CALL, CANCELLABLE, CANCELLED, MAP, NOT_RUNNING, PACKED, STARMAP, VALUE
from .replies import describe_error, pack_reply


class _TorchSeeder:
    """An import hook that seeds torch in a worker that is the first to import it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name != "torch":
            return None
        found = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, found), None)
        if spec and spec.origin and spec.origin.endswith(".py"):
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: (run(torch), torch.manual_seed(self._seed))
        return spec


def _seed(entropy: int, rank: int, generation: int) -> None:
    sequence = np.random.SeedSequence(entropy, spawn_key=(rank, generation))
    for_python, for_numpy, for_torch = sequence.generate_state(12).reshape(3, 4)
    random.seed(for_python.tobytes())
    np.random.seed(for_numpy)
    torch_seed = int(for_torch.view(np.uint64)[0])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(torch_seed)
    else:
        sys.meta_path.insert(0, _TorchSeeder(torch_seed))


def run_form(function: Callable[..., Any], form: int, arguments: Any) -> Any:
    if form == CALL:
        return function(*arguments[0], **arguments[1])
    if form == MAP:
        return [function(item) for item in arguments]
    return [function(*item) for item in arguments]


def line_buffer() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a worker may be killed at any time


class _Worker:
    def __init__(self, shared_dict: Dict, settings: protocol.Settings) -> None:
        self._shared_dict = shared_dict
        self._settings = settings
        self._tasks = Queue.open(settings.tasks)
        self._replies = Ring.open(settings.replies)
        self._function = functools.lru_cache(maxsize=16)(receive_code.load_blob)
        receive_code.connect(shared_dict, self._replies)

    def _report(self, task: int, kind: int, error: BaseException) -> None:
        self._replies.put((task, kind, describe_error(error, self._replies.name)))

    def initialize(self, rank: int) -> bool:
        os.environ.update(TENSHM_RANK=str(rank), TENSHM_WORKERS=str(self._settings.workers))
        multiprocessing.current_process().name = f"PoolWorker-{rank}"
        _seed(self._settings.entropy, rank, self._shared_dict.add(("workers", rank)))
        if self._settings.initializer is None:
            return True
        try:
            if self._shared_dict.add(("unfinished starts", rank)) > protocol.MAX_DEATHS:
                raise ChildProcessError(f"{protocol.MAX_DEATHS} workers died in the initializer")
            function, args = receive_code.load_blob(self._settings.initializer)
            function(*args)
        except BaseException as error:
            self._report(0, protocol.BROKEN, error)
            return False
        self._shared_dict["unfinished starts", rank] = 0
        return True

    def _mark(self, task: int, state: int) -> bool:
        """Record a task's state, unless it has been cancelled."""
        while True:
            old, version = self._shared_dict._read(task, NOT_RUNNING)
            if old == CANCELLED or self._shared_dict._swap(task, state, version):
                return bool(old != CANCELLED)

    def _compute(self, key: str, form: int, arguments: Any) -> Any:
        function: Callable[..., Any] = self._function(key)
        if form & PACKED:
            arguments = unpack(arguments)
        return run_form(function, form & (MAP | STARMAP), arguments)

    def _compute_cancellable(self, task: int, key: str, form: int, arguments: Any) -> Any:
        try:
            return self._compute(key, form, arguments)
        finally:
            while not self._mark(task, NOT_RUNNING):
                signal.pause()  # this worker is about to be killed, so it takes no more

    def _run(self, task: int, key: str, form: int, arguments: Any) -> None:
        try:
            if not form & CANCELLABLE:
                value = self._compute(key, form, arguments)
            elif self._mark(task, os.getpid()):
                value = self._compute_cancellable(task, key, form, arguments)
            else:
                return self._replies.put((task, protocol.SKIPPED, None))
            if self._replies._put_plain((task, VALUE, value)) is None:
                self._replies.put(
                    (task, protocol.PACKED_VALUE, pack_reply(value, self._replies.name))
                )
        except BaseException as error:
            self._report(task, protocol.ERROR, error)

    def work(self) -> None:
        tasks, run, limit = self._tasks, self._run, self._settings.max_tasks
        for _ in range(limit) if limit else itertools.repeat(0):
            run(*tasks.get())
            tasks.task_done()


def _prepare(settings: protocol.Settings) -> None:
    sys.argv[:] = settings.argv
    vars(sys.modules["__main__"])["__package__"] = settings.package
    multiprocessing.current_process().authkey = settings.authkey
    line_buffer()
    for module in settings.preload:
        importlib.import_module(module)


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def main(dict_name: str) -> NoReturn:
    gc.disable()  # what it freed would leave holes, which each worker would fill in its own copy
    shared_dict = Dict.open(dict_name)
    settings = shared_dict[protocol.SETTINGS]
    _prepare(settings)
    worker = _Worker(shared_dict, settings)
    flush()
    gc.freeze()

    rank = _core.Workers.supervise()
    gc.enable()
    with contextlib.suppress(EOFError, BrokenPipeError, _core.PeerDied):
        if worker.initialize(rank):
            worker.work()
    leave_all()
    flush()
    os._exit(0)
