"""Calls on the CPU: their cost, and how they fare under load, in overload and in rollouts."""

import itertools
import sys
from collections.abc import Callable, Collection, Sequence

from harness.benchmark import Benchmark

from serving import selection
from serving.calls import cost, overload, replacement, round_trips

# This is given the scenario's name and the chosen subjects, and reports their figures.
Measure = Callable[[Benchmark, str, Sequence[str]], None]

SCENARIOS: dict[str, tuple[Measure, Collection[str]]] = {
    "round trips, idle": (round_trips.compare, round_trips.SUBJECTS),
    "round trips, a busy process on each core": (round_trips.when_busy, round_trips.SUBJECTS),
    "round trips, a quota of half a core": (round_trips.under_quota, round_trips.SUBJECTS),
    "cost, blocking": (cost.blocking, cost.SUBJECTS),
    "cost, with submit": (cost.with_submit, cost.SUBJECTS),
    "overload, closed loop": (overload.closed_loop, overload.SUBJECTS),
    "overload, open loop": (overload.open_loop, overload.SUBJECTS),
    "overload, open loop with submit": (overload.open_loop_with_submit, overload.SUBJECTS),
    f"{replacement.REPLACEMENTS} replacements": (replacement.measure, replacement.SUBJECTS),
}


def main() -> int:
    parser = selection.Parser(__doc__)
    text = "how long each subject is timed, or each period of an overload lasts"
    parser.add_argument("--seconds", type=float, default=0.9, help=text)
    benchmark = Benchmark("calls", parser)
    scenarios = parser.choose(benchmark.options.only, SCENARIOS)
    offered = dict.fromkeys(itertools.chain(*(SCENARIOS[name][1] for name in scenarios)))
    wanted = parser.choose(benchmark.options.subjects, offered)
    for scenario in scenarios:
        measure, subjects = SCENARIOS[scenario]
        if chosen := [subject for subject in subjects if subject in wanted]:
            with benchmark.part(scenario):
                measure(benchmark, scenario, chosen)
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
