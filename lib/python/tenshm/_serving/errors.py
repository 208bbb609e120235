"""How an exception in a server's function reaches the caller.

The library carries only a line of text with a failure, so the exception is not pickled. The line
names its class, and the client raises that class if it has it, or else the nearest builtin one.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
import traceback

from .._exceptions import RemoteError


def describe(error: BaseException) -> str:
    """Give one line with the exception's class, its builtin base, its place and its message."""
    kind = type(error)
    base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    line = f"{kind.__module__}.{kind.__name__} ({base.__name__}) at {place}: {error}"
    return line.encode(errors="replace").decode()


def rebuild(line: str) -> Exception:
    """Make an exception from a line that describe() gave."""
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
