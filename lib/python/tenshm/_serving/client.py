"""Batching a Python function for any number of processes, and calling any server."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import errno
import functools
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from .. import _core
from .._data.arrays import Entry, to_entry, to_host
from .._data.dataset import Weights
from .._handle import check_identity, flags

# The dtype and the rank of one row of each input, by name.
Signature = dict[str, tuple[np.dtype[Any] | None, int | None]]

# Names carry a message's structure: a lone array, "#0", "#1"... for a tuple, else a dict's keys.
_POSITION = "#"
_ESCAPE = "="


class RemoteError(RuntimeError):
    """An exception in another process that could not be rebuilt in this one."""


class Answer(NamedTuple):
    output: Any
    version: int
    """The version of the weights that computed all of it, or 0 if the server has none."""


def _name_of_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"arrays are named by str, not by {key!r}")
    return _ESCAPE + key if key in _core.LONE_NAMES or key.startswith((_POSITION, _ESCAPE)) else key


def _flatten(message: Any) -> dict[str, Any]:
    if isinstance(message, tuple):
        named: Iterable[tuple[str, Any]] = ((f"{_POSITION}{i}", x) for i, x in enumerate(message))
    elif isinstance(message, Mapping):
        named = ((_name_of_key(key), value) for key, value in message.items())
    else:
        named = [("", message)]
    return {name: to_host(name, value) for name, value in named}


def _rebuild(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    if len(names) == 1 and names[0] in _core.LONE_NAMES:
        return arrays[0]
    if names and names[0].startswith(_POSITION):
        return arrays
    return {name.removeprefix(_ESCAPE): array for name, array in zip(names, arrays, strict=True)}


def _entries(arrays: Mapping[str, Any]) -> tuple[Entry, ...]:
    entries = tuple(to_entry(name, array) for name, array in arrays.items())
    for entry in entries:
        if entry.numpy_dtype or entry.ragged:
            dtype = arrays[entry.name].dtype
            raise TypeError(f"{_called(entry.name)} holds {dtype}, which a call cannot carry")
    return entries


def _called(name: str) -> str:
    return f"the array {name.removeprefix(_ESCAPE)!r}" if name else "the array"


def _describe_exception(error: BaseException) -> str:
    """One line: where to find the exception's class, where it was raised, and what it says."""
    kind = type(error)
    base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    line = f"{kind.__module__}.{kind.__name__} ({base.__name__}) at {place}: {error}"
    return line.encode(errors="replace").decode()


def _rebuild_exception(line: str) -> Exception:
    head, _, text = line.partition(": ")
    with contextlib.suppress(ValueError):
        qualified, base, _, place = head.split(" ", 3)
        module, _, name = qualified.rpartition(".")
        for kind in getattr(sys.modules.get(module), name, None), vars(builtins).get(base[1:-1]):
            with contextlib.suppress(Exception):
                if isinstance(kind, type) and issubclass(kind, Exception):
                    error = kind(text)
                    error.add_note(f"The server's function raised {name} at {place}.")
                    return error
    return RemoteError(line)


def _read_signature(description: str) -> Signature | None:
    """None for a server that has no example and takes batches alone."""
    if not description:
        return {}
    inputs = json.loads(description)["inputs"]
    return inputs and {
        name: (dtype and np.dtype(dtype), rank) for name, (dtype, rank) in inputs.items()
    }


def _write_signature(example: Mapping[str, Any] | None, **more: Any) -> str:
    inputs = example and {
        name: (row.dtype.str if isinstance(row, np.ndarray) else None, len(row.shape))
        for name, row in example.items()
    }
    return json.dumps({"inputs": inputs, **more})


def _conform(arrays: dict[str, Any], signature: Signature) -> tuple[dict[str, Any], bool]:
    """The arrays in the example's order and dtypes, and whether they are one row."""
    if arrays.keys() != signature.keys():
        given, wanted = (_rebuild(tuple(x), ("array",) * len(x)) for x in (arrays, signature))
        raise TypeError(f"the server takes {wanted}, not {given}".replace("'array'", "array"))
    conformed, extra_axes = {}, set()
    for name, (dtype, rank) in signature.items():
        array = arrays[name]
        extra_axes.add(len(array.shape) - (rank or 0))
        if dtype is not None and isinstance(array, np.ndarray) and array.dtype != dtype:
            array = _convert(name, array, dtype)
        conformed[name] = array
    if extra_axes not in ({0}, {1}):
        shapes = ", ".join(str(array.shape) for array in conformed.values())
        ranks = ", ".join(str(rank) for _, rank in signature.values())
        raise ValueError(
            f"got the shape {shapes}; give a row with {ranks} axes, or a batch of them"
        )
    return conformed, extra_axes == {0}


