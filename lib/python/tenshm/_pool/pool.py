"""tenshm.Pool: checks the arguments, and starts a process pool or a threaded one."""

from __future__ import annotations

import importlib
import multiprocessing
import operator
import os
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from . import protocol
from .base import BasePool
from .dispatch import Dispatcher
from .results import Future, Job

if TYPE_CHECKING:
    from .threaded import PoolLink

T = TypeVar("T")

# Imported once for all workers, if this process has imported them. None starts CUDA on import.
_HEAVY_MODULES = (
    "torch", "torchvision", "torchaudio", "transformers", "jax", "tensorflow", "scipy", "pandas",
    "pyarrow", "sklearn", "PIL.Image", "cv2", "gymnasium",
)  # fmt: skip


class Pool(BasePool):
    """Worker processes with multiprocessing.Pool's methods, and submit().

    The workers are forked from a fresh interpreter that has imported `preload`, by default the
    heavy packages that this process has imported. So they share those, and may start at any time,
    even after this process has used CUDA. `seed` fixes each worker's random streams.

    With `threads` or a `name` it is a ThreadedPool, which runs that many tasks in each process.
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if options.get("threads") is None and options.get("name") is None:
            return super().__new__(cls)
        return importlib.import_module("tenshm._pool.threaded").ThreadedPool(*args, **options)

    @staticmethod
    def open(name: str, timeout: float | None = 0) -> PoolLink:
        """Reach the pool `name` of another program, waiting up to `timeout` seconds for it."""
        link: PoolLink = importlib.import_module("tenshm._pool.threaded").PoolLink(name, timeout)
        return link

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        *,
        seed: int | None = None,
        preload: Iterable[str] | None = None,
        threads: int | None = None,
        name: str | None = None,
    ) -> None:
        processes = len(os.sched_getaffinity(0)) if processes is None else processes
        if processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (
            not isinstance(maxtasksperchild, int) or maxtasksperchild < 1
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if seed is not None and (seed := operator.index(seed)) < 0:
            raise ValueError("seed must not be negative")
        if preload is None:
            preload = [module for module in _HEAVY_MODULES if sys.modules.get(module)]

        self._processes = processes
        self._dispatcher = dispatcher = Dispatcher(processes)
        if initializer is not None:
            self._initargs = tuple(initargs)  # a lock among them lasts only while it is held here
            dispatcher.blobs[None] = dispatcher.code_sender.store((initializer, self._initargs))
        dispatcher.shared_dict[protocol.SETTINGS] = protocol.Settings(
            tasks=dispatcher.tasks.name,
            replies=dispatcher.replies.name,
            workers=processes,
            initializer=None if initializer is None else dispatcher.blobs[None].key,
            max_tasks=maxtasksperchild,
            entropy=secrets.randbits(128) if seed is None else seed,
            preload=list(preload),
            argv=sys.argv,
            package=getattr(sys.modules["__main__"], "__package__", None),
            authkey=bytes(multiprocessing.current_process().authkey),
        )
        dispatcher.start()
        weakref.finalize(self, dispatcher.terminate)

    def _check_running(self) -> None:
        if self._dispatcher.closing:
            raise ValueError("Pool not running")
        if self._dispatcher.pid != os.getpid():
            raise ValueError("a Pool can be used only by the process that made it")

    def _start(self, job: Job, func: Callable[..., Any], form: int, chunks: Iterable[Any]) -> None:
        self._check_running()
        self._dispatcher.submit(job, func, form, chunks)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run fn(*args, **kwargs) in a worker."""
        future: Future[T] = Future(self, self._dispatcher)
        self._start(future, fn, protocol.CALL | protocol.CANCELLABLE, ((args, kwargs),))
        return future

    def close(self) -> None:
        """Take no more work. The workers leave when all is done."""
        self._dispatcher.close()

    def terminate(self) -> None:
        """Stop the workers now. What was not done raises CancelledError."""
        self._dispatcher.terminate()

    def join(self) -> None:
        if not self._dispatcher.closing:
            raise ValueError("Pool is still running")
        self._dispatcher.join()
