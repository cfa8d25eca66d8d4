"""The figures of a result and of a benchmark."""

from epautotune.reports.benchmark import distinct_variants
from epautotune.reports.charts import Cell, Figure, HeatMap, Mark, Series, TimeChart
from epautotune.reports.fabric import find_stragglers, quartiles
from epautotune.reports.report import duration
from epautotune.reports.result import kept_default, knob_labels, knob_text, on_gpu
from epautotune.results.benchmark import CALLS, Benchmark, Scope
from epautotune.results.format import Knobs, Result
from epautotune.space.settings import OPS, Op


def sm_figure(result: Result) -> Figure | None:
    curve = [Mark(point.pair.num_sms, point.time_us) for point in result.sm_curve if point.time_us]
    if not curve:
        return None
    series = [Series("best found", "curve", curve)]
    for name, style, choice in (("default", "default", result.default), ("winner", "tuned", result)):
        if choice and choice.time_us and not (name == "winner" and kept_default(result)):
            series.append(Series(name, style, [Mark(choice.pair.num_sms, choice.time_us)], joined=False))
    caption = "Dispatch and combine together. The winner and the default were timed afresh."
    return Figure("Time against SMs", TimeChart(series, "SMs"), caption if result.gain else "")


def rank_figure(result: Result) -> Figure | None:
    slow = {rank for straggler in find_stragglers(result.ranks, on_gpu(result)) for rank in straggler.ranks}
    timed = [(rank, quartiles(rank.samples_us)) for rank in result.ranks if rank.samples_us]
    marks = [Mark(rank.rank, mid, (low, high), f"rank {rank.rank}, {rank.host}") for rank, (low, mid, high) in timed]
    if not marks:
        return None
    series = [
        Series("rank", "curve", [mark for mark in marks if mark.x not in slow], joined=False),
        Series("consistently slower", "slow", [mark for mark in marks if mark.x in slow], joined=False),
    ]
    caption = "Each rank's own median and quartiles for the winners. A fault that holds up all ranks does not show."
    return Figure("Time by rank", TimeChart(series, "rank"), caption)


def _cells(result: Result, op: Op) -> dict[tuple[int, ...], Cell]:
    def place(knobs: Knobs) -> tuple[int, ...]:
        return tuple(getattr(knobs, name) or 0 for name in knob_labels(result))

    cells = {place(trial): Cell(trial.time_us, trial.status, trial.cause) for trial in result.trials if trial.op == op}
    for role, choice in (("winner", result), ("default", result.default)):
        if cells and choice:
            cell = cells.get(key := place(getattr(choice, op)), Cell())
            cells[key] = cell._replace(roles=(*cell.roles, role))
    return cells


def heat_figure(result: Result, op: Op) -> Figure | None:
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
    chart = HeatMap(panels, [text for _, text in sorted(columns.items())], corner, best_us)
    caption = f"Extra time over the fastest candidate, which took {duration(best_us)}. Darker is faster."
    return Figure(f"{op.capitalize()} candidates", chart, caption if best_us else "")


def result_figures(result: Result) -> dict[str, list[Figure | None]]:
    return {"The search": [*(heat_figure(result, op) for op in OPS), sm_figure(result), rank_figure(result)]}


def _curves(benchmark: Benchmark, scope: Scope, title: str) -> Figure | None:
    series = []
    for variant in distinct_variants(benchmark):
        timings = ((point.num_tokens, point.timing(variant, scope)) for point in benchmark.points)
        if marks := [Mark(tokens, one.time_us, (one.p25_us, one.p75_us)) for tokens, one in timings if one]:
            series.append(Series(variant, variant, marks))
    return Figure(title, TimeChart(series, "tokens per rank", logarithmic=True)) if series else None


def benchmark_figures(benchmark: Benchmark) -> dict[str, list[Figure | None]]:
    return {
        "Time against tokens": [
            _curves(benchmark, "transfer", "Transfer"),
            _curves(benchmark, "layer", "Whole layer"),
            *(_curves(benchmark, call, call.capitalize()) for call in CALLS),
        ],
        **result_figures(benchmark.result.model_copy(update={"ranks": benchmark.ranks})),
    }
