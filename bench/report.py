"""Writes the tables and plots of docs/performance.md and the README, from bench/results.

    ./dev bench --record cpu         # measures, into bench/results/cpu/
    python bench/report.py list      # names the figures
    python bench/report.py ratios    # lists the summary's cases, worst first
    python bench/report.py write     # plots need Matplotlib

`write` replaces the table or the picture that follows each of these comments:

    <!-- machines -->
    <!-- table starting rows=subject columns=scenario measure=start scenario="C, (.*)" -->
    <!-- plot starting file=start.svg measure="start|total PSS" x="(\\d+) MB" label=MB -->
    <!-- summary
    "Spawning" starting measure=start subject="spawn.*" ours=".*attached"
    -->

machine=, scenario=, subject= and measure= choose a benchmark's figures, each by a regular
expression for the whole text. A group in it shortens the text to what the group matched.

A figure goes into the first table that chooses it, and it is an error if none does. rows= and
columns= take those four fields, with commas between; measures that share a cell get / between.

A plot has a panel for each measure and a colour for each subject. x= finds a number in each
scenario and draws lines; without it, a lone scenario gets bars.

A summary has a line for each job, and gives the ratios of the subjects that ours= names to the best
of the others. A headline is written alike, and gives the figures of one such pair for each job.
"""

import argparse
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from reporting import tables
from reporting.figures import (
    FIELDS,
    RESULTS,
    Comparison,
    Figure,
    Results,
    compare,
    distinct,
    select,
)

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]
SETTINGS = {
    "machines": set(),
    "table": {"rows", "columns"},
    "plot": {"file", "x", "label", "title"},
    "summary": {"ours"},
    "headline": {"ours"},
}
BLOCK = re.compile(rf"^(<!-- ({'|'.join(SETTINGS)})\b((?s:.*?))-->\n)(?:[|!].*\n)*", re.MULTILINE)

Settings = dict[str, str]


class Writer:
    def __init__(self, results: Results) -> None:
        self._results = results
        self.unshown = {name: dict.fromkeys(found) for name, found in results.figures.items()}
        self.plots: list[tuple[list[Figure], Settings, Path]] = []
        self.comparisons: dict[str, list[Comparison]] = {}

    def _parse(self, kind: str, words: list[str]) -> tuple[str, Settings]:
        settings = dict(word.partition("=")[::2] for word in words[1:])
        if unknown := settings.keys() - SETTINGS[kind] - set(FIELDS):
            raise ValueError(f"a {kind} has no setting {min(unknown)!r}")
        if words[0] not in self._results.figures:
            raise ValueError(f"no machine has results of {words[0]!r}")
        return words[0], settings

    def _choose(self, kind: str, words: list[str]) -> tuple[list[Figure], Settings]:
        name, settings = self._parse(kind, words)
        chosen = select(self._results.figures[name], settings).values()
        return [figure for figure in chosen if not figure.skipped], settings

    def _machines(self) -> str:
        rows = [["Machine", "Hardware", "Measured"]]
        for name, run in self._results.runs.items():
            rows.append([name, run["hardware"], run["date"]])
            if run["unfinished"]:
                rows[-1][-1] += f"; these did not finish: {', '.join(run['unfinished'])}"
        return tables.markdown(rows, "<<<")

    def _table(self, words: list[str]) -> str:
        name, settings = self._parse("table", words)
        unshown, figures = self.unshown[name], self._results.figures[name]
        chosen = select(unshown, settings)
        cases = {figure[:2] for figure in chosen}
        # A subject that was skipped is shown as skipped in every table that has its case.
        chosen = select(
            (x for x in figures if x in chosen or (x.skipped and x[:2] in cases)), settings
        )
        for figure in chosen:
            unshown.pop(figure, None)
        return tables.table(list(chosen.values()), settings)

    def _plot(self, words: list[str], folder: Path) -> str:
        figures, settings = self._choose("plot", words)
        name = settings.get("file", f"{words[0]}.svg")
        self.plots.append((figures, settings, folder / name))
        title = settings.get("title") or ", ".join(distinct(figure.measure for figure in figures))
        return f"![{title}]({name})"

    def _jobs(self, kind: str, lines: str) -> Iterator[tuple[str, list[Figure], list[Comparison]]]:
        for job, *words in filter(None, map(shlex.split, lines.splitlines())):
            try:
                figures, settings = self._choose(kind, words)
                if not (comparisons := list(compare(figures, settings))):
                    raise ValueError("no figure has a peer")
            except ValueError as error:
                raise ValueError(f"{job!r}: {error}") from None
            yield job, figures, comparisons

    def _summary(self, lines: str) -> str:
        jobs = {job: comparisons for job, _, comparisons in self._jobs("summary", lines)}
        self.comparisons |= jobs
        return tables.summary(jobs)

    def _headline(self, lines: str) -> str:
        rows = [["Job", "tenshm", "Peer"]]
        for job, figures, comparisons in self._jobs("headline", lines):
            lead = max(comparisons, key=lambda each: each.ours.unit.endswith("/s"))
            rows.append(tables.headline_row(job, figures, lead))
        return tables.markdown(rows, "<<<")

    def _block(self, kind: str, arguments: str, folder: Path) -> str:
        if kind == "machines":
            return self._machines()
        if kind in ("summary", "headline"):
            return self._summary(arguments) if kind == "summary" else self._headline(arguments)
        words = shlex.split(arguments) or [""]
        return self._table(words) if kind == "table" else self._plot(words, folder)

    def fill(self, page: Path) -> str:
        def replace(block: re.Match[str]) -> str:
            start, kind, arguments = block.groups()
            try:
                return f"{start}{self._block(kind, arguments, page.parent)}\n"
            except (ValueError, re.error) as error:
                raise ValueError(f"{start.splitlines()[0]}: {error}") from None

        return BLOCK.sub(replace, page.read_text())


