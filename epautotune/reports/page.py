"""A report as one HTML page that loads nothing and runs nothing, and its charts, which `page.html` draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from epautotune.reports.report import Report, duration, printable
from epautotune.reports.result import choices, knob_labels, knob_text, step_roles
from epautotune.results.benchmark import CALLS, Benchmark, Scope, Variant, result_of
from epautotune.results.format import Knobs, Result, Steps
from epautotune.space.settings import OPS, Op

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


def render_page(report: Report, figures: Sections) -> str:
    import jinja2  # which a report in the terminal need not wait for

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("epautotune.reports", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["duration"] = duration
    return templates.get_template("page.html").render(report=report, figures=figures)


def _step_marks(result: Result, role: str | None = None) -> list[Mark]:
    """Mark the timed finalists, or the one with a role. A bar is the interval of the gain, as a time."""
    steps, marks = result.steps or Steps(), []
    for own, point in zip(step_roles(result), steps.points, strict=True):
        if point.step_s and role in (None, own):
            gains = () if own == "baseline" or point.low is None or point.high is None else (point.high, point.low)
            ends = tuple(1e6 * steps.baseline_step_s * (1 - gain) for gain in gains if steps.baseline_step_s)
            marks.append(Mark(point.num_sms, 1e6 * point.step_s, ends, f"{point.num_sms} SMs"))
    return marks


def _step_figure(result: Result) -> Figure | None:
    series = [Series("finalist", "curve", _step_marks(result))]
    series += [Series(role, role, _step_marks(result, role), joined=False) for role in ("baseline", "winner")]
    caption = "A bar is the interval of the difference from the baseline. The axis need not start at zero."
    return time_figure("Step time against SMs", series, "SMs", caption, from_zero=False)


def _sm_marks(result: Result) -> list[Mark]:
    return [Mark(point.pair.num_sms, point.time_us) for point in result.sm_curve if point.time_us]


def _sm_figure(result: Result) -> Figure | None:
    series = [Series("best found", "curve", curve := _sm_marks(result))]
    for role, choice in reversed(choices(result).items()):
        if curve and choice.time_us:
            series.append(Series(role, role, [Mark(choice.pair.num_sms, choice.time_us)], joined=False))
    caption = "Dispatch and combine together. The winner and the baseline were timed afresh."
    return time_figure("Transfer time against SMs", series, "SMs", caption if result.gain else "")


def _cells(result: Result, op: Op) -> dict[tuple[int, ...], Cell]:
    def place(knobs: Knobs) -> tuple[int, ...]:
        return tuple(getattr(knobs, name) or 0 for name in knob_labels(result))

    cells = {place(trial): Cell(trial.time_us, trial.status, trial.cause) for trial in result.trials if trial.op == op}
    for role, choice in choices(result).items() if cells else ():
        cell = cells.get(key := place(getattr(choice, op)), Cell())
        cells[key] = cell._replace(roles=(*cell.roles, role))
    return cells


def _heat_figure(result: Result, op: Op) -> Figure | None:
    """Map SMs by the second knob. With more, map the third by the second for each SM count and value of the rest."""
    if not (cells := _cells(result, op)):
        return None
    labels = knob_labels(result)
    names = list(labels)
    row, column = names[2 if len(names) > 2 else 0], names[1:2]
    panels: dict[str, dict[str, dict[str, Cell]]] = {}
    columns = {}
    for key in sorted(cells, key=lambda key: (key[0], key[3:], key[2:3])):
        texts = {name: knob_text(result, name, value) for name, value in zip(names, key, strict=True)}
        heading = [f"{key[0]} SMs", *(f"{labels[name]} {texts[name]}" for name in names[3:])] if names[2:] else []
        columns[key[1:2]] = texts[column[0]] if column else ""
        panels.setdefault(", ".join(heading), {}).setdefault(texts[row], {})[columns[key[1:2]]] = cells[key]
    best_us = min((cell.time_us for cell in cells.values() if cell.time_us and cell.status == "ok"), default=0)
    corner = " \\ ".join(labels[name] for name in (row, *column))
    chart = HeatMap(panels, [text for _, text in sorted(columns.items())], corner, best_us, tuple(choices(result)))
    caption = f"Extra time over the fastest candidate, which took {duration(best_us)}. Darker is faster."
    return Figure(f"{op.capitalize()} candidates", chart, caption if best_us else "")


def _token_marks(benchmark: Benchmark, variant: Variant, scope: Scope) -> list[Mark]:
    timings = ((point.num_tokens, point.timing(variant, scope)) for point in benchmark.points)
    return [Mark(tokens, one.time_us, (one.p25_us, one.p75_us)) for tokens, one in timings if one]


def _token_figure(benchmark: Benchmark, scope: Scope) -> Figure | None:
    series = [Series(variant, variant, _token_marks(benchmark, variant, scope)) for variant in benchmark.variants]
    return time_figure(scope.capitalize(), series, "tokens per rank", logarithmic=True)


def figures_of(record: Result | Benchmark) -> Sections:
    result = result_of(record)
    sections = {
        "What SMs are worth": [_step_figure(result), _sm_figure(result)],
        "The search": [_heat_figure(result, op) for op in OPS],
    }
    if isinstance(record, Result):
        return sections
    scopes: list[Scope] = ["transfer", "layer", *CALLS]
    return {"Time against tokens": [_token_figure(record, scope) for scope in scopes], **sections}


def comparison_figures(a: Result | Benchmark, b: Result | Benchmark) -> Sections:
    """Draw the curves that both files have together, and then each file's own figures."""

    def together(title: str, x_label: str, marks: list[list[Mark]]) -> Figure | None:
        series = [Series("A", "curve", marks[0]), Series("B", "tuned", marks[1])]
        return time_figure(title, series, x_label, logarithmic=x_label != "SMs") if all(marks) else None

    tokens = [_token_marks(one, "tuned", "transfer") if isinstance(one, Benchmark) else [] for one in (a, b)]
    figures = [
        together("Step time against SMs", "SMs", [_step_marks(result_of(one)) for one in (a, b)]),
        together("Transfer time against SMs", "SMs", [_sm_marks(result_of(one)) for one in (a, b)]),
        together("Transfer", "tokens per rank", tokens),
    ]
    own = {f"{name}: {title}": drawn for name, one in (("A", a), ("B", b)) for title, drawn in figures_of(one).items()}
    return {"A and B": figures, **own}
