"""The Evaluate job: Linear(1000, 1000) in fp32, one row a request, each worker waiting for it.

Each form is a program of its own, so that its start and its memory count too.
"""

import argparse
import importlib
import os
import sys

import harness
from harness import MIB, machine
from harness.benchmark import Benchmark, python

from serving.batching_server import Slots
from serving.callers import Callers, Case, Job, summarise

# The PyTorch workers come last, as a hundred contexts take long to come and to go.
FORMS = "ours.shared_module", "batching_server.serve", "torch_workers.serve"
LIMIT_SECONDS = 60


def cpu_seconds(pids: list[int]) -> float:
    return sum(map(harness.cpu_seconds, pids))


class Leader:
    """Runs one form."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark, self._options = benchmark, benchmark.options
        module, name = self._options.form.split(".")
        if module != "ours":  # This setting makes each of a peer's CUDA contexts smaller.
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        self._form = getattr(importlib.import_module(f"serving.{module}"), name)
        self._job = Job(Case(self._options.workers, 1, (1000, 1000)), benchmark.device)
        Slots([self._job.case])
        self._callers = Callers(self._options.workers)

    def _add(self, subject: str, measure: str, value: float, unit: str) -> None:
        self._benchmark.add(scenario(self._options.workers), subject, measure, value, unit)

    def _measure_calls(self, subject: str, busy: bool = False) -> None:
        pids, seconds = machine.process_tree(), self._options.seconds
        cpu, started = cpu_seconds(pids), harness.now()
        timings = self._callers.time(self._job, subject, seconds, busy)
        cores = (cpu_seconds(pids) - cpu) / (harness.now() - started)
        for figure in [*summarise(self._job, timings, seconds), ("CPU used", cores, "cores")]:
            self._add(subject + ", parent busy" * busy, *figure)

    def _measure_memory(self, subject: str) -> None:
        pids = [worker.pid for worker in self._callers.processes]
        self._add(subject, "worker PSS", sum(map(harness.pss, pids)) / len(pids) / MIB, "MiB")
        self._add(subject, "parent PSS", harness.pss(os.getpid()) / MIB, "MiB")
        if self._benchmark.on_gpu:
            import torch

            free, total = torch.cuda.mem_get_info()
            self._add(subject, "GPU memory", (total - free) / MIB, "MiB")

    def run(self) -> None:
        with self._callers.calling(self._form, self._job) as subjects:
            self._add(subjects[0], "start", harness.now() - self._options.launched_at, "s")
            for subject in subjects:
                self._measure_calls(subject)
            self._measure_memory(subjects[0])
            if subjects == ["tenshm.torch"]:
                self._measure_calls(subjects[0], busy=True)
        self._callers.close()


def scenario(workers: int) -> str:
    return f"{workers} worker{'s' * (workers > 1)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.5, help="how long each form runs")
    parser.add_argument("--form", choices=FORMS, help=argparse.SUPPRESS)
    parser.add_argument("--launched-at", type=float, help=argparse.SUPPRESS)
    benchmark = Benchmark("evaluate", parser)
    options = benchmark.options
    if options.form:
        Leader(benchmark).run()
        return 0

    shared = ["--json", f"--device={benchmark.device}"]
    shared += [f"--workers={options.workers}", f"--seconds={options.seconds}"]
    leaders = [python("serving.evaluate", f"--form={form}") for form in FORMS]
    for leader in ["bench/serving/dense"], *leaders:
        command = [*leader, *shared, f"--launched-at={harness.now()}"]
        benchmark.relay(command, LIMIT_SECONDS + 3 * options.seconds)
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
