"""Charts as plain data and coordinates, which `page.html` draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

HEAT_STEPS = (1.02, 1.05, 1.1, 1.2, 1.4, 2.0)  # time over the op's best; each step is a paler shade


class Mark(NamedTuple):
    x: float
    time_us: float
    range_us: tuple[float, ...] = ()  # the ends of its bar
    label: str = ""


class Series(NamedTuple):
    name: str
    style: str  # a class of the style sheet
    marks: Sequence[Mark]
    joined: bool = True


class TimeChart:
    """Time against a number. By default linear time axes start at zero, so that differences keep their true size."""

    width, height = 480, 270
    left, right, top, bottom = 64, 462, 12, 228  # the edges of the grid

    def __init__(
        self, series: Sequence[Series], x_label: str, logarithmic: bool = False, from_zero: bool = True
    ) -> None:
        self.series, self.x_label, self.logarithmic = [one for one in series if one.marks], x_label, logarithmic
        marks = [mark for one in series for mark in one.marks]
        times = [max(time_us, 0.1) for mark in marks for time_us in (mark.time_us, *mark.range_us)]
        low_us = min(times) if logarithmic or not from_zero else 0
        self.ticks = (_log_ticks if logarithmic else _time_ticks)(low_us, max(times))
        self.xs = sorted({mark.x for mark in marks})

    def across(self, x: float) -> float:
        return self._place(x, self.xs, self.left + 16, self.right - 16)

    def down(self, time_us: float) -> float:
        return self._place(time_us, self.ticks, self.bottom, self.top)

    def labelled_xs(self) -> list[float]:
        """Return the x values whose labels do not run into each other."""
        kept = self.xs[:1]
        for x in self.xs:
            if self.across(x) - self.across(kept[-1]) >= 8 * len(f"{x:,}") + 4:
                kept.append(x)
        return kept

    def _place(self, value: float, axis: Sequence[float], start: int, end: int) -> float:
        value, first, last = (math.log(max(n, 0.1)) if self.logarithmic else n for n in (value, axis[0], axis[-1]))
        return round(start + (end - start) * ((value - first) / (last - first) if last > first else 0.5), 1)


def _time_ticks(low_us: float, top_us: float) -> list[float]:
    rough = max(top_us - low_us, top_us / 100, 1.0) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(int(low_us / step), int(max(top_us, 1.0) / step) + 2)]


def _log_ticks(low_us: float, top_us: float) -> list[float]:
    powers = range(math.floor(math.log10(low_us)), math.ceil(math.log10(top_us)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 6 else (1,))]
    first = max(index for index, tick in enumerate(ticks) if tick <= low_us or not index)
    return ticks[first : next(index for index, tick in enumerate(ticks) if tick > top_us) + 1]


class Cell(NamedTuple):
    time_us: float | None = None
    status: str = "ok"
    cause: str | None = None
    roles: tuple[str, ...] = ()  # "winner", "baseline", "default"

    def shade_and_text(self, best_us: float) -> tuple[str, str]:
        if self.status == "ok" and self.time_us:
            ratio = self.time_us / best_us
            text = f"+{ratio - 1:.0%}" if ratio < 1.99 else f"{ratio:.1f}x" if ratio < 100 else ">99x"
            return f"heat{sum(ratio > step for step in HEAT_STEPS)}", text
        return ("untimed", "") if self.status in ("ok", "skipped") else ("failed", self.status)


class HeatMap(NamedTuple):
    """How much slower than `best_us` each candidate is."""

    panels: dict[str, dict[str, dict[str, Cell]]]  # by the headings of panel, row and column
    columns: list[str]
    corner: str
    best_us: float
    roles: tuple[str, ...]  # for the legend

    def layout(self, panel: str) -> tuple[list[str], bool]:
        """Return a panel's columns, and whether it starts open, as it holds a cell with a role or a failure."""
        cells = [item for row in self.panels[panel].values() for item in row.items()]
        used = dict(cells) if len(self.columns) > 32 else self.columns
        notable = any(cell.roles or cell.status not in ("ok", "skipped") for _, cell in cells)
        return [column for column in self.columns if column in used], notable


class Figure(NamedTuple):
    title: str
    chart: TimeChart | HeatMap
    caption: str = ""


Sections = dict[str, list[Figure | None]]  # by their headings


def time_figure(title: str, series: list[Series], x_label: str, caption: str = "", **axes: bool) -> Figure | None:
    """Chart the series, unless they have no marks."""
    return Figure(title, TimeChart(series, x_label, **axes), caption) if any(one.marks for one in series) else None
