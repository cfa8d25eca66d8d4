"""The figures of a result and of a benchmark."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from epautotune.reports.benchmark import distinct_variants
from epautotune.reports.charts import Cell, Mark, Series, escaped, figure, heat_map, time_chart
from epautotune.reports.fabric import find_stragglers, quantile
from epautotune.reports.report import duration
from epautotune.reports.result import kept_default, knob_labels, knob_text, on_gpu
from epautotune.results.benchmark import CALLS, Benchmark, Scope
from epautotune.results.format import Knobs, RankTimes, Result
from epautotune.space.settings import OPS, Op

HEAT_LEGEND = (
    '<p class="legend"><span class="swatch is-winner">winner</span><span class="swatch is-default">default</span>'
    '<span class="swatch failed">failed</span><span class="swatch">not tried</span></p>'
)


def sm_figure(result: Result) -> str:
    curve = [Mark(point.pair.num_sms, point.time_us) for point in result.sm_curve if point.time_us]
    if not curve:
        return ""
    series = [Series("best found", "curve", curve)]
    for name, style, choice in (("default", "default", result.default), ("winner", "tuned", result)):
        if choice and choice.time_us and not (name == "winner" and kept_default(result)):
            series.append(Series(name, style, [Mark(choice.pair.num_sms, choice.time_us)], joined=False))
    caption = "Dispatch and combine together. The winner and the default were timed afresh."
    return figure("Time against SMs", time_chart(series, "SMs"), caption if result.gain else "")


def rank_figure(ranks: Sequence[RankTimes], result: Result) -> str:
    slow = {rank for straggler in find_stragglers(ranks, on_gpu(result)) for rank in straggler.ranks}
    marks = [
        Mark(rank.rank, median(times), quantile(times, 0.25), quantile(times, 0.75), f"rank {rank.rank}, {rank.host}")
        for rank in ranks
        if (times := rank.samples_us)
    ]
    if not marks:
        return ""
    series = [
        Series("rank", "curve", [mark for mark in marks if mark.x not in slow], joined=False),
        Series("consistently slower", "slow", [mark for mark in marks if mark.x in slow], joined=False),
    ]
    caption = "Each rank's own median and quartiles for the winners. A fault that holds up all ranks does not show."
    return figure("Time by rank", time_chart(series, "rank"), caption)


def _cells(result: Result, op: Op) -> dict[tuple[int, ...], Cell]:
    def place(knobs: Knobs) -> tuple[int, ...]:
        return tuple(getattr(knobs, name) or 0 for name in knob_labels(result))

    cells = {
        place(trial): Cell(trial.time_us, trial.status, detail=trial.cause or "")
        for trial in result.trials
        if trial.op == op
    }
    for role, choice in (("winner", result), ("default", result.default)):
        if cells and choice:
            cell = cells.get(key := place(getattr(choice, op)), Cell())
            cells[key] = replace(cell, roles=(*cell.roles, role))
    return cells


def heat_figure(result: Result, op: Op) -> str:
    """One map of SMs by chunk; with an RDMA chunk too, a map of the two chunks for each SM count."""
    cells = _cells(result, op)
    if not cells:
        return ""
    labels = knob_labels(result)
    names = list(labels)
    best_us = min((cell.time_us for cell in cells.values() if cell.time_us and cell.status == "ok"), default=0)
    columns = {value: knob_text(result, names[1], value) for value in sorted({key[1] for key in cells})}
    if len(names) == 2:
        plain = {(key[0], key[1]): cell for key, cell in cells.items()}
        body = heat_map(plain, best_us, f"SMs \\ {labels[names[1]]}", columns)
    else:
        panels: dict[int, dict[tuple[int, int], Cell]] = defaultdict(dict)
        for (num_sms, nvl_chunk, rdma_chunk), cell in sorted(cells.items(), key=lambda item: item[0]):
            panels[num_sms][rdma_chunk, nvl_chunk] = cell
        body = "".join(_panel(num_sms, panel, best_us, columns) for num_sms, panel in panels.items())
    caption = (
        f"Extra time over the fastest candidate, which took {duration(best_us)}. Darker is faster." if best_us else ""
    )
    return figure(f"{op.capitalize()} candidates", HEAT_LEGEND + body, caption)


def _panel(num_sms: int, cells: dict[tuple[int, int], Cell], best_us: float, columns: dict[int, str]) -> str:
    notable = any(cell.roles or cell.status not in ("ok", "skipped") for cell in cells.values())
    used = {column for _, column in cells} if len(columns) > 32 else columns
    drawing = heat_map(cells, best_us, "RDMA \\ NVL", {column: columns[column] for column in sorted(used)})
    return f"<details{' open' * notable}><summary>{escaped(num_sms)} SMs</summary>{drawing}</details>"


def result_figures(result: Result) -> dict[str, list[str]]:
    return {
        "The search": [*(heat_figure(result, op) for op in OPS), sm_figure(result), rank_figure(result.ranks, result)]
    }


def _curves(benchmark: Benchmark, scope: Scope, title: str) -> str:
    series = [
        Series(
            variant,
            variant,
            [
                Mark(point.num_tokens, timing.time_us, timing.p25_us, timing.p75_us)
                for point in benchmark.points
                if (timing := point.timing(variant, scope))
            ],
        )
        for variant in distinct_variants(benchmark)
    ]
    if not any(one.marks for one in series):
        return ""
    return figure(title, time_chart(series, "tokens per rank", logarithmic=True))


def benchmark_figures(benchmark: Benchmark) -> dict[str, list[str]]:
    result = benchmark.result
    return {
        "Time against tokens": [
            _curves(benchmark, "transfer", "Transfer"),
            _curves(benchmark, "layer", "Whole layer"),
            *(_curves(benchmark, call, call.capitalize()) for call in CALLS),
        ],
        **result_figures(result.model_copy(update={"ranks": benchmark.ranks})),
    }
