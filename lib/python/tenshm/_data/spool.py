"""Holding data whose size is known only once all of it has been read, outside private memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from .arrays import Array

IN_MEMORY_BYTES = 32 << 20


def _folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # Unlike /tmp, this is seldom in memory.


def temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=_folder())


@contextlib.contextmanager
def explaining_no_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot hold the data in {_folder()} ({error}); set TMPDIR to a folder with room"
        raise OSError(error.errno, message) from None


class Spool:
    """Bytes that are appended piece by piece. Past a few megabytes they go to a temporary file."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[Array] = []
        self._file: IO[bytes] | None = None

    def write(self, piece: Any) -> None:
        """Append a buffer of bytes, which must not change afterwards."""
        self._pieces.append(np.frombuffer(piece, np.uint8))
        self.size += self._pieces[-1].size
        if self.size <= IN_MEMORY_BYTES:
            return
        with explaining_no_room():
            if self._file is None:
                self._file = temporary_file()
                weakref.finalize(self, self._file.close)
            self._file.writelines(piece.data for piece in self._pieces)
            self._file.flush()
        self._pieces.clear()

    def read(self) -> list[Array]:
        """Give all the bytes, in pieces."""
        if self._file is None:
            return self._pieces
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return [np.frombuffer(mmap.mmap(self._file.fileno(), 0, flags, mmap.PROT_READ), np.uint8)]
