"""A benchmark as a program: its options, its parts, and the other programs that it runs."""

import argparse
import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import harness
from harness import machine

TENSHM = "tools/.libs/tenshm"  # libtool's wrapper script would be timed too.
SECONDS_TO_CLEAN_UP = 5


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def python(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Try SIGINT before SIGKILL, so that the program can remove its files."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(SECONDS_TO_CLEAN_UP)
    except subprocess.TimeoutExpired:
        process.kill()


def figures_of(command: Sequence[str], limit: float) -> Iterator[dict[str, Any]]:
    """The JSON lines of a program, as they come. Raises if it fails or takes `limit` seconds.

    It runs under `tenshm run`, so it leaves no workers behind, however it or the caller ends.
    """
    deadline, pending = harness.now() + limit, b""
    with subprocess.Popen([TENSHM, "run", "--", *command], stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = select.poll()
        output.register(process.stdout, select.POLLIN)
        try:
            while (left := deadline - harness.now()) > 0 and output.poll(1e3 * left):
                if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                    break
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"{"):
                        yield json.loads(line)
                    else:  # This is the program's --help, or a peer's log.
                        print(line.decode(errors="replace"), file=sys.stderr)
            if process.wait(max(0, deadline - harness.now())):
                raise ChildProcessError(f"`{' '.join(command)}` failed")
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"`{' '.join(command)}` was stopped after {limit:g} s") from None
        finally:
            _stop(process)


class Benchmark(harness.Report):
    """Adds --device and --json to a parser's options. bench/suite.py sets its environment."""

    def __init__(self, name: str, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if any")
        parser.add_argument("--json", action="store_true", help="print JSON lines")
        self.options = parser.parse_args()
        self.device: str = self.options.device or ("cuda" if machine.gpu() else "cpu")
        self.on_gpu = self.device == "cuda"
        self.failed = False
        os.environ["TENSHM_NAMESPACE"] = f"bench-{os.getpid()}"
        super().__init__(name, self.options.json)

    @contextlib.contextmanager
    def part(self, title: object) -> Iterator[None]:
        """Print and remember a failure inside this block, so that the other parts still run."""
        try:
            yield
        except Exception:
            print(f"{title} failed:\n{traceback.format_exc()}", file=sys.stderr)
            self.failed = True

    def relay(self, command: Sequence[str], limit: float, scenario: str = "") -> None:
        """Run another program as a part, and report its figures as this benchmark's."""
        with self.part(" ".join(command)):
            for row in figures_of(command, limit):
                value = math.nan if row["value"] is None else row["value"]
                name = scenario or row["scenario"]
                self.add(name, row["subject"], row["measure"], value, row["unit"])

    def add_throughputs(
        self, scenario: str, size: int, subjects: Mapping[str, harness.TimedWork], rounds: int = 3
    ) -> None:
        """As a part, time each subject and report how fast it moves `size` bytes."""
        with self.part(scenario):
            for name, seconds in harness.median_seconds(subjects, rounds).items():
                self.add(scenario, name, "throughput", size / seconds / 1e9, "GB/s")
