"""The Sweep job on Fashion-MNIST: tenshm's trainer beside PyTorch's fastest forms.

Rates are steps a second, summed over the trials.
"""

import argparse
import sys

import numpy as np
from harness import MIB, fashion, machine, pss
from harness.benchmark import Benchmark

import tenshm
from sweep import ours
from sweep.ours import Sweep

GPU_SWEEPS = (
    *(Sweep(trials, 512, 64) for trials in (64, 10, 1)),
    Sweep(10, 512, 64, "tenfold"),
    Sweep(1, 50, 16),
    Sweep(8, 50, 1024),
    Sweep(8, 2000, 16),
    Sweep(1, 2000, 1024),
    Sweep(8, 2000, 1024),
    Sweep(24, 300, 200),
)
CPU_SWEEPS = (
    Sweep(1, 512, 64),
    Sweep(4, 512, 64),
    Sweep(1, 512, 64, "tenfold"),
    Sweep(1, 50, 16),
    Sweep(1, 2000, 1024),
)


def measure_memory(benchmark: Benchmark) -> None:
    """Measure the command's memory, while no other process has the libraries or the GPU."""
    sweep, on_gpu = Sweep(10, 512, 64), benchmark.on_gpu
    before = machine.gpu_mib() if on_gpu else 0
    with ours.running(ours.command_for(sweep, benchmark.device, 100)) as (pid, lines):
        next(line for line in lines if line["epoch"] > on_gpu)
        benchmark.add(str(sweep), "tenshm, command", "host PSS", pss(pid) / MIB, "MiB")
        if on_gpu:
            used = machine.gpu_mib() - before
            benchmark.add(str(sweep), "tenshm, command", "GPU memory", used, "MiB")


def measure_accuracy(benchmark: Benchmark) -> None:
    sweep = Sweep(1, 512, 64)
    (trial,) = tenshm.train(
        "train",
        test="t10k",
        input_scale=1 / 255,
        hidden=(sweep.width, sweep.width),
        epochs=5,
        device=benchmark.device,
    )
    measure = "test accuracy after 5 epochs"
    benchmark.add(str(sweep), "tenshm, Python", measure, 100 * trial.test_accuracy, "%")


def measure_speed(benchmark: Benchmark, sweep: Sweep) -> None:
    from sweep import peer  # It imports torch.

    def add(subject: str, rate: float) -> float:
        benchmark.add(str(sweep), subject, "throughput", rate, "steps/s")
        return rate

    device, seconds = benchmark.device, benchmark.options.seconds or (1, 0.3)[benchmark.on_gpu]
    rate = add("tenshm, C", ours.in_c(sweep, device, seconds))
    add("tenshm, Python", ours.in_python(sweep, device, seconds))
    add("tenshm, command", ours.by_command(sweep, device, seconds, rate))
    x, y = peer.examples(sweep.dataset, device)
    for subject, form in peer.forms(sweep, device).items():
        add(subject, form(sweep, x, y, seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="of each timing")
    parser.add_argument("--only", default="", help="run the sweeps whose names contain this")
    benchmark = Benchmark("sweep", parser)
    only = benchmark.options.only

    with fashion.load("train") as data, fashion.load("t10k"):
        for measure in () if only else (measure_memory, measure_accuracy):
            with benchmark.part(measure.__name__):
                measure(benchmark)
        with tenshm.Dataset.create("tenfold", {x: np.concatenate([data[x]] * 10) for x in data}):
            for sweep in GPU_SWEEPS if benchmark.on_gpu else CPU_SWEEPS:
                if only in str(sweep):
                    with benchmark.part(sweep):
                        measure_speed(benchmark, sweep)
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
