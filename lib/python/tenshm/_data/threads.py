"""Spreading copies and decoding over the cores."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 16


def map_in_threads(function: Callable[[T], R], items: Iterable[T], least: int = 2) -> Iterator[R]:
    """Like Executor.map(), but it takes few items ahead. Fewer than `least` get no threads."""
    rest = iter(items)
    first = list(itertools.islice(rest, least))
    if len(first) < least:
        yield from map(function, first)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    width = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    running: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(width, "tenshm") as executor:
        for item in itertools.chain(first, rest):
            running.append(executor.submit(function, item))
            if len(running) > width:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
