"""What a process pays: memory for shared data and for torch, and time to import."""

import dataclasses
import functools
import gc
import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
from trials import FORK, SPAWN, Trials, installed

import tenshm

TORCH_WORKERS = 100
SPAWNED_TORCH_WORKERS = 4  # a hundred would not fit in memory


def read_all(data: Any, pipe: Any) -> None:
    if data is not None:
        values = data["x"]
        assert values.sum() if isinstance(values, np.ndarray) else sum(map(len, values))
    pipe.send(harness.private_bytes(os.getpid()))


def private_bytes_of_reader(data: Any) -> int:
    here, there = SPAWN.Pipe()
    worker = SPAWN.Process(target=read_all, args=(data, there))
    worker.start()
    size: int = here.recv()
    worker.join()
    return size


def extra_memory(make: Callable[[], Any], share: bool) -> float:
    data: Any = {"x": make()}
    if share:
        data = tenshm.Dataset.create(None, data)
        # Linux calls a shared page private while only one process has touched it.
        assert data["x"].sum() if isinstance(data["x"], np.ndarray) else all(data["x"])
    return (private_bytes_of_reader(data) - private_bytes_of_reader(None)) / harness.MIB


def use_torch(arrived: Any, workers: int) -> int:
    torch = importlib.import_module("torch")
    torch.nn.Linear(64, 64)(torch.rand(8, 64)).sum().item()
    return meet(arrived, workers)


def torch_worker_pss(new_pool: Callable[[int], Any], workers: int) -> float:
    importlib.import_module("torch")
    with tenshm.Dict.create() as arrived, new_pool(workers) as pool:
        pids = pool.starmap(use_torch, [(arrived, workers)] * workers, 1)
        return sum(map(harness.pss, pids)) / workers / harness.MIB


def meet(arrived: Any, workers: int) -> int:
    if arrived.add("workers") == workers:
        arrived["all"] = True
    arrived.wait("all")
    return os.getpid()


def collect_and_meet(arrived: Any, workers: int) -> int:
    gc.collect()  # as any worker does sooner or later
    return meet(arrived, workers)


def worker_memory_beside_data(new_pool: Callable[[int], Any]) -> float:
    held = np.ones(100_000_000, np.float32), [f"images/train/{i:08}.jpg" for i in range(1_000_000)]
    with tenshm.Dict.create() as arrived, new_pool(4) as pool:
        pids = pool.starmap(collect_and_meet, [(arrived, 4)] * 4, 1)
        size = sum(map(harness.private_bytes, pids)) / 4 / harness.MIB
    del held
    return size


def import_time(statement: str) -> float:
    code = f"import time, numpy; t = time.monotonic(); {statement}; print(time.monotonic() - t)"
    # An installed package has its bytecode, so the first round may write it.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    return 1000 * float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def run(trials: Trials) -> None:
    statements = [
        "import tenshm",
        "from tenshm import Dataset",
        "from tenshm import Manager",
        "from tenshm import Client",
    ]
    dataclasses.replace(trials, rounds=3 * trials.rounds).compare(
        "import, after NumPy", "ms", {x: functools.partial(import_time, x) for x in statements}
    )

    once = dataclasses.replace(trials, rounds=1)
    makers: dict[str, Callable[[], Any]] = {
        "400 MB array": lambda: np.ones(100_000_000, np.float32),
        "2M strings": lambda: [f"images/train/{i:08}.jpg" for i in range(2_000_000)],
    }
    for name, make in makers.items():
        once.compare(
            f"spawned reader, {name}",
            "MiB private, more than an idle one",
            {
                "tenshm.Dataset": functools.partial(extra_memory, make, True),
                "as an argument": functools.partial(extra_memory, make, False),
            },
        )

    forms: dict[str, Callable[[int], Any]] = {
        "tenshm.Pool": tenshm.Pool,
        "tenshm.Pool, spawn": functools.partial(tenshm.Pool, start="spawn"),
        "multiprocessing.Pool": FORK.Pool,
    }
    once.compare(
        "worker beside 400 MB and 1M strings",
        "MiB private",
        {name: functools.partial(worker_memory_beside_data, x) for name, x in forms.items()},
    )

    if installed("torch"):
        pools: dict[str, tuple[Callable[[int], Any], int]] = {
            "tenshm.Pool": (tenshm.Pool, TORCH_WORKERS),
            "tenshm.Pool, spawn": (functools.partial(tenshm.Pool, start="spawn"), TORCH_WORKERS),
            "spawned Pool": (SPAWN.Pool, SPAWNED_TORCH_WORKERS),
        }
        once.compare(
            "worker that uses torch",
            "MiB PSS",
            {
                f"{name} ({count})": functools.partial(torch_worker_pss, new_pool, count)
                for name, (new_pool, count) in pools.items()
            },
        )
