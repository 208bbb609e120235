"""A batching server as a Python expert would write it, for weights that never change.

Each worker has a slot of a pinned input, a slot of a pinned output and a flag that the server
polls. It waits on a semaphore or, in the second form, polls the flag too, and never imports torch.
"""

import contextlib
import functools
import gc
import mmap
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import harness
import numpy as np
from harness import perceptron
from harness.perceptron import Floats
from harness.workers import FORK
from numpy.typing import NDArray

from serving.callers import Call, Case, Connect, Job

IDLE, SLEEPING, POLLING = range(3)
LARGE_REQUEST_FLOATS = 1 << 18
SUBJECTS = "Python server", "Python server, polling"
FUNCTION_SUBJECTS = "function server", "function server, polling"

Ranks = NDArray[np.intp]
# Given the workers that wait, it gives those whose answers are now ready.
Compute = Callable[[Ranks], Ranks]


def is_large(case: Case) -> bool:
    return case.rows * case.widths[0] >= LARGE_REQUEST_FLOATS


class Slots:
    """The shared inputs, outputs and flags. Workers forked later find them in `inherited`."""

    inherited: "Slots"

    def __init__(self, cases: Sequence[Case]) -> None:
        floats = max(x.workers * x.rows * (x.widths[0] + x.widths[-1]) for x in cases)
        workers = max(case.workers for case in cases)
        self.slab = np.frombuffer(mmap.mmap(-1, 4 * floats), np.float32)
        self.flags = mmap.mmap(-1, workers)
        self.semaphores = [FORK.Semaphore(0) for _ in range(workers)]
        self._pinned = False
        Slots.inherited = self

    def pin(self) -> None:
        import torch

        if not self._pinned:
            torch.cuda.init()
            address, size = self.slab.ctypes.data, self.slab.nbytes
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))
            self._pinned = True

    def arrays(self, case: Case) -> tuple[Floats, Floats]:
        """The inputs and the outputs, each by worker, row and column."""
        rows = case.workers * case.rows
        inputs, outputs, _ = np.split(
            self.slab, rows * np.cumsum([case.widths[0], case.widths[-1]])
        )
        shape = case.workers, case.rows, -1
        return inputs.reshape(shape), outputs.reshape(shape)


def _connect(subjects: tuple[str, str], case: Case, rank: int, request: Floats) -> dict[str, Call]:
    slots = Slots.inherited
    inputs, outputs = slots.arrays(case)
    slot, source, output = inputs[rank].reshape(-1).data, request.reshape(-1).data, outputs[rank]
    flags, acquire, sched_yield = slots.flags, slots.semaphores[rank].acquire, os.sched_yield

    def call_and_sleep() -> Any:
        slot[:] = source
        flags[rank] = SLEEPING
        acquire()
        return output

    def call_and_poll() -> Any:
        slot[:] = source
        flags[rank] = POLLING
        while flags[rank]:
            sched_yield()
        return output

    return dict(zip(subjects, (call_and_sleep, call_and_poll), strict=True))


def _calling(function: Callable[[Any], Any], job: Job, slots: Slots) -> Compute:
    """Call `function` on batches, which are formed in the way that proves fastest for the job."""
    case = job.case
    inputs, outputs = slots.arrays(case)
    gathered = np.empty_like(inputs) if job.device == "cpu" else _pinned_like(inputs)

    def answers_to(requests: Floats) -> Any:
        return function(requests.reshape(-1, case.widths[0])).reshape(len(requests), case.rows, -1)

    def gather(ready: Ranks) -> Ranks:
        outputs[ready] = answers_to(inputs.take(ready, 0, gathered[: len(ready)], "clip"))
        return ready

    def span_in_place(ready: Ranks) -> Ranks:
        """Slots between the waiting ones are computed too, and their answers dropped."""
        first, end = int(ready[0]), int(ready[-1]) + 1
        answers = answers_to(inputs[first:end])
        if len(ready) == end - first:
            outputs[first:end] = answers
        else:
            outputs[ready] = answers[ready - first]
        return ready

    def each_in_place(ready: Ranks) -> Ranks:
        for rank in ready.tolist():
            outputs[rank] = function(inputs[rank])
        return ready

    def seconds_of(compute: Compute) -> float:
        started = harness.now()
        compute(np.arange(case.workers))
        compute(np.arange(0, case.workers, 2))
        return harness.now() - started

    ways = gather, span_in_place, each_in_place
    seconds = harness.medians({way: functools.partial(seconds_of, way) for way in ways}, rounds=3)
    return min(ways, key=seconds.__getitem__)


