"""Twice the load that a server can take, from callers that give up after a timeout.

Goodput counts only the answers that come in time. The callers are threads of this process, and the
server's function sleeps for each row, so the machine's cores do not limit either side.
"""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import harness
import numpy as np
from harness.benchmark import Benchmark

import tenshm
from serving.calls import processes

CAPACITY = 200  # The rows a second of a server that loses no time between batches.
OFFERED = 2 * CAPACITY
TIMEOUT_SECONDS = 0.2
# Goodput is counted in each of these periods, after one more in which the backlog builds up.
PERIODS = 3
SUBJECTS = {"tenshm": None, "tenshm, max_rows=4": 4}


class Load:
    """Calls a server until `end`, and keeps the times of the answers that came in time."""

    def __init__(self, client: Any, seconds: float) -> None:
        self._client, self._numbers = client, itertools.count()
        self.start = harness.now()
        self.end = self.start + seconds
        self.answered: list[float] = []

    def _request(self) -> Any:
        return np.full(4, next(self._numbers), np.float32)

    def _accept(self, request: Any, answer: Any, sent: float) -> None:
        if not np.array_equal(answer, request + 1):
            raise ValueError(f"the answer to {request} was {answer}")
        if (now := harness.now()) <= sent + TIMEOUT_SECONDS:
            self.answered.append(now)

    def _call(self) -> None:
        request, sent = self._request(), harness.now()
        with contextlib.suppress(TimeoutError):
            self._accept(request, self._client.call(request, timeout=TIMEOUT_SECONDS).output, sent)

    def _arrivals(self) -> Any:
        return np.arange(self.start, self.end, 1 / OFFERED).tolist()

    def closed_loop(self) -> None:
        """Callers call again at once. There are so many that their timeouts alone make the load."""
        count = round(OFFERED * TIMEOUT_SECONDS)

        def call_until_the_end(_: int) -> None:
            while harness.now() < self.end:
                self._call()

        with ThreadPoolExecutor(count) as threads:
            list(threads.map(call_until_the_end, range(count)))

    def open_loop(self) -> None:
        """Calls arrive steadily, whatever became of earlier ones, and each blocks a thread."""
        with ThreadPoolExecutor(round(2 * OFFERED * TIMEOUT_SECONDS)) as threads:
            calls = []
            for arrival in self._arrivals():
                time.sleep(max(0, arrival - harness.now()))
                calls.append(threads.submit(self._call))
        for call in calls:
            call.result()

    def open_loop_with_submit(self) -> None:
        """The same from one thread, which cancels the calls whose time is up."""
        waiting: dict[Any, tuple[Any, float]] = {}
        for arrival in self._arrivals():
            while waiting and (left := arrival - harness.now()) > 0:
                for call in tenshm.wait(waiting, left):
                    request, sent = waiting.pop(call)
                    self._accept(request, call.result(), sent)
            time.sleep(max(0, arrival - harness.now()))
            too_old = harness.now() - TIMEOUT_SECONDS
            for call in [call for call, (_, sent) in waiting.items() if sent < too_old]:
                call.cancel()
                del waiting[call]
            request = self._request()
            waiting[self._client.submit(request)] = request, harness.now()


def _add_one_slowly(rows: Any) -> Any:
    time.sleep(len(rows) / CAPACITY)
    return rows + 1


def _measure(
    offer: Callable[[Load], None],
    benchmark: Benchmark,
    scenario: str,
    subjects: Sequence[str],
) -> None:
    period, example = benchmark.options.seconds, np.zeros(4, np.float32)
    for subject in subjects:
        name = f"{offer.__name__}-{SUBJECTS[subject]}"
        serve = partial(processes.serve, name, _add_one_slowly, example, max_rows=SUBJECTS[subject])
        with processes.running(serve), tenshm.Client(name, processes.SECONDS_TO_CONNECT) as client:
            offer(load := Load(client, (1 + PERIODS) * period))
        counts = collections.Counter((moment - load.start) // period for moment in load.answered)
        shares = [100 * counts[1 + index] / period / CAPACITY for index in range(PERIODS)]
        benchmark.add(scenario, subject, "goodput", sum(shares) / PERIODS, "%")
        benchmark.add(scenario, subject, "in the worst period", min(shares), "%")


closed_loop = partial(_measure, Load.closed_loop)
open_loop = partial(_measure, Load.open_loop)
open_loop_with_submit = partial(_measure, Load.open_loop_with_submit)
