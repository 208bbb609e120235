"""One way to start Python workers, through multiprocessing or tenshm.Pool, timed as C's are."""

import argparse
import errno
import importlib
import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import harness
import numpy as np

DATA_WAYS = (
    "fork, inherited",
    "fork, attached",
    "spawn, copied",
    "spawn, attached",
    "fork server, copied",
    "fork server, attached",
    "Pool fork, inherited",
    "Pool fork, attached",
    "Pool spawn, attached",
)
GPU_WAYS = ("spawn, a context each", "spawn, served", "fork, served")

WIDTH = 1000
FIRST_WORDS, FIRST_STRINGS = 1 << 17, 4096
MOST_BYTES_READ = 16_000_000_000
MAX_ROUNDS, ROUNDS_SECONDS, CALL_SECONDS, TIMEOUT_SECONDS = 15, 0.3, 0.3, 120
# Upper estimates, to tell what would fit.
STRING_BYTES, INTERPRETER_BYTES, CONTEXT_BYTES = 100, 30 << 20, 1 << 30

ROW = np.eye(1, WIDTH, dtype=np.float32)[0]
OUTPUT = 0.75  # Of the model, whose weights are 0.5 and whose biases are 0.25.
KEPT: list[Any] = []


def tenshm() -> Any:
    """Imported late, so that the workers that do without it never pay for it."""
    return importlib.import_module("tenshm")


def make_model() -> Any:
    torch = importlib.import_module("torch")
    model = torch.nn.Linear(WIDTH, WIDTH, device="cuda").requires_grad_(False)
    model.weight.fill_(0.5)
    model.bias.fill_(0.25)
    return model


def in_own_context() -> Callable[[Any], Any]:
    model, torch = make_model(), importlib.import_module("torch")
    return lambda x: model(torch.from_numpy(x).cuda()).cpu().numpy()


def checksum(data: Any, count: int) -> int:
    if isinstance(data, np.ndarray):
        return int(data[:count].sum())
    return sum(map(len, data if count >= len(data) else data[:count]))


def first_checksum(data: Any) -> int:
    return checksum(data, FIRST_WORDS if isinstance(data, np.ndarray) else FIRST_STRINGS)


def open_model(access: str) -> Any:
    if access == "served":
        return tenshm().SharedModel.open("model", TIMEOUT_SECONDS)
    return in_own_context()


def call_for_a_while(model: Any) -> tuple[int, float]:
    end, calls = harness.now() + CALL_SECONDS, 1
    while (output := model(ROW)) is not None and harness.now() < end:
        calls += 1
    return calls, float(output[0])


def work(access: str, data: Any, pipe: Connection) -> None:
    on_gpu = access in ("served", "a context each")
    if on_gpu:
        data = open_model(access)
    elif access == "attached":
        data = tenshm().Dataset.open("data")["data"]
    ready = harness.now()
    data(ROW) if on_gpu else first_checksum(data)
    pipe.send((ready, harness.now(), os.getpid()))
    if count := pipe.recv():
        units, result = call_for_a_while(data) if on_gpu else (count, checksum(data, count))
        pipe.send((units, result, harness.now()))
        pipe.recv()


def keep(data: Any) -> None:
    """A pool's initializer, whose arguments a forked worker inherits."""
    KEPT.append(data)


def work_in_pool(access: str, pipe: Connection) -> None:
    work(access, KEPT[0], pipe)


def try_model(access: str, report: harness.Report) -> None:
    subject = "served" if access == "served" else "its own context"
    try:
        open_model(access)(ROW)
        outcome = "works"
    except RuntimeError:
        outcome = "fails"
    report.add("Python, forked after CUDA", subject, "outcome", math.nan, outcome)


def query_gpu(field: str) -> float:
    from harness import machine  # Late, for the same reason as tenshm.

    return machine.query_gpu(field)


def page_table_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmPTE:")[2].split()[0])


