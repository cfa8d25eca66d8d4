"""Runs the step comparison on recorded step times, scaled by a known curve of step time against SMs."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from epautotune.errors import InputError
from epautotune.search.guard import MAX_STEPS, WARMUP_STEPS, Guard

WORSE = 0.005  # than the baseline, for a pick to count as harm
_LEAST_ROWS = 98  # a shorter trace must last until the comparison ends by itself


class StepRun(NamedTuple):
    """What one replay chose, and the gain that it reported."""

    num_sms: int
    schedule: list[int]  # the SM count of every step until the choice was final
    gain: float | None = None
    low: float | None = None
    high: float | None = None


class StepScore(NamedTuple):
    """How good some runs were, by the curve."""

    mean_regret: float
    mean_steps: float
    most_steps: int
    mean_lost: float  # in steps
    worse: float  # the share of runs that ended slower than the baseline
    covered: float  # the share whose interval held the true gain


def replay_steps(
    curve: Mapping[int, float], trace_s: Sequence[float], baseline_sms: int, start: int, ahead: int = 0
) -> StepRun:
    """Compare the curve's SM counts from row `start` on, with each time read `ahead` steps late."""
    counts = sorted(curve)
    own = counts.index(baseline_sms)
    guard = Guard(counts, own, own, min(MAX_STEPS, max(len(trace_s) - start - WARMUP_STEPS, _LEAST_ROWS)))
    schedule = [baseline_sms] * WARMUP_STEPS
    unread = deque[float]()
    while (num_sms := counts[guard.next()]) and guard.comparing:
        row = start + len(schedule)
        if row >= len(trace_s):
            raise InputError(
                f"too short: it has {len(trace_s)} steps, and the run that starts at row {start} needs more. "
                "Record more steps, or lower --runs or --seed."
            )
        schedule.append(num_sms)
        unread.append(trace_s[row] * curve[num_sms] / curve[baseline_sms])
        if len(unread) > ahead:
            guard.record(unread.popleft())
    estimate = guard.estimates[guard.choice]
    return StepRun(counts[guard.choice], schedule, estimate.gain, estimate.low, estimate.high)


def score(runs: Iterable[tuple[Mapping[int, float], StepRun]], baseline_sms: int) -> StepScore:
    """Score runs, each against its own curve."""
    figures = []
    for curve, run in runs:
        best, gain = min(curve.values()), 1 - curve[run.num_sms] / curve[baseline_sms]
        lost = sum(curve[num_sms] / best - 1 for num_sms in run.schedule)
        covered = run.low is not None and run.high is not None and run.low <= gain <= run.high
        figures.append((curve[run.num_sms] / best - 1, len(run.schedule), lost, -gain > WORSE, covered))
    regrets, steps, losses, worse, held = zip(*figures, strict=True)
    return StepScore(fmean(regrets), fmean(steps), max(steps), fmean(losses), fmean(worse), fmean(held))
