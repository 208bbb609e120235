"""tenshm's trainer through each interface, all timed by when their metrics arrive.

So the rates include shuffling, the metrics, and the copy of the weights after each epoch.
"""

import contextlib
import json
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness import now
from harness.benchmark import TENSHM

import tenshm

LEARNT_LOSS = 2.25  # Guessing among ten classes gives 2.30.
LEAST_STEPS = 4


class Sweep(NamedTuple):
    trials: int
    width: int  # Of both hidden layers.
    batch: int
    dataset: str = "train"

    def __str__(self) -> str:
        data = "" if self.dataset == "train" else f", {self.dataset} data"
        return f"{self.trials} x {self.width} wide, batch {self.batch}{data}"

    def rates(self) -> list[float]:
        return [1e-3 * 0.98**i for i in range(self.trials)]


def require_learning(loss: float) -> None:
    if not loss < LEARNT_LOSS:
        raise AssertionError(f"a trial has learnt nothing: its loss is {loss}")


class TimingDone(Exception):
    """Ends a sweep that has been timed, with its steps a second."""


class Stopwatch:
    def __init__(self, sweep: Sweep, seconds: float) -> None:
        self._trials, self._seconds = sweep.trials, seconds
        self._first: tuple[float, int] | None = None

    def note(self, metrics: dict[str, Any]) -> None:
        if metrics["event"] == "diverged":
            raise AssertionError("a trial diverged")
        if metrics["trial"] != 0:
            return
        self._first = self._first or (now(), metrics["step"])
        seconds, steps = now() - self._first[0], metrics["step"] - self._first[1]
        if seconds > self._seconds and steps >= LEAST_STEPS:
            require_learning(metrics["loss"])
            raise TimingDone(self._trials * steps / seconds)


def in_python(sweep: Sweep, device: str, seconds: float) -> float:
    options: Any = {"hidden": (sweep.width,) * 2, "lr": sweep.rates(), "batch": sweep.batch}
    options |= {"input_scale": 1 / 255, "epochs": 10**6, "device": device}
    try:
        tenshm.train(sweep.dataset, on_metrics=Stopwatch(sweep, seconds).note, **options)
    except TimingDone as done:
        return float(done.args[0])
    raise AssertionError("the sweep ended early")


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[tuple[int, Iterator[dict[str, Any]]]]:
    """Gives a sweep's process id and its metrics."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process.pid, map(json.loads, process.stdout or ())
        finally:
            process.kill()


def _time_program(command: Sequence[str], stopwatch: Stopwatch) -> float:
    try:
        with running(command) as (_, lines):
            for metrics in lines:
                stopwatch.note(metrics)
    except TimingDone as done:
        return float(done.args[0])
    raise ChildProcessError(f"{command[0]} ended early")


def in_c(sweep: Sweep, device: str, seconds: float) -> float:
    arguments = sweep.dataset, device, sweep.width, sweep.batch, *sweep.rates()
    return _time_program(["bench/sweep/train", *map(str, arguments)], Stopwatch(sweep, seconds))


def command_for(sweep: Sweep, device: str, log_every: int) -> list[str]:
    rates = ",".join(map(str, sweep.rates()))
    options = f"--hidden={sweep.width},{sweep.width} --lr={rates} --batch={sweep.batch} --json"
    options += f" --input-scale=1/255 --epochs=1000000 --log-every={log_every} --device={device}"
    return [TENSHM, "train", sweep.dataset, *options.split()]


def by_command(sweep: Sweep, device: str, seconds: float, expected_rate: float) -> float:
    """The command is told to report five times a second, as the others do by default."""
    log_every = 1 + int(expected_rate / sweep.trials / 5)
    return _time_program(command_for(sweep, device, log_every), Stopwatch(sweep, seconds))
