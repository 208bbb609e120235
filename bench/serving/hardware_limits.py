"""The rows a second that a GPU allows large requests, measured through PyTorch."""

import itertools
from collections.abc import Callable

import harness
import torch

BATCH_FLOATS = 1 << 23


def steps_per_second(step: Callable[[], None]) -> float:
    best = 0.0
    for _ in range(3):
        torch.cuda.synchronize()
        started = harness.now()
        for _ in range(10):
            step()
        torch.cuda.synchronize()
        best = max(best, 10 / (harness.now() - started))
    return best


def products_alone(widths: tuple[int, ...]) -> float:
    """The rows a second of the matrix products alone, on rows that are already on the GPU."""
    rows = BATCH_FLOATS // max(widths)
    weights = [torch.randn(b, a, device="cuda") / a**0.5 for a, b in itertools.pairwise(widths)]
    inputs = torch.randn(rows, widths[0], device="cuda")

    def step() -> None:
        values = inputs
        for weight in weights:
            values = values @ weight.T

    return rows * steps_per_second(step)


def copies_alone(widths: tuple[int, ...]) -> float:
    """The rows a second of copying inputs to the GPU and outputs from it, both at once."""
    rows = BATCH_FLOATS // max(widths[0], widths[-1])
    inputs = torch.randn(rows, widths[0]).pin_memory()
    outputs = torch.randn(rows, widths[-1]).pin_memory()
    copies = [(inputs.cuda(), inputs), (outputs, outputs.cuda())]
    streams = [torch.Stream(), torch.Stream()]

    def step() -> None:
        for stream, (target, source) in zip(streams, copies, strict=True):
            with stream:
                target.copy_(source, non_blocking=True)

    return rows * steps_per_second(step)