class Trial:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.method, self.access = options.way.split(", ")
        self.start = self.method.removeprefix("Pool ").replace(" ", "")
        self.context: Any = multiprocessing.get_context(self.start)
        self.report = harness.Report("starting", as_json=True)
        self.data: Any = None
        self.server: Any = None
        self.pipes: list[Connection] = []
        self.pids: list[int] = []
        self.to_join: list[Any] = []  # processes, or a pool

    def add(self, measure: str, value: float, unit: str) -> None:
        options = self.options
        data = f"{options.strings / 1e6:g}M strings" if options.strings else "GPU"
        data = f"{options.megabytes} MB" if options.megabytes else data
        scenario = f"Python, {data}, {options.workers} worker{'s' * (options.workers > 1)}"
        self.report.add(scenario, options.way, measure, value, unit)

    def needed_bytes(self) -> int:
        size: int = self.options.megabytes * 10**6 + self.options.strings * STRING_BYTES
        each = CONTEXT_BYTES if self.access == "a context each" else INTERPRETER_BYTES
        if self.access == "copied" or (self.access == "inherited" and self.options.strings):
            each += size
        # A pickle is held twice as it is sent, and once more as it is received.
        return int(size * (4 if self.access == "copied" else 2) + each * self.options.workers)

    def fits(self) -> bool:
        on_gpu = self.options.workers * CONTEXT_BYTES * 0.75 / harness.MIB
        if self.access == "a context each" and on_gpu > query_gpu("gpu=memory.total"):
            return False
        return bool(self.needed_bytes() <= self.options.memory_budget)

    def hold_data(self) -> None:
        if self.options.strings:
            self.data = [f"{i:0{16 + i % 32}d}" for i in range(self.options.strings)]
        elif self.options.megabytes:
            self.data = np.arange(self.options.megabytes * 10**6 // 8)
        if self.access == "attached":
            self.data = tenshm().Dataset.create("data", {"data": self.data})["data"]
            checksum(self.data, len(self.data))  # Pages that only one process touched look private.
        if self.method == "fork server":
            self.context.set_forkserver_preload(["starting.leader", "tenshm"])
            self.run_in_child(os.getpid)

    def run_in_child(self, function: Callable[..., object], *arguments: object) -> None:
        process = self.context.Process(target=function, args=arguments)
        process.start()
        process.join(TIMEOUT_SECONDS)
        if process.exitcode != 0:
            process.kill()
            sys.exit(f"{function.__name__}{arguments[:1]} failed, or did not end")

    def start_processes(self, data: Any) -> None:
        for _ in range(self.options.workers):
            near, far = self.context.Pipe()
            worker = self.context.Process(target=work, args=(self.access, data, far), daemon=True)
            worker.start()
            far.close()
            self.pipes.append(near)
            self.to_join.append(worker)

    def start_pool(self, data: Any) -> None:
        pool = tenshm().Pool(self.options.workers, keep, (data,), start=self.start)
        for _ in range(self.options.workers):
            near, far = self.context.Pipe()
            pool.apply_async(work_in_pool, (self.access, far))
            self.pipes.append(near)
        pool.close()
        self.to_join.append(pool)

    def time_start(self) -> tuple[float, float]:
        began = harness.now()
        data = self.data if self.access in ("inherited", "copied") else None
        if self.method.startswith("Pool"):
            self.start_pool(data)
        else:
            self.start_processes(data)
        if self.access == "served":  # The server starts last, so forked workers have no torch.
            self.server = importlib.import_module("tenshm.torch").share(
                make_model(), ROW, name="model"
            )
        ready, first_results, self.pids[:] = zip(*(x.recv() for x in self.pipes), strict=True)
        return max(ready) - began, min(first_results) - began

    def end_workers(self) -> None:
        while self.pipes:
            self.pipes.pop().send(0)
        while self.to_join:
            self.to_join.pop().join()

    def measure_throughput(self) -> None:
        options = self.options
        count = 1 if options.gpu else min(len(self.data), MOST_BYTES_READ // 8 // options.workers)
        began = harness.now()
        for pipe in self.pipes:
            pipe.send(count)
        units, results, ends = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        self.measure_memory()  # Before the checksum below writes to the leader's strings.
        if set(results) != {OUTPUT if options.gpu else checksum(self.data, count)}:
            sys.exit(f"{options.way}: a worker's result is wrong")
        rate = sum(units) / (max(ends) - began)
        if options.megabytes:
            self.add("throughput", 8 * rate / 1e9, "GB/s")
        else:
            self.add("throughput", rate, "rows/s" if options.gpu else "strings/s")

    def measure_memory(self) -> None:
        pids = self.pids
        each = len(pids) * harness.MIB
        self.add("total PSS", sum(map(harness.pss, [os.getpid(), *pids])) / harness.MIB, "MiB")
        self.add("worker private", sum(map(harness.private_bytes, pids)) / each, "MiB")
        self.add("worker page tables", sum(map(page_table_bytes, pids)) / each, "MiB")
        if self.options.gpu:
            self.add("GPU memory", query_gpu("compute-apps=used_memory"), "MiB")

    def run(self) -> None:
        began = harness.now()
        times = [self.time_start()]
        while not self.options.gpu and len(times) < MAX_ROUNDS:
            if harness.now() - began > ROUNDS_SECONDS:
                break
            self.end_workers()
            times.append(self.time_start())
        for measure, seconds in zip(
            ("start", "first result"), zip(*times, strict=True), strict=True
        ):
            self.add(measure, 1e3 * harness.percentile(seconds, 0.5), "ms")
        self.measure_throughput()
        self.end_workers()
        if self.options.way == "fork, served":
            for access in "a context each", "served":
                self.run_in_child(try_model, access, self.report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=DATA_WAYS + GPU_WAYS)
    for name in "--workers", "--megabytes", "--strings", "--memory-budget":
        parser.add_argument(name, type=int, default=0)
    parser.add_argument("--gpu", action="store_true")
    os.environ["TENSHM_NAMESPACE"] = f"startup-{os.getpid()}"
    trial = Trial(parser.parse_args())
    try:
        if not trial.fits():
            raise OSError(errno.ENOSPC, "not enough memory")
        trial.hold_data()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        trial.add("skipped", trial.needed_bytes() / 1e9, "GB would not fit")
        return
    trial.run()
