"""The servers and the other processes that run beside a case's callers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from harness.workers import FORK

import tenshm

SECONDS_TO_CONNECT = 30


@contextlib.contextmanager
def running(function: Callable[..., object], *arguments: Any) -> Iterator[int]:
    """Run `function` in a forked process until the block ends, and give its id."""
    process = FORK.Process(target=function, args=arguments, daemon=True)
    process.start()
    assert process.pid
    try:
        yield process.pid
    finally:
        process.kill()
        process.join()


def serve(name: str, function: Callable[[Any], Any], example: Any, **options: Any) -> None:
    """Serve until another server takes the name."""
    with tenshm.serve(name, function, example=example, replace=True, **options) as server:
        server.wait()