def _convert(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "fc" or np.array_equal(converted, array):
            return converted
    raise TypeError(
        f"{_called(name)} has {array.dtype} values that do not fit the server's {dtype}"
    )


class Client(_core.Caller):
    """Calls the server `name` from any process or thread, with no CUDA.

    A call brings an array, or a tuple or a dict of arrays: one row like the server's example, or a
    batch of them. The answer has the same form, and is the caller's own.
    """

    _only_id: int | None = None  # if set, no later server of the same name will do

    def __init__(self, name: str, timeout: float | None = 0) -> None:
        """Connect, waiting up to `timeout` seconds (None: for ever) for the server to appear."""
        self.name, self.id, self.closed = name, 0, False
        # A connection carries one call at a time, and returns to the list that it came from.
        self._idle: list[_core.Connection] = []
        self._idle = [self._connect(timeout)]

    def _connect(self, timeout: float | None) -> _core.Connection:
        if self.closed:
            raise ValueError(f"the client of {self.name!r} is closed; make another")
        connection = _core.Connection.open(self.name, timeout)
        if self._only_id is not None:
            check_identity(self.name, connection.id, self._only_id)
        if connection.id != self.id:  # the others lead to a server that has been replaced
            self._drop_connections()
        self.id = connection.id
        self._signature = _read_signature(connection.description())
        dtype, rank = (self._signature or {}).get("", (None, None))
        if dtype is not None:
            connection.take_lone(np.empty((0,) * (rank or 0), dtype), False)
        elif self._signature == {}:
            connection.take_lone(np.empty(0), True)
        return connection

    def _request(self, inputs: Any) -> tuple[tuple[Any, ...], bool]:
        arrays, one_row = _flatten(inputs), False
        if self._signature:
            arrays, one_row = _conform(arrays, self._signature)
        elif self._signature is not None:
            # The dense engine, like any server in C, has no example. A vector is a row to it.
            one_row = all(len(array.shape) == 1 for array in arrays.values())
        return _entries(arrays), one_row

    def _drop_connections(self) -> None:
        """Those that carry a call go when it ends."""
        self._idle.clear()
        self._idle = []

    # _core.Caller, which makes the commonest call itself, uses the next three.

    def _translate(self, error: BaseException) -> BaseException:
        if isinstance(error, _core.PeerDied):
            self._drop_connections()
        elif isinstance(error, OSError) and error.errno == errno.ECANCELED:
            return _rebuild_exception(error.strerror or "")
        return error

    def _assemble(self, answer: Any) -> Any:
        return _rebuild(*answer) if type(answer) is tuple else answer

    def _call_in_python(self, inputs: Any, timeout: float | None) -> tuple[Any, int]:
        idle = self._idle
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connect(0)
        try:
            answer, version = connection.call(*self._request(inputs), timeout)
        except OSError as error:
            raise self._translate(error) from None
        finally:
            idle.append(connection)  # last, so that no thread takes one whose server has died
            del connection, idle  # so that the traceback does not keep a dead server's memory
        return self._assemble(answer), version

    def call(self, inputs: Any, *, timeout: float | None = None) -> Answer:
        """The output, and the version of the weights that computed it."""
        return Answer(*self._call(inputs, timeout))

    def stats(self) -> dict[str, int]:
        """The server's requests, failures, rows and batches so far, its version and its clients."""
        return _core.Server.stats(self.name)

    def close(self) -> None:
        self.closed = True
        self._drop_connections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reconnect, (self.name, self.id)

    def __repr__(self) -> str:
        return f"<tenshm.{type(self).__name__} {self.name!r}{', closed' * self.closed}>"


def _reconnect(name: str, identity: int) -> Client:
    client = Client(name)
    check_identity(name, client.id, identity)
    return client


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
                self._weights._take_from_server()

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
    """What the engine calls: the outputs, or the text of an exception."""
    try:
        return _entries(_flatten(function(_rebuild(names, arrays))))
    except BaseException as error:
        return _describe_exception(error)


def _try_example(function: Callable[[Any], Any], example: dict[str, Any]) -> None:
    """Warm the function up, and let it fail here and not in a worker."""
    if all(isinstance(row, np.ndarray) for row in example.values()):
        batch = tuple(row[np.newaxis].copy() for row in example.values())
        for name, output in _flatten(function(_rebuild(tuple(example), batch))).items():
            if output.shape[:1] != (1,):
                raise ValueError(
                    f"for a batch of one row, the function gave {_called(name)} the shape "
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
    rows = None if example is None else _flatten(example)
    if rows is not None:
        _entries(rows)
        _try_example(function, rows)
    with contextlib.ExitStack() as undo:
        if weights is not None:
            weights._hand_to_server()
            undo.callback(weights._take_from_server)
        server = _core.Server.create(
            name,
            compute,
            weights,
            max_rows or 0,
            batch,
            flags(False, replace),
            _write_signature(rows),
        )
        undo.pop_all()
    return Server(server, weights)
