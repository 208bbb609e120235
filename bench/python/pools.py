"""Pools with a worker for each core, up to 4, once they have started."""

import collections
import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from typing import Any

import harness
import numpy as np
from trials import FORK, Trials

import tenshm

WORKERS = min(4, len(os.sched_getaffinity(0)))
MEGABYTE = np.ones(1 << 18, np.float32)


@dataclasses.dataclass
class Config:
    rate: float
    layers: int

    def scale(self, x: int) -> float:
        return self.rate * x


def tiny(x: int) -> int:
    return x + 1


def add(x: int, y: int) -> int:
    return x + y


def layers_of(config: Config) -> int:
    return config.layers


def same(item: Any) -> Any:
    return item


def large(_: int) -> Any:
    return MEGABYTE


def map_all(function: Any, items: Sequence[Any], chunk: int, pool: Any) -> int:
    return len(list(pool.map(function, items, chunksize=chunk)))


def stream(function: Any, items: Sequence[Any], pool: Any) -> int:
    """Each result is dropped as the next one comes."""
    results = (pool.map if isinstance(pool, Executor) else pool.imap)(function, items)
    collections.deque(results, maxlen=0)
    return len(items)


def one_by_one(function: Any, items: Sequence[Any], pool: Any) -> int:
    if isinstance(pool, Executor):
        return submit_all(function, items, pool)
    return len([result.get() for result in [pool.apply_async(function, (x,)) for x in items]])


def submit_all(function: Any, items: Sequence[Any], pool: Any) -> int:
    if not hasattr(pool, "submit"):
        return one_by_one(function, items, pool)
    return len([future.result() for future in [pool.submit(function, x) for x in items]])


def round_trips(count: int, pool: Any) -> int:
    return sum(one_by_one(tiny, (0,), pool) for _ in range(count))


CONFIGS = [Config(0.1, i) for i in range(1000)]
SCENARIOS: dict[str, Callable[[Any], int]] = {
    "pool map, tiny, chunks of 1": partial(map_all, tiny, range(2000), 1),
    "pool map, tiny, chunks of 16": partial(map_all, tiny, range(32_000), 16),
    "pool imap, tiny": partial(stream, tiny, range(2000)),
    "pool apply_async, tiny": partial(one_by_one, tiny, range(1000)),
    "pool submit, tiny": partial(submit_all, tiny, range(1000)),
    "pool round trip, tiny": partial(round_trips, 100),
    "pool map, dataclass": partial(map_all, layers_of, CONFIGS, 1),
    "pool map, dataclass both ways": partial(map_all, same, CONFIGS, 1),
    "pool apply_async, dataclass": partial(one_by_one, layers_of, CONFIGS),
    "pool apply_async, partial": partial(one_by_one, partial(add, 1), range(1000)),
    "pool apply_async, method": partial(one_by_one, CONFIGS[0].scale, range(1000)),
    "pool map, 32 x 1 MB results": partial(map_all, large, range(32), 1),
    "pool map, 500 x 1 MB results": partial(map_all, large, range(500), 1),
    "pool imap, 1 MB results": partial(stream, large, range(250)),
}
SIZES = {"16 B": 16, "1 KB": 1 << 10, "16 KB": 16 << 10, "128 KB": 128 << 10, "1 MB": 1 << 20}
POOLS: dict[str, Callable[..., Any]] = {
    "tenshm.Pool": tenshm.Pool,
    "tenshm.Pool, spawn": partial(tenshm.Pool, preload=[__name__]),  # which the others inherit
    "multiprocessing.Pool": FORK.Pool,
    "ProcessPoolExecutor": partial(ProcessPoolExecutor, mp_context=FORK),
}


def measure(trials: Trials, subject: str, workers: int, step: Callable[[Any], int]) -> float:
    with POOLS[subject](workers) as pool:
        return trials.rate(lambda: step(pool))


def time_to_start(subject: str, workers: int) -> float:
    """Until every worker has started and the pool has ended again."""
    start = harness.now()
    arrivals = tenshm.Queue.create()
    with POOLS[subject](workers, initializer=arrivals.put, initargs=(None,)) as pool:
        one_by_one(tiny, (0,), pool)  # an executor starts no worker before its first task
        for _ in range(workers):
            arrivals.get()
    return 1000 * (harness.now() - start)


def run(trials: Trials) -> None:
    def compare(scenario: str, workers: int, step: Callable[[Any], int]) -> None:
        measures = {x: partial(measure, trials, x, workers, step) for x in POOLS}
        trials.compare(scenario, "tasks/s", measures)

    for scenario, step in SCENARIOS.items():
        compare(scenario, WORKERS, step)
    for name in SIZES if trials.long else ["1 MB"]:
        items = [bytes(SIZES[name])] * min(2000, (32 << 20) // SIZES[name])
        compare(f"pool imap, {name} both ways", WORKERS, partial(stream, same, items))
    for workers in (100, 1000) if trials.long else (100,):
        compare(f"pool of {workers}, map, tiny", workers, partial(map_all, tiny, range(2000), 1))
        starts = {x: partial(time_to_start, x, workers) for x in POOLS}
        trials.compare(f"start and end {workers} workers", "ms", starts)