def _pinned_like(array: Floats) -> Any:
    import torch

    return torch.empty(array.shape, pin_memory=True).numpy()


class _Graph:
    """Copies some slots in, computes, and copies their answers out, on a stream of its own."""

    def __init__(self, model: Any, inputs: Floats, outputs: Floats) -> None:
        import torch

        source, target = (torch.from_numpy(x).flatten(0, -2) for x in (inputs, outputs))
        on_device = torch.empty_like(source, device="cuda")
        self._captured = model, on_device  # The graph has only their addresses.

        def step() -> None:
            on_device.copy_(source, non_blocking=True)
            target.copy_(model(on_device), non_blocking=True)

        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            step()
            self.graph.capture_begin()
            step()
            self.graph.capture_end()
        torch.cuda.synchronize()


def _on_gpu(job: Job, slots: Slots) -> Compute:
    import torch

    gc.collect()  # An earlier case's graph must not be destroyed in the middle of a capture.
    model = perceptron.as_module(job.state, job.device)
    inputs, outputs = slots.arrays(job.case)
    if is_large(job.case):
        return _overlapping([_Graph(model, *pair) for pair in zip(inputs, outputs, strict=True)])
    whole, synchronize = _Graph(model, inputs, outputs), torch.cuda.current_stream().synchronize

    def recompute_all(ready: Ranks) -> Ranks:
        """Computing every slot again is quicker than picking out the new rows."""
        whole.graph.replay()
        synchronize()
        return ready

    return recompute_all


def _overlapping(graphs: list[_Graph]) -> Compute:
    """A graph for each worker, so that one's copies overlap another's products."""
    import torch

    running: set[int] = set()

    def compute(ready: Ranks) -> Ranks:
        for rank in set(ready.tolist()) - running:
            with torch.cuda.stream(graphs[rank].stream):
                graphs[rank].graph.replay()
            running.add(rank)
        done = [rank for rank in running if graphs[rank].stream.query()]
        running.difference_update(done)
        return np.array(done, np.intp)

    return compute


def _loop(slots: Slots, workers: int, compute: Compute, stopping: list[bool]) -> None:
    flags = np.frombuffer(slots.flags, np.uint8)[:workers]
    release = [semaphore.release for semaphore in slots.semaphores]
    while not stopping:
        seen = flags.copy()
        ready = seen.nonzero()[0]
        if not len(ready):
            os.sched_yield()
            continue
        done = compute(ready)
        flags[done] = IDLE
        for rank in done[seen[done] == SLEEPING].tolist():
            release[rank]()


def _give_up(failure: threading.ExceptHookArgs) -> None:
    """End the program if the server's thread fails, or the workers would wait for ever."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


@contextlib.contextmanager
def _serving(job: Job, compute: Compute, subjects: tuple[str, str]) -> Iterator[Connect]:
    stopping: list[bool] = []
    threading.excepthook = _give_up
    arguments = Slots.inherited, job.case.workers, compute, stopping
    thread = threading.Thread(target=_loop, args=arguments)
    thread.start()
    try:
        yield functools.partial(_connect, subjects, job.case)
    finally:
        stopping.append(True)
        thread.join()


def serve(job: Job) -> contextlib.AbstractContextManager[Connect]:
    """The fastest server for the model: CUDA graphs, or NumPy on the CPU."""
    slots = Slots.inherited
    if job.device == "cpu":
        return _serving(job, _calling(job.function(), job, slots), SUBJECTS)
    slots.pin()
    return _serving(job, _on_gpu(job, slots), SUBJECTS)


def serve_function(job: Job) -> contextlib.AbstractContextManager[Connect]:
    """On a GPU, a server that knows only the function which tenshm.serve() is given."""
    slots, function = Slots.inherited, job.function()
    slots.pin()
    return _serving(job, _calling(function, job, slots), FUNCTION_SUBJECTS)
