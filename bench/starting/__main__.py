"""Fork versus spawn: each way to start workers and to give them their data, in C and in Python.

With a GPU, the workers run a model on it instead. A case that would not fit in memory is reported
as skipped.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import harness
from harness import machine
from harness.benchmark import TENSHM, Benchmark

from starting import leader

# The language, the workers, and the option that says what they work on.
Case = tuple[str, int, str]

CPU_CASES: list[Case] = [
    *(("C", 1, f"--megabytes={size}") for size in (4, 40, 400, 4000)),
    ("C", 10, "--megabytes=400"),
    ("C", 100, "--megabytes=400"),
    ("C", 1000, "--megabytes=4"),
    ("C", 10, "--strings=2000000"),
    ("Python", 1, "--megabytes=4"),
    ("Python", 10, "--megabytes=400"),
    ("Python", 100, "--megabytes=4000"),
    ("Python", 10, "--strings=2000000"),
]
GPU_CASES: list[Case] = [*(("C", n, "--gpu") for n in (1, 10, 100)), ("Python", 10, "--gpu")]
LIMIT_SECONDS = 90


def choose_cases(benchmark: Benchmark) -> list[Case]:
    options = benchmark.options
    data = [f"--megabytes={size}" for size in options.megabytes]
    data += [f"--strings={count}" for count in options.strings] + ["--gpu"] * options.gpu
    if data:
        return [(language, options.workers, x) for x in data for language in ("C", "Python")]
    return GPU_CASES if benchmark.on_gpu else CPU_CASES


def leaders(language: str, data: str) -> list[list[str]]:
    if language == "C":
        return [["bench/starting/leader", "--json"]]
    ways = leader.GPU_WAYS if data == "--gpu" else leader.DATA_WAYS
    # Not as __main__, which a fork server's children would each run again.
    return [[sys.executable, "-c", "from starting.leader import main; main()", x] for x in ways]


def launch(command: list[str], ranks: str) -> Callable[[], None]:
    output = subprocess.run(command, input=ranks, capture_output=True, text=True, check=True).stdout

    def check() -> None:
        if len(output) != ranks.count("\n"):
            raise AssertionError(f"{command[0]} did not run every worker")

    return check


def measure_command(benchmark: Benchmark) -> None:
    """Time `tenshm run` and xargs, until every copy of `echo` has ended."""
    for workers, rounds in (1, 15), (100, 5), (1000, 3):
        ranks = "".join(f"{rank}\n" for rank in range(workers))
        commands = {
            "tenshm run": [TENSHM, "run", f"--workers={workers}", "--", "echo"],
            "xargs": ["xargs", "--max-procs=0", "--replace", "echo"],
        }
        subjects = {subject: partial(launch, x, ranks) for subject, x in commands.items()}
        for subject, seconds in harness.median_seconds(subjects, rounds).items():
            benchmark.add(f"{workers} x echo", subject, "time", 1e3 * seconds, "ms")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[], metavar="N")
    parser.add_argument("--strings", type=int, nargs="+", default=[], metavar="N")
    parser.add_argument("--gpu", action="store_true", help="run Linear(1000, 1000) on the GPU")
    parser.add_argument("--workers", type=int, default=1, help="for those three")
    benchmark = Benchmark("starting", parser)

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Otherwise importing NumPy starts a thread a core.
    cases = choose_cases(benchmark)
    if cases is CPU_CASES:
        with benchmark.part("tenshm run"):
            measure_command(benchmark)
    for language, workers, data in cases:
        for command in leaders(language, data):
            options = [f"--workers={workers}", data, f"--memory-budget={machine.memory_budget()}"]
            benchmark.relay([*command, *options], LIMIT_SECONDS)
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
