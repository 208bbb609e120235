"""Ten trainings of 784-512-512-10 on Fashion-MNIST, with Adam and batches of 64.

The first epoch is the warm-up, and the rest are timed from a common start to the last one's end.
"""

import multiprocessing
import statistics
import sys
from collections.abc import Callable, Generator
from typing import Any

import harness
from harness import fashion
from harness.machine import gpu_mib, host_mib
from harness.workers import Workers

import tenshm
from pytorch import report

TRIALS, TIMED_EPOCHS, BATCH, ROWS = 10, 2, 64, 60_000
STEPS = -(-ROWS // BATCH)
SCENARIO = f"{TRIALS} trainings"


class Training:
    def __init__(self, seed: int, **adam: bool) -> None:
        import torch
        from torch import nn

        torch.manual_seed(seed)
        hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
        self.model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, **adam)
        self.loss = nn.CrossEntropyLoss()
        self.wait = torch.cuda.current_stream().synchronize

    def step(self, x: Any, y: Any) -> Any:
        self.optimizer.zero_grad()
        loss = self.loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self, epoch: Callable[[], None]) -> Generator[Any, Any, None]:
        epoch()
        self.wait()
        yield
        for _ in range(TIMED_EPOCHS):
            epoch()
        self.wait()
        ended = harness.now()
        x, y = resident("t10k")
        yield ended, (self.model(x).argmax(1) == y).float().mean().item()


def resident(part: str) -> tuple[Any, Any]:
    import torch

    with tenshm.Dataset.open(part) as data:
        x, y = (torch.from_dlpack(data.view(name)).cuda() for name in "xy")
    return x / 255, y


def captured(training: Training, x: Any, y: Any) -> Callable[[Any, Any], Any]:
    """Capture the step in a graph, as PyTorch's manual does. The short last batch runs eagerly."""
    import torch

    x, y, side = x[:BATCH].clone(), y[:BATCH].clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training.step(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        training.step(x, y)

    def step(images: Any, labels: Any) -> Any:
        if len(labels) < BATCH:
            return training.step(images, labels)
        x.copy_(images)
        y.copy_(labels)
        return graph.replay()

    return step


def in_own_process(seed: int) -> Generator[Any, Any, None]:
    import torch

    torch.set_num_threads(1)
    x, y = resident("train")
    for graph in False, True:
        training = Training(seed, fused=True, capturable=graph)
        step = captured(training, x, y) if graph else training.step

        def epoch(step: Callable[[Any, Any], Any] = step) -> None:
            order = torch.randperm(ROWS).cuda()
            for batch in zip(x[order].split(BATCH), y[order].split(BATCH), strict=True):
                step(*batch)

        yield from training.run(epoch)


def in_pool(seed: int, data: tenshm.Dataset, results: tenshm.Queue, released: tenshm.Dict) -> None:
    import tenshm.torch

    training = Training(seed)
    step = tenshm.torch.graphed(training.step)
    options: dict[str, Any] = {"arrays": ["x", "y"], "scale": {"x": 1 / 255}}
    loader = tenshm.torch.batches(data, BATCH, shuffle=True, device="cuda", **options)

    def epoch() -> None:
        for x, y in loader:
            step(x, y)

    for stage, result in enumerate(training.run(epoch)):
        results.put(result)
        released.wait(stage)


class PoolWorkers:
    """The trainings as threads of one tenshm.Pool, with the interface of harness's Workers."""

    def __init__(self, data: tenshm.Dataset) -> None:
        self._pool = tenshm.Pool(1, threads=TRIALS)
        self._results, self._released = tenshm.Queue.create(), tenshm.Dict.create()
        self._stage = -1
        for seed in range(TRIALS):
            arguments = seed, data, self._results, self._released
            self._pool.apply_async(in_pool, arguments, error_callback=self._results.put)

    def step(self) -> list[Any]:
        self._released[self._stage] = True
        self._stage += 1
        results: list[Any] = []
        while len(results) < TRIALS:
            results.append(self._results.get())
            if isinstance(results[-1], BaseException):
                raise results[-1]
        return results

    def close(self) -> None:
        self._pool.terminate()


def measure(workers: Workers | PoolWorkers, form: str, idle: float) -> None:
    workers.step()
    start = harness.now()
    ends, accuracies = zip(*workers.step(), strict=True)
    rate = TRIALS * TIMED_EPOCHS * STEPS / (max(ends) - start)
    report.add(SCENARIO, form, "throughput", rate, "steps/s")
    report.add(SCENARIO, form, "test accuracy", 100 * statistics.mean(accuracies), "%")
    report.add(SCENARIO, form, "host PSS", host_mib(), "MiB")
    report.add(SCENARIO, form, "GPU memory", gpu_mib() - idle, "MiB")


def main() -> None:
    with fashion.load("train") as data, fashion.load("t10k"):
        idle = gpu_mib()
        workers: Workers | PoolWorkers
        if sys.argv[1] == "tenshm":
            measure(workers := PoolWorkers(data), "tenshm", idle)
        else:
            workers = Workers(TRIALS, in_own_process, multiprocessing.get_context("spawn"))
            measure(workers, "a process each", idle)
            measure(workers, "a process and a graph each", idle)
        workers.close()


if __name__ == "__main__":
    main()
