"""A timer that answers from recorded times, with noise like a real machine's."""

import math
import random
from collections.abc import Mapping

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
