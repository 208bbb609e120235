"""Worker processes, each running a generator that the leader steps through in unison."""

import multiprocessing
from collections.abc import Callable
from typing import Any

# Forking before CUDA starts is the quickest way to many workers, and the smallest.
FORK = multiprocessing.get_context("fork")


class Workers:
    """Each worker runs the generator `work(rank)`, as far as its next yield at each step()."""

    def __init__(self, count: int, work: Callable[[int], Any], context: Any = FORK) -> None:
        self._pipes, self.processes = [], []
        for rank in range(count):
            near, far = context.Pipe()
            process = context.Process(target=_run_generator, args=(work, rank, far), daemon=True)
            process.start()
            far.close()
            self._pipes.append(near)
            self.processes.append(process)

    def step(
        self,
        message: Any = None,
        count: int | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """Send `message` into the first `count` generators, and give what they yield."""
        for pipe in self._pipes[:count]:
            pipe.send(message)
        meanwhile()
        return [pipe.recv() for pipe in self._pipes[:count]]

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def _run_generator(work: Callable[[int], Any], rank: int, pipe: Any) -> None:
    steps = work(rank)
    while True:
        pipe.send(steps.send(pipe.recv()))
