"""Charts as inline SVG and HTML. Every text passes through `escaped`."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from epautotune.reports.report import duration, printable

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 64, 18, 12, 42
MAX_CELLS = 4096
HEAT_STEPS = (1.02, 1.05, 1.1, 1.2, 1.4, 2.0)  # time over the op's best; each step is a paler shade


class Mark(NamedTuple):
    x: float
    time_us: float
    low_us: float | None = None
    high_us: float | None = None
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str  # a class of the style sheet
    marks: Sequence[Mark]
    joined: bool = True


@dataclass(frozen=True)
class Cell:
    time_us: float | None = None
    status: str = "ok"
    roles: tuple[str, ...] = ()  # "winner", "default"
    detail: str = ""


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def figure(title: str, body: str, caption: str = "") -> str:
    note = f'<p class="caption">{escaped(caption)}</p>' if caption else ""
    return f"<figure><figcaption>{escaped(title)}</figcaption>{body}{note}</figure>"


def _time_ticks(top_us: float) -> list[float]:
    rough = max(top_us, 1.0) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(int(max(top_us, 1.0) / step) + 2)]


def _log_ticks(low_us: float, top_us: float) -> list[float]:
    powers = range(math.floor(math.log10(low_us)), math.ceil(math.log10(top_us)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 6 else (1,))]
    first = max(index for index, tick in enumerate(ticks) if tick <= low_us or not index)
    return ticks[first : next(index for index, tick in enumerate(ticks) if tick > top_us) + 1]


def time_chart(series: Sequence[Series], x_label: str, logarithmic: bool = False) -> str:
    """Time against a number. Linear time axes start at zero, so that differences keep their true size."""
    series = [one for one in series if one.marks]
    marks = [mark for one in series for mark in one.marks]
    times = [max(value, 0.1) for mark in marks for value in mark[1:4] if isinstance(value, float | int)]
    ticks = _log_ticks(min(times), max(times)) if logarithmic else _time_ticks(max(times))
    xs = sorted({mark.x for mark in marks})

    def share(value: float, first: float, last: float) -> float:
        if logarithmic:
            value, first, last = (math.log(max(number, 0.1)) for number in (value, first, last))
        return (value - first) / (last - first) if last > first else 0.5

    def across(x: float) -> float:
        return round(LEFT + 16 + (WIDTH - LEFT - RIGHT - 32) * share(x, xs[0], xs[-1]), 1)

    def down(time_us: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * share(time_us, ticks[0], ticks[-1]), 1)

    unit, scale = ("ms", 1e3) if ticks[-1] > 1e3 else ("us", 1)
    parts = [f'<text x="{(LEFT + WIDTH) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escaped(x_label)}</text>']
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{LEFT} {down(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{down(tick) + 4}" text-anchor="end">{tick / scale:g} {unit}</text>')
    labelled = -math.inf
    for x in xs:
        if across(x) - labelled >= 8 * len(f"{x:,}") + 4:
            labelled = across(x)
            parts.append(f'<text x="{labelled}" y="{HEIGHT - BOTTOM + 17}" text-anchor="middle">{x:,}</text>')
    for one in series:
        parts.append(f'<g class="{one.style}">')
        if one.joined:
            points = " ".join(f"{across(mark.x)},{down(mark.time_us)}" for mark in sorted(one.marks, key=_x))
            parts.append(f'<polyline points="{points}"/>')
        for mark in one.marks:
            if mark.low_us is not None and mark.high_us is not None:
                parts.append(f'<path d="M{across(mark.x)} {down(mark.low_us)}V{down(mark.high_us)}"/>')
            tip = escaped(f"{mark.label or one.name}: {duration(mark.time_us)}")
            radius = 3 if one.joined or len(xs) > 16 else 5
            parts.append(
                f'<circle cx="{across(mark.x)}" cy="{down(mark.time_us)}" r="{radius}"><title>{tip}</title></circle>'
            )
        parts.append("</g>")
    legend = "".join(f'<span class="key {one.style}">{escaped(one.name)}</span>' for one in series)
    label = escaped(f"Time against {x_label}")
    drawing = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f'<p class="legend">{legend}</p>{drawing}'


def _x(mark: Mark) -> float:
    return mark.x


def heat_map(cells: Mapping[tuple[int, int], Cell], best_us: float, corner: str, columns: Mapping[int, str]) -> str:
    """`cells` are keyed by row and column. Each shows how much slower than `best_us` it is."""
    rows = sorted({row for row, _ in cells})
    if len(rows) * len(columns) > MAX_CELLS:
        return '<p class="caption">Too many candidates to draw.</p>'
    head = "".join(f"<th>{escaped(name)}</th>" for name in columns.values())
    body = "".join(
        f"<tr><th>{row}</th>{''.join(_cell(cells.get((row, column)), best_us) for column in columns)}</tr>"
        for row in rows
    )
    table = f'<table class="heat"><tr><th class="corner">{escaped(corner)}</th>{head}</tr>{body}</table>'
    return f'<div class="scroll">{table}</div>'


def _cell(cell: Cell | None, best_us: float) -> str:
    if cell is None:
        return "<td></td>"
    if cell.status == "ok" and cell.time_us and best_us > 0:
        ratio = cell.time_us / best_us
        shade = f"heat{sum(ratio > step for step in HEAT_STEPS)}"
        text = f"+{ratio - 1:.0%}" if ratio < 1.99 else f"{ratio:.1f}x" if ratio < 100 else ">99x"
    else:
        shade, text = ("untimed", "") if cell.status in ("ok", "skipped") else ("failed", cell.status)
    tip = escaped(", ".join(filter(None, [*cell.roles, duration(cell.time_us), cell.detail])))
    return f'<td class="{" ".join([shade, *(f"is-{role}" for role in cell.roles)])}" title="{tip}">{escaped(text)}</td>'
