"""The usual PyTorch form: every worker runs one shared model, and on a GPU has a context.

Each row is a job from a Manager queue and ends in a Manager dict. The second form has neither.
Import this before the workers are forked, which is their quickest and smallest start.
"""

import contextlib
import queue
from collections.abc import Iterator
from functools import partial
from multiprocessing.managers import SyncManager
from typing import Any

import torch
from harness import perceptron
from harness.perceptron import Floats
from harness.workers import FORK

from serving.callers import Call, Connect, Job

torch.set_num_threads(1)
torch.set_grad_enabled(False)


class EndlessJobs(queue.Queue[int]):
    """Never empty, so that no feeder competes with the workers for the manager."""

    def get(self, block: bool = True, timeout: float | None = None) -> int:
        self.put(0)
        return super().get(block, timeout)


SyncManager.register("EndlessJobs", EndlessJobs)


def _connect(jobs: Any, results: Any, model: Any, rank: int, row: Floats) -> dict[str, Call]:
    device, x = model.weight.device, torch.from_numpy(row)[None]

    def evaluate() -> Any:
        return model(x.to(device)).cpu().numpy()

    def do_job() -> Any:
        jobs.get()
        output = evaluate()
        results[rank] = float(output.sum())
        jobs.task_done()
        return output

    return {"PyTorch workers": do_job, "PyTorch workers, no Manager": evaluate}


@contextlib.contextmanager
def serve(job: Job) -> Iterator[Connect]:
    with FORK.Manager() as manager:
        jobs = manager.EndlessJobs()  # type: ignore[attr-defined]
        (model,) = perceptron.as_module(job.state, job.device).share_memory()
        yield partial(_connect, jobs, manager.dict(), model)
