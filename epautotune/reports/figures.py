"""The figures of a result and of a benchmark."""

from epautotune.reports.charts import Cell, Figure, HeatMap, Mark, Sections, Series, time_figure
from epautotune.reports.report import duration
from epautotune.reports.result import choices, knob_labels, knob_text, step_roles
from epautotune.results.benchmark import CALLS, Benchmark, Scope, Variant, result_of
from epautotune.results.format import Knobs, Result, Steps
from epautotune.space.settings import OPS, Op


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
