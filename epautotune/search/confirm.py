"""Tests a winner against the default on fresh samples, since the samples that chose it flatter it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from statistics import fmean, variance

from epautotune.search.problem import OutOfTime, Timer
from epautotune.search.statistic import estimate
from epautotune.space.settings import Op, Setting

CONFIDENCE = 0.99  # of the interval, two-sided
# Each early look is another chance to be fooled, so there are few and they ask for more.
_EARLY_ROUNDS, _EARLY_CONFIDENCE = (4, 6, 9, 14, 20, 30, 45), 0.998
_NEGLIGIBLE = 0.005  # a gain this small is not worth more rounds
_TRIM = 0.2  # of the rounds, at each end


@dataclass(frozen=True)
class Confirmation:
    better: bool  # the whole interval is above 0
    gain: float  # the share of the default's time that the winner saves
    low: float  # its interval, which is -1 to 1 after fewer than two rounds
    high: float
    rounds: int
    winner_us: Mapping[Op, float]  # empty when time ran out within the first round
    default_us: Mapping[Op, float]


def confirm(
    timer: Timer, winner: Mapping[Op, Setting], default: Mapping[Op, Setting], max_rounds: int
) -> Confirmation | None:
    """Time both sides once a round until the answer is plain. None if a setting fails."""
    rounds: list[dict[Setting, float]] = []
    leads: list[float] = []
    with suppress(OutOfTime):
        while len(rounds) < max_rounds and not _is_plain(leads):
            # The sides take turns to go first, which cancels drift. A setting that they share is timed once.
            sides = (default, winner) if len(rounds) % 2 else (winner, default)
            times_us = {}
            for setting in dict.fromkeys(side[op] for side in sides for op in sorted(side, reverse=True)):
                samples = timer.sample(setting, 0, 1)
                if not samples:
                    return None
                times_us[setting] = samples[0]
            winner_us, default_us = (sum(times_us[side[op]] for op in winner) for side in (winner, default))
            rounds.append(times_us)
            leads.append(_lead(winner_us, default_us))
    if not rounds:
        return Confirmation(False, 0.0, -1.0, 1.0, 0, {}, {})
    gain, low, high = _gain(leads, CONFIDENCE)
    typical_us = {setting: estimate([times_us[setting] for times_us in rounds]) for setting in rounds[0]}
    by_op = ({op: typical_us[setting] for op, setting in side.items()} for side in (winner, default))
    return Confirmation(low > 0, gain, low, high, len(rounds), *by_op)


def paired_gain(winner_us: Sequence[float], default_us: Sequence[float]) -> tuple[float, float, float]:
    """The gain and its interval at `CONFIDENCE`, from one or more rounds that timed both sides."""
    return _gain([_lead(*times_us) for times_us in zip(winner_us, default_us, strict=True)], CONFIDENCE)


def _lead(winner_us: float, default_us: float) -> float:
    """Unlike a ratio, this is bounded, and symmetric about 0 when the sides are equal."""
    return (default_us - winner_us) / (default_us + winner_us or 1)


def _is_plain(leads: Sequence[float]) -> bool:
    if len(leads) not in _EARLY_ROUNDS:
        return False
    _, low, high = _gain(leads, _EARLY_CONFIDENCE)
    return low > 0 or high < _NEGLIGIBLE


def _gain(leads: Sequence[float], confidence: float) -> tuple[float, float, float]:
    """The gain and its interval, from the trimmed mean of the leads and its Tukey-McLaughlin error."""
    cut = int(_TRIM * len(leads))
    kept = sorted(leads)[cut : len(leads) - cut]
    lead, margin = fmean(kept), math.inf
    if len(kept) > 1:
        winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
        error = math.sqrt(variance(winsorized) * (len(leads) - 1) / (len(kept) * (len(kept) - 1)))
        margin = error * student_quantile(confidence, len(kept) - 1)
    # A lead of -1/3 is a gain of -1: twice the default's time.
    bounds = lead, max(lead - margin, min(lead, -1 / 3)), min(lead + margin, 1)
    gain, low, high = (2 * bound / max(1 + bound, 1e-9) for bound in bounds)
    return gain, low, high


@cache
def student_quantile(confidence: float, freedom: int) -> float:
    """The t that holds this share of Student's distribution within -t to t."""
    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    steps = 2000
    step = math.pi / 2 / steps
    masses = [math.cos((i + 0.5) * step) ** (freedom - 1) for i in range(steps)]
    tail, i = (1 - confidence) * sum(masses), steps - 1
    while masses[i] < tail:
        tail -= masses[i]
        i -= 1
    return math.sqrt(freedom) * math.tan((i + 1 - tail / masses[i]) * step)
