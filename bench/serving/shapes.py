"""Serving other numbers of workers, rows and networks through each interface, beside a peer."""

import itertools
import sys
from collections.abc import Callable
from functools import partial

import harness
from harness.benchmark import Benchmark, figures_of

from serving import batching_server, ours, selection
from serving.callers import Callers, Case, Form, Job, summarise, time_calls

CPU_CASES = (
    Case(1, 1, (1000, 1000)),
    Case(100, 1, (4, 64, 64, 2)),
    Case(16, 1, (784, 512, 512, 10)),
    Case(4, 1, (262144, 10)),
    Case(4, 272, (1000, 1000)),
    Case(1000, 1, (1000, 1000)),
)
GPU_CASES = (
    Case(1, 1, (1000, 1000)),
    Case(100, 1, (4, 64, 64, 2)),
    Case(16, 1, (784, 512, 512, 10)),
    Case(100, 1, (4096, 4096)),
    Case(15, 1, (262144, 10)),
    Case(15, 16, (16384, 10)),
    Case(30, 1024, (1000, 1000)),
    Case(30, 1024, (784, 512, 512, 10)),
    Case(15, 1024, (1000, 2000, 2000, 10)),
    Case(1000, 1, (1000, 1000)),
)
FORMS: dict[Form, tuple[str, ...]] = {
    ours.dense_server: ("tenshm, Client",),
    ours.function: ("tenshm, function",),
    ours.pinned_function: ("tenshm, function, pinned",),
    ours.shared_module: ("tenshm.torch",),
    batching_server.serve: batching_server.SUBJECTS,
    batching_server.serve_function: batching_server.FUNCTION_SUBJECTS,
}
C, C_BY_RANGE, COMMAND = "tenshm, C", "tenshm, C by range", "tenshm eval"
NO_SERVER = "PyTorch, no server"
LIMITS = COPIES, PRODUCTS = "limit: copies", "limit: products"
SUBJECTS = C, C_BY_RANGE, COMMAND, *itertools.chain(*FORMS.values()), NO_SERVER, *LIMITS
MEASURES = "throughput", "round trip p50", "round trip p99"
LIMIT_SECONDS = 30


class Trial:
    """The chosen subjects on one case."""

    def __init__(
        self, benchmark: Benchmark, callers: Callers, case: Case, subjects: set[str]
    ) -> None:
        self._benchmark, self._callers, self._case = benchmark, callers, case
        self._subjects = subjects
        self._job = Job(case, benchmark.device)
        self._seconds: float = benchmark.options.seconds or (0.3 if benchmark.on_gpu else 0.8)
        self._add = partial(benchmark.add, str(case))
        self._rates_in_c: dict[str, float] = {}

    def _time_c(self, *options: str) -> None:
        case, shape = self._case, ",".join(map(str, self._case.widths))
        command = ["bench/serving/dense", "--json", "--quick", f"--device={self._job.device}"]
        command += [f"--workers={case.workers}", f"--rows={case.rows}", f"--shape={shape}"]
        rows = figures_of(
            [*command, *options, f"--seconds={self._seconds}"], LIMIT_SECONDS + self._seconds
        )
        figures = {row["measure"]: row for row in rows}
        for row in map(figures.__getitem__, MEASURES):
            self._add(row["subject"], row["measure"], row["value"], row["unit"])
        self._rates_in_c[row["subject"]] = figures["throughput"]["value"]

    def _time_command(self) -> None:
        rate = ours.eval_rate(self._job, max(self._rates_in_c.values(), default=0) * self._seconds)
        self._add(COMMAND, "throughput", rate, "rows/s")

    def _time_form(self, form: Form) -> None:
        with self._callers.calling(form, self._job) as subjects:
            chosen = [subject for subject in subjects if subject in self._subjects]
            timings = {x: self._callers.time(self._job, x, self._seconds) for x in chosen}
        for subject, timing in timings.items():
            for figure in summarise(self._job, timing, self._seconds):
                self._add(subject, *figure)

    def _time_without_server(self) -> None:
        """A lone worker needs no server, so time the model in its own process too."""
        call = partial(self._job.through_torch(), self._case.request(0))
        timing = time_calls(call, harness.now(), self._seconds)
        for figure in summarise(self._job, [timing], self._seconds):
            self._add(NO_SERVER, *figure)

    def _time_hardware_limits(self) -> None:
        from serving import hardware_limits  # It imports torch.

        limits = {COPIES: hardware_limits.copies_alone(self._case.widths)}
        if self._case.rows > 1:  # The speed of large products is no limit on single rows.
            limits[PRODUCTS] = hardware_limits.products_alone(self._case.widths)
        for subject, rate in limits.items():
            self._add(subject, "throughput", rate, "rows/s")
        for subject, rate in self._rates_in_c.items():
            self._add(subject, "share of the limit", 100 * rate / min(limits.values()), "%")

    def run(self) -> None:
        case, on_gpu, large = (
            self._case,
            self._benchmark.on_gpu,
            batching_server.is_large(self._case),
        )
        steps: list[tuple[tuple[str, ...], bool, Callable[[], None]]] = [
            ((C, COMMAND), True, self._time_c),  # C's rate sets the size of the command's input.
            ((C_BY_RANGE,), large, partial(self._time_c, "--by-range")),
            (LIMITS, large and on_gpu, self._time_hardware_limits),
            ((COMMAND,), True, self._time_command),
        ]
        for form, subjects in FORMS.items():
            # On the CPU nothing is pinned, and the Python server itself calls the function.
            suits = on_gpu or form not in (batching_server.serve_function, ours.pinned_function)
            steps.append((subjects, suits, partial(self._time_form, form)))
        steps.append(((NO_SERVER,), case.workers == 1, self._time_without_server))
        for subjects, suits, step in steps:
            if suits and self._subjects.intersection(subjects):
                with self._benchmark.part(case):
                    step()


def main() -> int:
    parser = selection.Parser(__doc__)
    parser.add_argument("--seconds", type=float, help="how long each subject runs")
    benchmark = Benchmark("serving", parser)
    chosen = parser.choose(benchmark.options.only, GPU_CASES if benchmark.on_gpu else CPU_CASES)
    subjects = set(parser.choose(benchmark.options.subjects, SUBJECTS))

    batching_server.Slots(chosen)
    callers = Callers(max(case.workers for case in chosen))
    for case in chosen:
        Trial(benchmark, callers, case, subjects).run()
    callers.close()
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
