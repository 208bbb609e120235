"""Figures as tables, in Markdown or for a terminal."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

from reporting.figures import FIELDS, OURS, Comparison, Figure, distinct

Cells = dict[tuple[tuple[str, ...], str], list[Figure]]


def format_value(value: float | None, digits: int = 3) -> str:
    """Three significant digits, which is more than any run repeats."""
    if value is None:
        return "?"
    if abs(value) < 1000 and value == int(value):
        return f"{value:.0f}"
    rounded = float(f"{value:.{digits}g}")
    if abs(rounded) >= 1e6:
        return f"{format_value(rounded / 1e6, digits)}M"
    return f"{rounded:,.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def _format_cell(figures: Sequence[Figure], with_unit: bool = True) -> str:
    if any(figure.skipped for figure in figures):
        return "would not fit"
    if not figures or figures[0].measure == "outcome":  # An outcome is a word, in `unit`.
        return "".join(figure.unit for figure in figures)
    text = " / ".join(format_value(figure.value) for figure in figures)
    return f"{text} {figures[0].unit}" if with_unit else text


def markdown(rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has < or > for each column."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    rule = "|" + "".join("-|" if side == "<" else "-:|" for side in align)
    return "\n".join([lines[0], rule, *lines[1:]])


def _place(figures: Sequence[Figure], rows: Sequence[str], columns: Sequence[str]) -> Cells:
    """Figures may share a cell if they differ in their measure alone."""
    measures = distinct(figure.measure for figure in figures if not figure.skipped)
    cells: Cells = {}
    for figure in figures:
        spread = figure.skipped and "measure" in (*rows, *columns)
        for measure in measures if spread else [figure.measure]:
            named = figure._replace(measure=measure)
            row = tuple(getattr(named, field) for field in rows)
            column = ", ".join(getattr(named, field) for field in columns)
            cell = cells.setdefault((row, column), [])
            if any((x[:3], x.unit) != (figure[:3], figure.unit) for x in cell):
                raise ValueError(f"two figures fall in {(*row, column)}; choose fewer")
            cell.append(figure)
    return cells


def _only_unit(figures: Iterable[Figure]) -> str:
    units = {"" if x.measure == "outcome" else x.unit for x in figures if not x.skipped}
    return units.pop() if len(units) == 1 else ""


def _pivot(figures: Sequence[Figure], rows: list[str], columns: list[str]) -> list[list[str]]:
    """A unit is given once for the table, or else for each column, or else in each cell."""
    cells = _place(figures, rows, columns)
    names = sorted(distinct(name for _, name in cells), key=lambda x: not re.fullmatch(OURS, x))
    if len(columns) > 1:
        groups = distinct(getattr(figure, columns[0]) for figure in figures)
        names.sort(key=lambda name: [name.startswith(f"{x}, ") for x in groups], reverse=True)
    units = {
        name: _only_unit(x for (_, column), cell in cells.items() if column == name for x in cell)
        for name in names
    }
    heading = [field.capitalize() for field in rows]
    if _only_unit(figures) and len(names) > 1:
        heading = [*heading[:-1], f"{heading[-1]} ({_only_unit(figures)})", *names]
    else:
        heading += [f"{name} ({units[name]})" if units[name] else name for name in names]
    return [heading] + [
        [*row, *(_format_cell(cells.get((row, name), []), not units[name]) for name in names)]
        for row in dict.fromkeys(row for row, _ in cells)
    ]


def table(figures: Sequence[Figure], settings: Mapping[str, str]) -> str:
    rows = settings.get("rows", "scenario").split(",")
    columns = settings.get("columns", "subject").split(",")
    if not {*rows, *columns} <= set(FIELDS):
        raise ValueError(f"rows and columns are among {', '.join(FIELDS)}")
    if len({figure.machine for figure in figures}) > 1 and "machine" not in (*rows, *columns):
        rows.insert(0, "machine")
    lines = _pivot(figures, rows, columns)
    return markdown(lines, "<" * len(rows) + ">" * (len(lines[0]) - len(rows)))


def for_terminal(title: str, figures: Sequence[Figure]) -> str:
    """A table for each set of measures, with a row for each scenario and subject."""
    scenarios: dict[str, list[Figure]] = {}
    for figure in figures:
        scenarios.setdefault(figure.scenario, []).append(figure)
    groups: dict[frozenset[str], list[Figure]] = {}
    for own in scenarios.values():
        groups.setdefault(frozenset(x.measure for x in own) - {"skipped"}, []).extend(own)
    lines = [f"\n== {title} =="]
    for measures, group in groups.items():
        rows = _pivot(group, ["scenario", "subject"], ["measure" if measures else "unit"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (f"{x:{'<' if i < 2 else '>'}{widths[i]}}" for i, x in enumerate(row))
            lines.append("  ".join(cells).rstrip())
        lines.append("")
    return "\n".join(lines)


def format_ratio(ratio: float) -> str:
    return f"{format_value(ratio, 2)}x"


def describe_case(comparison: Comparison) -> str:
    return f"{comparison.ours.scenario}: {comparison.ours.subject} beside {comparison.peer.subject}"


def summary(jobs: Mapping[str, Sequence[Comparison]]) -> str:
    """A row for each job and machine. A ratio is bold where the peer is ahead."""
    rows = [["Job", "Machine", "Cases", "Best", "Median", "Worst", "The worst case"]]
    for job, comparisons in jobs.items():
        for machine in distinct(each.ours.machine for each in comparisons):
            own = [each for each in comparisons if each.ours.machine == machine]
            ratios = [each.ratio for each in own]
            shown = [
                f"**{format_ratio(ratio)}**" if ratio < 1 else format_ratio(ratio)
                for ratio in (max(ratios), statistics.median(ratios), min(ratios))
            ]
            worst = min(own, key=lambda each: each.ratio)
            rows.append([job, machine, str(len(own)), *shown, describe_case(worst)])
    return markdown(rows, "<<>>>><")


def headline_row(job: str, figures: Sequence[Figure], lead: Comparison) -> list[str]:
    """`lead` gives each side's first figure, and its other measures follow."""

    def side(first: Figure) -> str:
        rest = [figure for figure in figures if figure[:3] == first[:3] and figure != first]
        return " in ".join(_format_cell([figure]) for figure in (first, *rest))

    return [job, side(lead.ours), f"{lead.peer.subject}: {side(lead.peer)}"]
