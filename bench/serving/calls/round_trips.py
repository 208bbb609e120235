"""One process sends a small array to another, and waits for it to come back."""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any

import harness
import numpy as np
from harness.benchmark import Benchmark
from harness.workers import FORK, Workers

import tenshm
from serving.callers import Call, time_calls
from serving.calls import processes, quota

ROW = np.arange(4, dtype=np.float32)
ROUNDS = 3
QUOTA_CORES = 0.5

# What the echoing process runs, and what gives the calling process its call.
Ends = tuple[Callable[[], None], Callable[[], Call]]


def _client() -> Ends:
    def connect() -> Call:
        client = tenshm.Client("echo", processes.SECONDS_TO_CONNECT)
        return lambda: client(ROW)

    return lambda: processes.serve("echo", lambda rows: rows, ROW), connect


def _messages(
    send: Callable[[Any], object],
    receive: Callable[[], Any],
    far_receive: Callable[[], Any],
    far_send: Callable[[Any], object],
) -> Ends:
    def echo() -> None:
        while True:
            far_send(far_receive())

    def call() -> Any:
        send(ROW)
        return receive()

    return echo, lambda: call


def _channels(kind: Any) -> Ends:
    out, back = kind.create(), kind.create()
    return _messages(out.put, back.get, out.get, back.put)


def _pipe() -> Ends:
    near, far = FORK.Pipe()
    return _messages(near.send, near.recv, far.recv, far.send)


def _pipe_of_bytes() -> Ends:
    near, far = FORK.Pipe()

    def receive() -> Any:
        return np.frombuffer(near.recv_bytes(), ROW.dtype)

    return _messages(near.send_bytes, receive, far.recv_bytes, far.send_bytes)


SUBJECTS: dict[str, Callable[[], Ends]] = {
    "tenshm.Client": _client,
    "tenshm.Ring": lambda: _channels(tenshm.Ring),
    "tenshm.Queue": lambda: _channels(tenshm.Queue),
    "Pipe": _pipe,
    "Pipe, raw bytes": _pipe_of_bytes,
}


def _keep_busy(core: int) -> None:
    os.sched_setaffinity(0, {core})
    while True:
        pass


def compare(
    benchmark: Benchmark,
    scenario: str,
    subjects: Sequence[str],
    join_group: Callable[[], object] = lambda: None,
) -> None:
    seconds, ends = benchmark.options.seconds / ROUNDS, {x: SUBJECTS[x]() for x in subjects}

    def echo(subject: str) -> None:
        join_group()
        ends[subject][0]()

    def call(_: int) -> Generator[Any, str, None]:
        join_group()
        calls, timing = {subject: connect() for subject, (_, connect) in ends.items()}, None
        while True:
            timing = time_calls(calls[(yield timing)], harness.now(), seconds)

    round_trips: dict[str, list[float]] = {subject: [] for subject in subjects}
    # The caller ends last, or the ring's echo would complain of its death.
    with contextlib.closing(Workers(1, call)) as caller, contextlib.ExitStack() as stack:
        for subject in subjects:
            stack.enter_context(processes.running(echo, subject))
        caller.step()
        for subject in [*subjects] * ROUNDS:
            ((times, answer),) = caller.step(subject)
            np.testing.assert_array_equal(answer, [ROW])
            round_trips[subject] += times
    for subject, times in round_trips.items():
        benchmark.add(scenario, subject, "throughput", len(times) / seconds / ROUNDS, "calls/s")
        for name, share in ("p50", 0.5), ("p99", 0.99):
            microseconds = 1e6 * harness.percentile(times, share)
            benchmark.add(scenario, subject, f"round trip {name}", microseconds, "us")


def when_busy(benchmark: Benchmark, scenario: str, subjects: Sequence[str]) -> None:
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            stack.enter_context(processes.running(_keep_busy, core))
        compare(benchmark, scenario, subjects)


def under_quota(benchmark: Benchmark, scenario: str, subjects: Sequence[str]) -> None:
    with contextlib.ExitStack() as stack:
        try:
            join_group = stack.enter_context(quota.limited_to(QUOTA_CORES))
        except OSError as error:
            print(f"{scenario} is skipped, as no cgroup can be made: {error}", file=sys.stderr)
            return
        compare(benchmark, scenario, subjects, join_group)
