"""serve(): running a Python function on batches of requests from any number of processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._data.arrays import Entry
from .._data.weights import Weights
from .._handle import flags
from . import errors, message, signature
from .client import Client


class Server(Client):
    """What serve() gives. It can be called like a Client, and is one when sent to a worker."""

    def __init__(self, server: _core.Server, weights: Weights | None) -> None:
        self.name, self.id, self.closed, self._idle = server.name, server.id, False, []
        self._server = server
        self._weights = weights
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tenshm-server", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def _run(self) -> None:
        try:
            self._server.run()
        finally:
            self._server.close()
            if self._weights is not None:
                self._weights._detach_server()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until another thread closes the server, or for Ctrl-C."""
        self._thread.join(timeout)

    def close(self) -> None:
        """Finish the running batch and stop. In a forked child, only let go of the handle."""
        super().close()
        atexit.unregister(self.close)
        if self._pid == os.getpid() and not self._server.closed:
            self._server.stop()
            if self._thread is not threading.current_thread():
                self._thread.join()


def _compute(
    function: Callable[[Any], Any], names: tuple[str, ...], arrays: tuple[Any, ...]
) -> tuple[Entry, ...] | str:
    """The engine calls this for each batch. It gives the outputs, or describes an exception."""
    try:
        return message.to_entries(message.flatten(function(message.rebuild(names, arrays))))
    except BaseException as error:
        return errors.describe(error)


def _try_example(function: Callable[[Any], Any], example: dict[str, Any]) -> None:
    """Call the function once, to warm it up, and so that it fails here and not in a worker."""
    if all(isinstance(row, np.ndarray) for row in example.values()):
        batch = tuple(row[np.newaxis].copy() for row in example.values())
        result = function(message.rebuild(tuple(example), batch))
        for name, output in message.flatten(result).items():
            if output.shape[:1] != (1,):
                array = message.describe_array(name)
                raise ValueError(
                    f"for a batch of one row, the function gave {array} the shape "
                    f"{output.shape}; every output needs a row for each input row"
                )


def serve(
    name: str | None,
    function: Callable[[Any], Any],
    *,
    example: Any = None,
    weights: Weights | None = None,
    max_rows: int | None = None,
    batch: bool = True,
    replace: bool = False,
) -> Server:
    """Run `function` on a thread of this process, for clients in any process.

    The function gets a batch in the form that clients send: a NumPy array, or a tuple or a dict of
    them. It gives any framework's arrays, in any of those forms, with a row for each row it got.

    `example` is one row. With it clients may send single rows, and get the example's dtypes;
    without it they send batches. `weights` is refreshed between batches, so that the function's
    views of it show one whole version. `max_rows` limits the size of a batch, and
    `batch=False` runs each request alone, for a function whose rows affect each other.
    """
    if max_rows is not None and max_rows < 1:
        raise ValueError("max_rows must be at least 1")

    compute = functools.partial(_compute, function)
    rows = None if example is None else message.flatten(example)
    if rows is not None:
        message.to_entries(rows)  # refuses a dtype that a call cannot carry
        _try_example(function, rows)
    with contextlib.ExitStack() as undo:
        if weights is not None:
            weights._attach_server()
            undo.callback(weights._detach_server)
        server = _core.Server.create(
            name,
            compute,
            weights,
            max_rows or 0,
            batch,
            flags(False, replace),
            signature.write(rows),
        )
        undo.pop_all()
    return Server(server, weights)
