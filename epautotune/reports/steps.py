"""What a report says of the comparison in the job's own steps."""

from epautotune.reports.charts import Figure, Mark, Series, TimeChart
from epautotune.reports.report import Table, counted, duration, listed
from epautotune.results.benchmark import chosen_in_steps
from epautotune.results.format import Result, StepPoint
from epautotune.results.steps import describe, step_duration


def step_verdict(result: Result) -> str:
    """Answer whether steps are faster, or say why that is not known. Empty if nobody asked."""
    if result.steps and (result.steps.final or result.steps.stopped):
        return describe(result.steps)
    if not result.finalists:
        return ""
    counts = listed(sorted({finalist.pair.num_sms for finalist in result.finalists}))
    return f"The finalists, at {counts} SMs, are not yet compared in steps."


def step_caveats(result: Result) -> list[str]:
    if result.steps and result.steps.transfer_share:
        return ["DeepEP's share is an estimate, from the number of its calls and their times at start-up."]
    if result.finalists and not result.steps:
        return [
            "A job with this config and cache tries them in its first steps, and its log names the file with the "
            "answer. Given as a result, this file applies the transfer pick and compares nothing."
        ]
    return []


def _roles(result: Result) -> list[tuple[str, StepPoint]]:
    pairs = [finalist.pair for finalist in result.finalists]
    roles = {pairs.index(result.pair): "winner"} if result.pair in pairs and chosen_in_steps(result) else {}
    points = result.steps.points if result.steps else []
    return [((roles | {0: "baseline"}).get(index, ""), point) for index, point in enumerate(points)]


def step_tables(result: Result) -> list[Table]:
    if not (result.steps and result.steps.points):
        return []
    transfers, rows = dict(enumerate(finalist.time_us for finalist in result.finalists)), []
    for index, (role, point) in sorted(enumerate(_roles(result)), key=lambda item: item[1][1].num_sms):
        gain = ["", ""]
        if index and None not in (point.gain, point.low, point.high):
            gain = [f"{point.gain:+.1%}", f"{point.low:+.1%} to {point.high:+.1%}"]
        cells = [step_duration(point.step_s), *gain, str(point.steps), duration(transfers.get(index))]
        rows.append([role, str(point.num_sms), *cells])
    header = ["", "SMs", "step", "gain", "interval", "steps timed", "transfers"]
    caption = f"From {counted(result.steps.count, 'step')} of the job. Transfers are one layer's, timed at start-up."
    return [Table("Step time", header, rows, caption).without_empty_columns()]


def step_marks(result: Result, role: str | None = None) -> list[Mark]:
    """Mark the timed finalists, or the one with a role. A bar is the interval of the gain, as a time."""
    baseline_s, marks = result.steps and result.steps.baseline_step_s, []
    for own, point in _roles(result):
        if point.step_s and role in (None, own):
            gains = [gain for gain in (point.high, point.low) if gain is not None and own != "baseline"]
            ends = [1e6 * baseline_s * (1 - gain) for gain in gains] if baseline_s and len(gains) == 2 else []
            marks.append(Mark(point.num_sms, 1e6 * point.step_s, tuple(ends), f"{point.num_sms} SMs"))
    return marks


def step_figure(result: Result) -> Figure | None:
    if not (marks := step_marks(result)):
        return None
    series = [
        Series("finalist", "curve", marks),
        Series("baseline", "baseline", step_marks(result, "baseline"), joined=False),
        Series("winner", "tuned", step_marks(result, "winner"), joined=False),
    ]
    caption = "A bar is the interval of the difference from the baseline. The axis does not start at zero."
    return Figure("Step time against SMs", TimeChart(series, "SMs", from_zero=False), caption)
