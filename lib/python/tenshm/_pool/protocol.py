"""The messages and settings that pass between a process pool and its workers.

A queue carries tasks: (id, the key of the function's blob, form, arguments).
A ring carries replies: (id, kind, contents).
A shared dict has the settings, the blobs (pickled code and globals), and the state of each task
that has a Future.
"""

from typing import Any, NamedTuple

# The form of a task's arguments, to which the flags may be added.
CALL = 0  # (args, kwargs)
MAP = 1  # a list of single arguments
STARMAP = 2  # a list of argument lists
PACKED = 4
CANCELLABLE = 8

# The kind of a reply.
VALUE = 0
PACKED_VALUE = 1
ERROR = 2  # (the packed exception or None, its summary, its traceback)
SKIPPED = 3  # the task had been cancelled
WANTED = 4  # (a name in __main__ or a file descriptor, the key in the shared dict for the answer)
BROKEN = 5  # as ERROR, from the initializer

# The state of a task is one of these, or the pid of the worker that runs it.
NOT_RUNNING = 0
CANCELLED = -1

SETTINGS = "settings"
MAX_DEATHS = 3


class Settings(NamedTuple):
    tasks: str
    replies: str
    workers: int
    initializer: str | None  # the key of a blob with the function and its arguments
    max_tasks: int | None
    entropy: int
    preload: list[str]
    argv: list[str]
    package: Any
    authkey: bytes
