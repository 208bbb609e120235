"""What the Python benchmarks share. Workers import this file, so it stays light."""

import functools
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

MIB, GIB = 1 << 20, 1 << 30

now = time.monotonic

Key = TypeVar("Key")
# A function that does the work to be timed. It returns another function, which checks the result
# and cleans up, and is not timed.
TimedWork = Callable[[], Callable[[], object]]


def percentile(values: Sequence[float], fraction: float) -> float:
    """The value that `fraction` of `values` do not exceed: 0.5 is the median."""
    if not values:
        return math.nan
    return sorted(values)[max(1, math.ceil(fraction * len(values))) - 1]


def medians(subjects: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """Each subject's median. They take turns, so that drift in the machine's speed hits all."""
    turns = [{key: measure() for key, measure in subjects.items()} for _ in range(rounds)]
    return {key: percentile([turn[key] for turn in turns], 0.5) for key in subjects}


def median_seconds(subjects: Mapping[Key, TimedWork], rounds: int) -> dict[Key, float]:
    """Time each subject `rounds` times, and give its median."""
    return medians({key: functools.partial(_time, work) for key, work in subjects.items()}, rounds)


def _time(work: TimedWork) -> float:
    started = now()
    finish = work()
    seconds = now() - started
    finish()
    return seconds


def _rollup(pid: int, *fields: str) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(fields))


def pss(pid: int) -> int:
    """A process's proportional set size, in bytes."""
    return _rollup(pid, "Pss:")


def private_bytes(pid: int) -> int:
    """The memory that no other process maps."""
    return _rollup(pid, "Private_Clean:", "Private_Dirty:")


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads so far."""
    # Python lacks clock_getcpuclockid(); this is how Linux numbers a process's clock.
    return time.clock_gettime((~pid << 3) | 2)


def maps(pid: int, text: str) -> bool:
    """Whether the path of some file that the process maps contains `text`."""
    return text.encode() in Path(f"/proc/{pid}/maps").read_bytes()


class Report:
    """Prints each figure at once, as a row of a table or as a line of JSON, as harness.c does."""

    def __init__(self, benchmark: str, as_json: bool) -> None:
        self._benchmark = benchmark
        self._as_json = as_json
        if not as_json:
            self._print_row(benchmark, "subject", "measure", "value", "unit")

    def add(self, scenario: str, subject: str, measure: str, value: float, unit: str) -> None:
        if self._as_json:
            row = {
                "benchmark": self._benchmark,
                "scenario": scenario,
                "subject": subject,
                "measure": measure,
                "value": value if math.isfinite(value) else None,
                "unit": unit,
            }
            print(json.dumps(row), flush=True)
        else:
            figure = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
            self._print_row(scenario, subject, measure, figure, unit)

    @staticmethod
    def _print_row(scenario: str, subject: str, measure: str, figure: str, unit: str) -> None:
        print(f"{scenario:<30} {subject:<24} {measure:<24} {figure:>14} {unit}", flush=True)
