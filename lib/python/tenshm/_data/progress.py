"""Showing on stderr how far a long build has come."""

from __future__ import annotations

import sys
import time
from typing import Self

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


class Progress:
    """A terminal gets one line that is redrawn. A log gets a line whenever the wait doubles."""

    def __init__(self, action: str, *, only_on_terminal: bool = False) -> None:
        self._action, self._only_on_terminal = action, only_on_terminal
        self._start = time.monotonic()
        self._next = _QUIET_SECONDS
        self._is_drawn = False

    def show(self, done: int, total: int) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed < self._next or done >= total or sys.stderr is None:
            return
        line = f"tenshm: {self._action}: {done / total:.0%} after {elapsed:.0f} s"
        if sys.stderr.isatty():
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
            self._next, self._is_drawn = elapsed + _REDRAW_SECONDS, True
        elif not self._only_on_terminal:
            print(line, file=sys.stderr, flush=True)
            self._next = 2 * elapsed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
