"""What a case would give if calls cost nothing."""

import contextlib
from functools import partial

import harness
import numpy as np
import torch

from serving.models import ours
from serving.models.connect_four import COLUMNS
from serving.models.crowd import Crowd, Figures, Run
from serving.models.graphs import Graph

LAUNCHES_BETWEEN_WAITS = 20
MOST_SECONDS = 0.3  # The rate of a lone graph hardly varies.


def network_alone(run: Run) -> Figures:
    """One graph on all the rows that the workers can have in flight, already on the device."""
    case = run.case
    rows = case.workers * case.rows * (ours.CALLS_IN_FLIGHT if case.searches else 1)
    batch = [torch.from_numpy(np.stack([row] * rows)).to(run.device) for row in case.requests(0)[0]]
    graph = Graph(partial(case.build(run.device), *batch), run.device)

    def rate(seconds: float) -> float:
        launches, started = 0, harness.now()
        while not launches or harness.now() < started + min(seconds, MOST_SECONDS):
            for _ in range(LAUNCHES_BETWEEN_WAITS):
                graph.launch()
            graph.wait()
            launches += LAUNCHES_BETWEEN_WAITS
        return launches * rows / (harness.now() - started)

    rate(run.timing.warm_up)
    return [("throughput", rate(run.timing.seconds), "rows/s"), ("mean batch", rows, "rows")]


def search_alone(run: Run) -> Figures:
    """The workers search with no network: all moves are as likely, and all positions even."""
    case = run.case
    answer = np.full((case.rows, COLUMNS), 1 / COLUMNS), np.zeros(case.rows)
    crowd = Crowd(run, lambda rank, _: ours.search(case, rank, lambda *_: answer))
    with contextlib.closing(crowd):
        return crowd.measure()
