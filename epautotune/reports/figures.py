"""The figures of a result and of a benchmark."""

from statistics import median

from epautotune.reports.benchmark import distinct_variants
from epautotune.reports.charts import Cell, Figure, HeatMap, Mark, Series, TimeChart
from epautotune.reports.fabric import find_stragglers, quartiles
from epautotune.reports.report import duration
from epautotune.reports.result import baseline_name, choices, knob_labels, knob_text, on_gpu
from epautotune.reports.steps import step_figure, step_marks
from epautotune.reports.summary import result_of
from epautotune.results.benchmark import CALLS, Benchmark, Scope, Variant
from epautotune.results.format import Choice, Knobs, RankTimes, Result
from epautotune.space.settings import OPS, Op

MAX_RANK_MARKS = 256  # of one series


def _sm_marks(result: Result) -> list[Mark]:
    return [Mark(point.pair.num_sms, point.time_us) for point in result.sm_curve if point.time_us]


def sm_figure(result: Result) -> Figure | None:
    if not (curve := _sm_marks(result)):
        return None
    series = [Series("best found", "curve", curve)]
    for role, choice in reversed(choices(result).items()):
        if choice.time_us:
            style = "tuned" if role == "winner" else role
            series.append(Series(role, style, [Mark(choice.pair.num_sms, choice.time_us)], joined=False))
    caption = f"Dispatch and combine together. The winner and the {baseline_name(result)} were timed afresh."
    return Figure("Time against SMs", TimeChart(series, "SMs"), caption if result.gain else "")


def _rank_marks(ranks: list[RankTimes]) -> list[Mark]:
    """Mark each rank, or in a large job the slowest of each run of neighbours."""
    run, marks = -(-len(ranks) // MAX_RANK_MARKS) or 1, []
    for start in range(0, len(ranks), run):
        rank = max(ranks[start : start + run], key=lambda rank: median(rank.samples_us))
        low, middle, high = quartiles(rank.samples_us)
        marks.append(Mark(rank.rank, middle, (low, high), f"rank {rank.rank}, {rank.host}"))
    return marks


def rank_figure(result: Result) -> Figure | None:
    slow = {rank for straggler in find_stragglers(result.ranks, on_gpu(result)) for rank in straggler.ranks}
    if not (timed := [rank for rank in result.ranks if rank.samples_us]):
        return None
    series = [
        Series("rank", "curve", _rank_marks([rank for rank in timed if rank.rank not in slow]), joined=False),
        Series("consistently slower", "slow", _rank_marks([rank for rank in timed if rank.rank in slow]), joined=False),
    ]
    caption = "Each rank's own median and quartiles for the winners. A fault that holds up all ranks does not show."
    if sum(len(one.marks) for one in series) < len(timed):
        caption += f" Of the {len(timed):,} ranks, the slowest in each run of neighbours is drawn."
    return Figure("Time by rank", TimeChart(series, "rank"), caption)


def _roles(result: Result) -> dict[str, Choice | None]:
    return {"winner": result, baseline_name(result): result.reference, "default": result.default}


def _cells(result: Result, op: Op) -> dict[tuple[int, ...], Cell]:
    def place(knobs: Knobs) -> tuple[int, ...]:
        return tuple(getattr(knobs, name) or 0 for name in knob_labels(result))

    cells = {place(trial): Cell(trial.time_us, trial.status, trial.cause) for trial in result.trials if trial.op == op}
    for role, choice in _roles(result).items():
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
    chart = HeatMap(panels, [text for _, text in sorted(columns.items())], corner, best_us, tuple(_roles(result)))
    caption = f"Extra time over the fastest candidate, which took {duration(best_us)}. Darker is faster."
    return Figure(f"{op.capitalize()} candidates", chart, caption if best_us else "")


def result_figures(result: Result) -> dict[str, list[Figure | None]]:
    return {
        "The job's steps": [step_figure(result)],
        "The search": [*(heat_figure(result, op) for op in OPS), sm_figure(result), rank_figure(result)],
    }


def _token_marks(benchmark: Benchmark, variant: Variant, scope: Scope) -> list[Mark]:
    timings = ((point.num_tokens, point.timing(variant, scope)) for point in benchmark.points)
    return [Mark(tokens, one.time_us, (one.p25_us, one.p75_us)) for tokens, one in timings if one]


def _curves(benchmark: Benchmark, scope: Scope, title: str) -> Figure | None:
    series = []
    for variant in distinct_variants(benchmark):
        if marks := _token_marks(benchmark, variant, scope):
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


def figures_of(record: Result | Benchmark) -> dict[str, list[Figure | None]]:
    return benchmark_figures(record) if isinstance(record, Benchmark) else result_figures(record)


def comparison_figures(a: Result | Benchmark, b: Result | Benchmark) -> dict[str, list[Figure | None]]:
    """Draw the two files' curves together, and then each file's own figures."""
    by_steps, by_sms, by_tokens, own = [], [], [], dict[str, list[Figure | None]]()
    for name, style, record in (("A", "curve", a), ("B", "tuned", b)):
        by_steps.append(Series(name, style, step_marks(result_of(record))))
        by_sms.append(Series(name, style, _sm_marks(result_of(record))))
        if isinstance(record, Benchmark):
            by_tokens.append(Series(name, style, _token_marks(record, "tuned", "transfer")))
        own |= {f"{name}: {section}": figures for section, figures in figures_of(record).items()}
    together: list[Figure | None] = [
        Figure(title, TimeChart(series, x_label, logarithmic))
        for title, series, x_label, logarithmic in (
            ("Step time against SMs", by_steps, "SMs", False),
            ("Time against SMs", by_sms, "SMs", False),
            ("Transfer", by_tokens, "tokens per rank", True),
        )
        if sum(bool(one.marks) for one in series) == 2
    ]
    return {"A and B": together, **own}