def write(options: argparse.Namespace) -> None:
    writer = Writer(Results(options.results))
    texts = {page: writer.fill(page) for page in options.pages}
    for name, figures in writer.unshown.items():
        if figures:
            first = ", ".join(map(repr, next(iter(figures))[: len(FIELDS)]))
            raise ValueError(f"no table shows {len(figures)} of {name}'s figures, such as {first}")
    behind = [page for page in texts if page.read_text() != texts[page]]
    if options.check and behind:
        raise ValueError(f"{behind[0]} is behind the results; run `report.py write`")
    for plot in [] if options.check else writer.plots:
        from reporting import plots  # It needs Matplotlib.

        plots.draw(*plot)
    for page in behind:
        page.write_text(texts[page])


def list_figures(options: argparse.Namespace) -> None:
    for name, figures in Results(options.results).figures.items():
        print(name)
        for field in FIELDS:
            print(f"  {field}:", " | ".join(distinct(getattr(each, field) for each in figures)))


def list_ratios(options: argparse.Namespace) -> None:
    writer = Writer(Results(options.results))
    writer.fill(PAGES[0])
    cases = [(each, job) for job, found in writer.comparisons.items() for each in found]
    for each, job in sorted(cases, key=lambda case: case[0].ratio):
        ratio = tables.format_ratio(each.ratio)
        print(f"{ratio:>7}  {each.ours.machine}  {job}, {tables.describe_case(each)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FOLDER")
    verbs = parser.add_subparsers(required=True)
    verbs.add_parser("list").set_defaults(run=list_figures)
    verbs.add_parser("ratios").set_defaults(run=list_ratios)
    verb = verbs.add_parser("write")
    verb.add_argument("pages", nargs="*", type=Path, default=PAGES)
    verb.add_argument("--check", action="store_true", help="only fail if a table would change")
    verb.set_defaults(run=write)

    options = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        options.run(options)
    except (ValueError, OSError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()
