"""The one test of whether a setting beats another: rounds that time both, on samples that did not choose it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from epautotune.search.problem import OutOfTime, Timer, estimate
from epautotune.space.settings import OPS, Op, Setting

CONFIDENCE = 0.99  # of the interval, two-sided
# Each early test is another chance to be fooled, so there are few and they ask for more.
LOOKS, EARLY_CONFIDENCE = (4, 6, 9, 14, 20, 30, 45, 65, 90, 125), 0.998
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
    """Time both sides once a round until the answer is plain or time runs out. Return None if a setting fails."""
    sides, rounds, leads = (winner, default), list[dict[Setting, float]](), list[float]()
    with suppress(OutOfTime):
        while len(rounds) < max_rounds and not _is_plain(leads):
            # The sides take turns to go first, which cancels drift. A setting that they share is timed once.
            order, times_us = sides[::-1] if len(rounds) % 2 else sides, {}
            for setting in dict.fromkeys(side[op] for side in order for op in OPS if op in side):
                if not (samples := timer.sample(setting, 0, 1)):
                    return None
                times_us[setting] = samples[0]
            leads.append(_lead(*(sum(times_us[s] for s in side.values()) for side in sides)))
            rounds.append(times_us)
    if not rounds:
        return Confirmation(False, 0.0, -1.0, 1.0, 0, {}, {})
    gain, low, high = _gain(leads, CONFIDENCE)
    by_op = ({op: estimate([one[setting] for one in rounds]) for op, setting in side.items()} for side in sides)
    return Confirmation(low > 0, gain, low, high, len(rounds), *by_op)


def paired_gain(
    winner_us: Sequence[float], default_us: Sequence[float], confidence: float = CONFIDENCE
) -> tuple[float, float, float]:
    """Return the gain and its interval, from one or more rounds that timed both sides."""
    return _gain([_lead(*times_us) for times_us in zip(winner_us, default_us, strict=True)], confidence)


def _lead(winner_us: float, default_us: float) -> float:
    """Return the winner's lead. Unlike a ratio, it is bounded, and symmetric about 0 when the sides are equal."""
    return (default_us - winner_us) / (default_us + winner_us or 1)


def _is_plain(leads: Sequence[float]) -> bool:
    if len(leads) not in LOOKS:
        return False
    _, low, high = _gain(leads, EARLY_CONFIDENCE)
    return low > 0 or high < _NEGLIGIBLE


def _gain(leads: Sequence[float], confidence: float) -> tuple[float, float, float]:
    """Return the gain and its interval, from the trimmed mean of the leads and its Tukey-McLaughlin error."""
    cut = int(_TRIM * len(leads))
    kept = sorted(leads)[cut : len(leads) - cut]
    lead, margin = sum(kept) / len(kept), math.inf
    if len(kept) > 1:
        winsorized = np.clip(leads, kept[0], kept[-1])
        error = math.sqrt(winsorized.var() * len(leads) / (len(kept) * (len(kept) - 1)))
        margin = error * student_quantile(confidence, len(kept) - 1)
    # A lead of -1/3 is a gain of -1: twice the default's time.
    bounds = lead, max(lead - margin, min(lead, -1 / 3)), min(lead + margin, 1)
    gain, low, high = (2 * bound / max(1 + bound, 1e-9) for bound in bounds)
    return gain, low, high


@cache
def student_quantile(confidence: float, freedom: int) -> float:
    """Return the t that holds this share of Student's distribution within -t to t."""
    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    angles = np.linspace(0, math.pi / 2, 2001)
    masses = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * masses[-1], masses, angles[1:]))
