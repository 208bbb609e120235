"""One owner after another takes a server's name, while callers call it without pause."""

import contextlib
import os
import sys
import time
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from harness.benchmark import Benchmark
from harness.workers import FORK, Workers

import tenshm
from serving.calls import processes

NAME = "replaced"
REPLACEMENTS, CALLERS = 100, 4
SECONDS_TO_SERVE, SECONDS_TO_END = 0.01, 5
SUBJECTS = ("tenshm",)


class Tally(NamedTuple):
    answered: int
    failed: int
    wrong: int
    longest_pause: float


def _start_owner(generation: int) -> Any:
    """A request is [caller, number, 0], and the answer has the owner's generation in the last."""
    mark = np.array([0, 0, generation])
    arguments = NAME, lambda rows: rows + mark, mark
    owner = FORK.Process(target=processes.serve, args=arguments, daemon=True)
    owner.start()
    return owner


def _call(stop: Any, rank: int) -> Generator[Tally | None, None, None]:
    client = tenshm.Client(NAME, processes.SECONDS_TO_CONNECT)
    yield None
    answered = failed = wrong = generation = 0
    last_answer, longest_pause = harness.now(), 0.0
    while not stop.value:
        request = [rank, answered + failed, 0]
        try:
            answer = client.call(np.array(request), timeout=SECONDS_TO_END).output.tolist()
        except Exception as error:
            if not failed:
                print(f"caller {rank} first failed with {error!r}", file=sys.stderr)
            failed += 1
            continue
        # Once a caller has reached an owner, an answer from an earlier one is wrong too.
        wrong += answer[:2] != request[:2] or answer[2] < generation
        answered, generation, now = answered + 1, answer[2], harness.now()
        last_answer, longest_pause = now, max(longest_pause, now - last_answer)
    yield Tally(answered, failed, wrong, max(longest_pause, harness.now() - last_answer))


def _files_left() -> int:
    """The server's files in shared memory, once the keeper has had time to remove them."""
    deadline = harness.now() + SECONDS_TO_END
    while True:
        files = list(Path("/dev/shm").glob(f"*{os.environ['TENSHM_NAMESPACE']}*{NAME}*"))
        if not files or harness.now() > deadline:
            return len(files)
        time.sleep(0.01)


def measure(benchmark: Benchmark, scenario: str, _: Sequence[str]) -> None:
    stop, owners = FORK.RawValue("b"), [_start_owner(0)]

    def replace_owners() -> None:
        for generation in range(1, 1 + REPLACEMENTS):
            owners.append(_start_owner(generation))
            owners[-2].join(SECONDS_TO_END)
            if owners[-2].exitcode != 0:
                raise ChildProcessError(f"owner {generation - 1} did not end well when replaced")
            time.sleep(SECONDS_TO_SERVE)
        stop.value = True

    try:
        with contextlib.closing(Workers(CALLERS, partial(_call, stop))) as callers:
            callers.step()
            answered, failed, wrong, pauses = zip(
                *callers.step(meanwhile=replace_owners), strict=True
            )
    finally:
        for owner in owners[-2:]:
            owner.kill()
            owner.join()
    add = partial(benchmark.add, scenario, *SUBJECTS)
    for name, counts in ("answered", answered), ("failed", failed), ("wrong", wrong):
        add(name, sum(counts), "calls")
    add("longest pause", 1e3 * max(pauses), "ms")
    add("left behind", _files_left(), "files")
