"""What the adaptive search has measured so far, and how noisy it was."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from epautotune.search.problem import Problem, Timer
from epautotune.search.statistic import log_time, noise_of, without_spikes
from epautotune.space.settings import Setting

# A few repeats say little about noise, so they are blended with a guess that counts as this many more.
_GUESSED_NOISE, _GUESS_WEIGHT = 0.02, 3
_LEAST_NOISE = 0.005
_HALVES_APART = 2.0  # noise alone gives 1.6
SPIKE = math.log(1.25)  # a sample this much slower than another may have been disturbed
LEAST_REPEATS = 4  # before the noise is estimated at all


class Reading(NamedTuple):
    log_time: float  # the mean, less spikes
    samples: int  # that went into it


class SampleStore:
    def __init__(self, problem: Problem, timer: Timer) -> None:
        self._timer = timer
        self._warmup = min(1, problem.warmup)
        self._samples: dict[Setting, list[float]] = {}
        self._differences: list[float] = []
        self.readings: dict[Setting, Reading] = {}
        self.failed: set[Setting] = set()
        self.noise = _GUESSED_NOISE  # the standard deviation of one log time
        self.calls = 0

    @property
    def repeats(self) -> int:
        return len(self._differences)

    def count(self, setting: Setting) -> int:
        return len(self._samples.get(setting, ()))

    def is_new(self, setting: Setting) -> bool:
        return setting not in self._samples and setting not in self.failed

    def lead(self, a: Setting, b: Setting) -> float:
        """Return by how much `a` is faster than `b`, in log time."""
        return self.readings[b].log_time - self.readings[a].log_time if b in self.readings else math.inf

    def varies(self, settings: Iterable[Setting]) -> bool:
        """Say whether their slower half is further behind their faster half than noise would put it."""
        times = sorted(self.readings[setting].log_time for setting in settings if setting in self.readings)
        half = len(times) // 2
        return half > 0 and (sum(times[-half:]) - sum(times[:half])) / half > _HALVES_APART * self.noise

    def sample(self, setting: Setting) -> None:
        new = self.is_new(setting)
        times_us = self._timer.sample(setting, self._warmup if new else 0, 1)
        self.calls += 2 if new else 1
        if not times_us:
            self.failed.add(setting)
            self._samples.pop(setting, None)
            self.readings.pop(setting, None)
            return
        samples = self._samples.setdefault(setting, [])
        samples.append(log_time(times_us[0]))
        # A first sample that is repeated because it seemed a spike, and was one, would overstate the noise.
        if not new and not (len(samples) == 2 and samples[0] > samples[1] + SPIKE):
            self._differences.append(abs(samples[-1] - samples[-2]))
            if self.repeats >= LEAST_REPEATS:
                self._update_noise()
        self._read(setting)

    def _update_noise(self) -> None:
        squares = self.repeats * noise_of(self._differences) ** 2 + _GUESS_WEIGHT * _GUESSED_NOISE**2
        self.noise = max(math.sqrt(squares / (self.repeats + _GUESS_WEIGHT)), _LEAST_NOISE)
        for setting, samples in self._samples.items():
            if len(samples) > 1:
                self._read(setting)

    def _read(self, setting: Setting) -> None:
        kept = without_spikes(self._samples[setting], self.noise)
        self.readings[setting] = Reading(sum(kept) / len(kept), len(kept))
