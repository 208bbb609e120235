"""Client: calling any server, whether its engine is in Python or in C."""

from __future__ import annotations

import errno
from typing import Any, NamedTuple, Self

import numpy as np

from .. import _core
from .._handle import check_identity
from . import errors, message, signature


class Answer(NamedTuple):
    output: Any
    version: int
    """The version of the weights that computed all of it, or 0 if the server has none."""


class Client(_core.Caller):
    """Calls the server `name` from any process or thread, with no CUDA.

    A call brings an array, or a tuple or a dict of arrays: one row like the server's example, or a
    batch of them. The answer has the same form, and is the caller's own.
    """

    _only_id: int | None = None  # if set, the client refuses a later server of the same name

    def __init__(self, name: str, timeout: float | None = 0) -> None:
        """Connect, waiting up to `timeout` seconds (None: for ever) for the server to appear."""
        self.name, self.id, self.closed = name, 0, False
        # A connection carries one call at a time. A call takes one from this list, and puts it back
        # in the same list object, even if _drop_connections() has replaced the list meanwhile.
        self._idle: list[_core.Connection] = []
        self._idle = [self._connect(timeout)]

    def _connect(self, timeout: float | None) -> _core.Connection:
        if self.closed:
            raise ValueError(f"the client of {self.name!r} is closed; make another")
        connection = _core.Connection.open(self.name, timeout)
        if self._only_id is not None:
            check_identity(self.name, connection.id, self._only_id)
        if connection.id != self.id:  # the other connections lead to a server that was replaced
            self._drop_connections()
        self.id = connection.id
        self._signature = signature.read(connection.description())
        dtype, rank = (self._signature or {}).get("", (None, None))
        if dtype is not None:
            connection.take_lone(np.empty((0,) * (rank or 0), dtype), False)
        elif self._signature == {}:
            connection.take_lone(np.empty(0), True)
        return connection

    def _prepare_request(self, inputs: Any) -> tuple[tuple[Any, ...], bool]:
        """Give the entries to send, and whether they are one row and so need a batch axis."""
        arrays, one_row = message.flatten(inputs), False
        if self._signature:
            arrays, one_row = signature.conform(arrays, self._signature)
        elif self._signature is not None:
            # A server in C, such as the dense engine, has no example, so a vector is one row.
            one_row = all(len(array.shape) == 1 for array in arrays.values())
        return message.to_entries(arrays), one_row

    def _drop_connections(self) -> None:
        """Close the idle connections. One that carries a call closes when the call ends."""
        self._idle.clear()
        self._idle = []

    # _core.Caller defines __call__() and _call(), and makes a call with a lone array itself. It
    # uses the next three methods for errors, for answers with several arrays, and for other calls.

    def _translate(self, error: BaseException) -> BaseException:
        if isinstance(error, _core.PeerDied):
            self._drop_connections()
        elif isinstance(error, OSError) and error.errno == errno.ECANCELED:
            return errors.rebuild(error.strerror or "")
        return error

    def _assemble(self, answer: Any) -> Any:
        return message.rebuild(*answer) if type(answer) is tuple else answer

    def _call_in_python(self, inputs: Any, timeout: float | None) -> tuple[Any, int]:
        idle = self._idle
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connect(0)
        try:
            answer, version = connection.call(*self._prepare_request(inputs), timeout)
        except OSError as error:
            raise self._translate(error) from None
        finally:
            # This follows _translate(), so that no thread takes a connection to a dead server.
            idle.append(connection)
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
