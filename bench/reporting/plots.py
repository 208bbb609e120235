"""Draws report.py's plots. The same figures always give the same file."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.figure  # type: ignore[import-not-found, unused-ignore]
import matplotlib.ticker  # type: ignore[import-not-found, unused-ignore]

from reporting.figures import Figure, distinct

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MARKERS = "os^Dv<>P"
STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}
Styles = Mapping[str, Mapping[str, str]]


def _tick_text(value: float, _position: object) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e4, "k"):
        if value >= size:
            return f"{value / (1e3 if suffix == 'k' else size):g}{suffix}"
    return f"{value:g}"


def _label_logarithmic(axis: Any) -> None:
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 100 else (1, 2, 5)
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter(_tick_text)
    axis.set_minor_locator(matplotlib.ticker.NullLocator())


def _number_in(scenario: str, pattern: str) -> float:
    if not (match := re.search(pattern, scenario)):
        raise ValueError(f"x={pattern!r} finds no number in {scenario!r}")
    return float(match[match.lastindex or 0])


def _draw_lines(
    panel: Any, figures: Sequence[Figure], styles: Styles, settings: Mapping[str, str]
) -> None:
    for subject, style in styles.items():
        own = [figure for figure in figures if figure.subject == subject]
        points = sorted((_number_in(each.scenario, settings["x"]), each.value) for each in own)
        if len({x for x, _ in points}) < len(points):
            raise ValueError(f"two scenarios of {subject!r} have the same x; choose fewer")
        panel.loglog([x for x, _ in points], [y for _, y in points], ms=4, label=subject, **style)
    panel.set_xlabel(settings.get("label", ""))
    _label_logarithmic(panel.xaxis)
    _label_logarithmic(panel.yaxis)


def _draw_bars(panel: Any, figures: Sequence[Figure], styles: Styles) -> None:
    """For one scenario: a bar for each subject, on a linear scale, with its figure beside it."""
    subjects = list(styles)
    rows = [subjects.index(figure.subject) for figure in figures]
    colours = [COLOURS[0 if each.subject.startswith("tenshm") else -1] for each in figures]
    bars = panel.barh(rows, [figure.value for figure in figures], 0.6, color=colours)
    panel.bar_label(bars, fmt=lambda value: f"{float(f'{value:.3g}'):,.10g}", padding=3)
    panel.set_yticks(range(len(subjects)), subjects)
    panel.set_ylim(len(subjects) - 0.5, -0.5)
    panel.margins(x=0.25)
    panel.set_xticks([])
    panel.label_outer()


def draw(figures: Sequence[Figure], settings: Mapping[str, str], path: Path) -> None:
    figures = [figure for figure in figures if figure.value and figure.value > 0]
    titles = [f"{figure.measure} ({figure.unit})" for figure in figures]
    subjects = distinct(figure.subject for figure in figures)
    pairs = itertools.cycle(zip(COLOURS, MARKERS, strict=True))
    styles = {s: {"color": c, "marker": m} for s, (c, m) in zip(subjects, pairs, strict=False)}
    lines = "x" in settings
    if not lines and len({figure.scenario for figure in figures}) > 1:
        raise ValueError(f"{path.name} has several scenarios, and so needs x=")

    with matplotlib.rc_context(STYLE):
        height = 3.2 if lines else 1.2 + 0.35 * len(subjects)
        picture = matplotlib.figure.Figure((8, height), layout="constrained")
        panels = picture.subplots(1, len(set(titles)), squeeze=False)[0]
        for panel, title in zip(panels, distinct(titles), strict=True):
            own = [figure for figure, its in zip(figures, titles, strict=True) if its == title]
            if lines:
                _draw_lines(panel, own, styles, settings)
            else:
                _draw_bars(panel, own, styles)
            panel.set_title(title, fontsize=9, loc="left")
            panel.grid(axis="both" if lines else "x", color="#dddddd")
            panel.spines[["top", "right"]].set_visible(False)
        if lines:
            legend = panels[0].get_legend_handles_labels()
            picture.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
        if "title" in settings:
            picture.suptitle(settings["title"], fontsize=10)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.savefig(path, dpi=110, metadata={"Date": None})
