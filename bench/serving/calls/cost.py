"""The CPU time of a call from Python, with one array each way and with five."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import harness
import numpy as np
from harness.benchmark import Benchmark
from harness.workers import Workers

import tenshm
from serving.calls import processes

# With this many calls in flight, a call's share of the waiting is small.
BLOCKING_CALLERS, SUBMITTED_CALLS = 16, 128
ROUNDS = 3
REQUESTS = {
    "1 array": (np.arange(4, dtype=np.float32),),
    "5 arrays": tuple(np.arange(4, dtype=np.float32) + index for index in range(5)),
}


def _serve_function(name: str, request: tuple[Any, ...]) -> None:
    processes.serve(name, lambda batch: batch, _as_one_argument(request))


def _serve_module(name: str, request: tuple[Any, ...]) -> None:
    import torch

    from tenshm.torch import share

    class Echo(torch.nn.Module):
        def forward(self, *batches: Any) -> Any:
            return _as_one_argument(batches)

    torch.set_num_threads(1)
    share(Echo(), request, name=name, replace=True).wait()


def _as_one_argument(arrays: tuple[Any, ...]) -> Any:
    return arrays if len(arrays) > 1 else arrays[0]


def _connect(subject: str, name: str, request: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A handle, and the arguments of a call to it."""
    if subject == "tenshm.Client":
        return tenshm.Client(name, processes.SECONDS_TO_CONNECT), (_as_one_argument(request),)
    return tenshm.SharedModel.open(name, processes.SECONDS_TO_CONNECT), request


SUBJECTS = {"tenshm.Client": _serve_function, "tenshm.SharedModel": _serve_module}

# Given a handle and its arguments, this makes some calls and gives their answers.
Burst = Callable[[Any, tuple[Any, ...]], list[Any]]


def _call_in_turn(handle: Any, arguments: tuple[Any, ...]) -> list[Any]:
    return [handle(*arguments) for _ in range(SUBMITTED_CALLS // BLOCKING_CALLERS)]


def _submit_together(handle: Any, arguments: tuple[Any, ...]) -> list[Any]:
    calls = [handle.submit(*arguments) for _ in range(SUBMITTED_CALLS)]
    return [call.result() for call in calls]


def _call(subject: str, names: dict[str, str], burst: Burst, _: int) -> Generator[int, Any, None]:
    handles = {size: _connect(subject, name, REQUESTS[size]) for size, name in names.items()}
    for handle in handles.values():
        burst(*handle)
    calls = 0
    while True:
        size, end = yield calls
        calls = len(answers := burst(*handles[size]))
        while harness.now() < end:
            calls += len(answers := burst(*handles[size]))
        np.testing.assert_array_equal(answers[-1], _as_one_argument(REQUESTS[size]))


def _microseconds_a_call(callers: Workers, size: str, seconds: float) -> float:
    def cpu_seconds() -> float:
        return sum(harness.cpu_seconds(process.pid) for process in callers.processes)

    before = cpu_seconds()
    calls: int = sum(callers.step((size, harness.now() + seconds)))
    return 1e6 * (cpu_seconds() - before) / calls


def _compare(
    count: int, burst: Burst, benchmark: Benchmark, scenario: str, subjects: Sequence[str]
) -> None:
    seconds = benchmark.options.seconds / ROUNDS
    for subject in subjects:
        names = {size: f"{subject}-{count}-{len(request)}" for size, request in REQUESTS.items()}
        with contextlib.ExitStack() as stack:
            for size, name in names.items():
                stack.enter_context(processes.running(SUBJECTS[subject], name, REQUESTS[size]))
            callers = Workers(count, partial(_call, subject, names, burst))
            stack.callback(callers.close)
            callers.step()
            sizes = {x: partial(_microseconds_a_call, callers, x, seconds) for x in REQUESTS}
            costs = harness.medians(sizes, ROUNDS)
        for size, cost in costs.items():
            benchmark.add(scenario, subject, size, cost, "us")
        benchmark.add(scenario, subject, "5 over 1", costs["5 arrays"] / costs["1 array"], "x")


blocking = partial(_compare, BLOCKING_CALLERS, _call_in_turn)
with_submit = partial(_compare, 1, _submit_together)
