"""Python workers that call a model, timed just as dense.c times C's."""

import contextlib
import functools
import time
from array import array
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import harness
import numpy as np
from harness import perceptron
from harness.perceptron import Floats
from harness.workers import Workers
from numpy.random import default_rng

WARM_UP_SECONDS = 0.2
SECONDS_TO_TELL_A_WORKER = 0.0002
TOLERANCE = 1e-4
DISTINCT_ROWS = 16  # A longer request repeats them, which keeps the check cheap.


class Case(NamedTuple):
    workers: int
    rows: int  # In a request.
    widths: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.workers} x {self.rows} of {'-'.join(map(str, self.widths))}"

    def distinct_rows(self, rank: int) -> Floats:
        random = default_rng(1 + rank)  # The weights have seed 0.
        return random.random((min(self.rows, DISTINCT_ROWS), self.widths[0]), np.float32)

    def request(self, rank: int) -> Floats:
        """A lone row has no batch axis."""
        rows = np.resize(self.distinct_rows(rank), (self.rows, self.widths[0]))
        return rows if self.rows > 1 else rows.reshape(-1)


class Job:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.state = perceptron.random_state(case.widths)

    @functools.cached_property
    def inputs(self) -> Floats:
        return np.concatenate([self.case.distinct_rows(rank) for rank in range(self.case.workers)])

    @functools.cached_property
    def outputs(self) -> Any:
        return perceptron.as_function(self.state)(self.inputs.astype(np.float64))

    def through_torch(self) -> Callable[[Any], Any]:
        """The model as a function of NumPy arrays."""
        import torch

        model, device = perceptron.as_module(self.state, self.device), torch.device(self.device)
        return lambda x: model(torch.from_numpy(x).to(device)).cpu().numpy()

    def function(self) -> Callable[[Any], Any]:
        """The function that a user would serve: NumPy's, or PyTorch's where there is a GPU."""
        return perceptron.as_function(self.state) if self.device == "cpu" else self.through_torch()


# A call sends a worker's request, and gives the answer.
Call = Callable[[], Any]
# This runs in a worker. Given its rank and its request, it gives a call for each subject.
Connect = Callable[[int, Floats], Mapping[str, Call]]
# A form is one way to serve a job. It serves until its `with` block ends.
Form = Callable[[Job], contextlib.AbstractContextManager[Connect]]


def time_calls(call: Call, start: float, seconds: float) -> tuple["array[float]", Any]:
    """Give the round trips that end within `seconds` of the warm-up, and the last output rows."""
    count_from, round_trips, now = start + WARM_UP_SECONDS, array("d"), harness.now
    stop_at = count_from + seconds
    time.sleep(max(0, start - now()))
    sent = now()
    while True:
        output = call()
        answered = now()
        if answered >= stop_at:
            return round_trips, np.atleast_2d(output)[-DISTINCT_ROWS:].copy()
        if answered >= count_from:
            round_trips.append(answered - sent)
        sent = answered


class _Worker:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._calls: Mapping[str, Call] = {}

    def connect(self, case: Case, connect: Connect) -> list[str]:
        self._calls = connect(self._rank, case.request(self._rank))
        next(iter(self._calls.values()))()
        return list(self._calls)

    def time(self, subject: str, start: float, seconds: float) -> Any:
        return time_calls(self._calls[subject], start, seconds)

    def disconnect(self) -> None:
        self._calls = {}


def _run_commands(rank: int) -> Generator[Any, Any, None]:
    worker, reply = _Worker(rank), None
    while True:
        method, *arguments = yield reply
        try:
            reply = method(worker, *arguments)
        except Exception as error:
            reply = RuntimeError(f"worker {rank}: {error!r}")


def _spin_until(end: float) -> None:
    while harness.now() < end:
        pass


class Callers(Workers):
    """Workers that call a model. A job that needs fewer of them leaves the rest asleep.

    Create this before torch is imported, so that the forked workers do not inherit it.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size, _run_commands)
        self.step()

    def _call_in_workers(self, job: Job, *command: Any, busy_until: float = 0) -> list[Any]:
        replies = self.step(command, job.case.workers, functools.partial(_spin_until, busy_until))
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    @contextlib.contextmanager
    def calling(self, form: Form, job: Job) -> Iterator[list[str]]:
        """Serve `job`, and give the names of the form's subjects once every worker is answered."""
        with form(job) as connect:
            yield self._call_in_workers(job, _Worker.connect, job.case, connect)[0]
            self._call_in_workers(job, _Worker.disconnect)

    def time(self, job: Job, subject: str, seconds: float, busy: bool = False) -> list[Any]:
        """Each worker's time_calls(). With `busy`, this process runs Python code meanwhile."""
        start = harness.now() + SECONDS_TO_TELL_A_WORKER * job.case.workers
        end = start + WARM_UP_SECONDS + seconds
        return self._call_in_workers(
            job, _Worker.time, subject, start, seconds, busy_until=end * busy
        )


def summarise(job: Job, timings: list[Any], seconds: float) -> list[tuple[str, float, str]]:
    """Check every worker's last answer, and give each measure with its value and unit."""
    times, outputs = zip(*timings, strict=True)
    np.testing.assert_allclose(np.concatenate(outputs), job.outputs, rtol=0, atol=TOLERANCE)
    round_trips = np.sort(np.concatenate(times)).tolist()
    return [
        ("throughput", len(round_trips) * job.case.rows / seconds, "rows/s"),
        ("round trip p50", 1e6 * harness.percentile(round_trips, 0.5), "us"),
        ("round trip p99", 1e6 * harness.percentile(round_trips, 0.99), "us"),
    ]
