"""Running on recorded times: a timer with noise like a real machine's, and the step comparison on a known curve."""

import math
import random
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from epautotune.errors import InputError
from epautotune.search.problem import Problem
from epautotune.space.settings import Setting

NOISE = 0.02  # the standard deviation of a call's log time
SPIKE_CHANCE, SPIKE_FACTOR = 0.02, 3


class ReplayTimer:
    def __init__(self, times_us: Mapping[Setting, float], seed: int, noise: float = NOISE) -> None:
        self._times_us = times_us
        self._random = random.Random(seed)
        self._noise = noise
        self._warm: set[Setting] = set()
        self.calls = 0  # warm-ups included

    @property
    def trials(self) -> int:
        """How many different settings were timed."""
        return len(self._warm)

    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        self.calls += max(warmup, setting not in self._warm) + count
        self._warm.add(setting)
        return [self._times_us[setting] * self._disturbance() for _ in range(count)]

    def _disturbance(self) -> float:
        spike = SPIKE_FACTOR if self._random.random() < SPIKE_CHANCE else 1
        return spike * math.exp(self._random.gauss(0, self._noise))


def recorded_problem(
    times_us: Mapping[Setting, float], max_sms: int | None = None, sm_tolerance: float = 0, costly: bool = False
) -> Problem:
    """Build the problem of a recording. It does not say how many ranks it had, so there is no default."""
    return Problem({}, {}, max_sms, sm_tolerance, costly=costly).among(times_us)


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
    from epautotune.search.guard import MAX_STEPS, WARMUP_STEPS, Guard  # numpy is slow to import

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
