"""Separates each finalist's effect on step time from drift, batch size, noise and spikes.

The logarithm of a step's time is a drifting level + the finalist's effect + a curve in the batch's size + noise.
Given how large noise and drift are, and which steps were spikes, a Kalman filter solves that exactly. Those are
unknown, so many filters run side by side, each on its own guess, and are weighted by how well they predict the
next step (a Rao-Blackwellised particle filter). A step costs the same however many came before it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_GUESSES = 512
_NOISE = (0.0005, 0.3)  # the range of each guess, as a share of a step
_DRIFT = (0.0001, 0.03)
_EFFECT = (0.008, 3.0)  # wide, or a very slow finalist would pass for a string of spikes
_NOISE_CHANGE, _DRIFT_CHANGE = 0.08, 0.25  # from one step to the next, in the logarithm
_SLOPE_KEPT = 0.9  # of the level's trend, from one step to the next
_SLOPE_SHARE = 0.5  # how much the trend moves, against the level itself
_TEMPER = 0.6  # branches go on in proportion to this power of their weight
_PRIOR_STEPS = 10.0  # the evidence that the shares below count as
_LEVEL, _SLOPE, _SIZE, _SIZE_SQUARED, _FIRST_EFFECT = range(5)


class _Kind(NamedTuple):
    """One way for a step to differ from its prediction. Delays only add time, so the noise is lopsided."""

    share: float
    delay: float = 0  # in noise deviations
    spread: float = 1
    stall: float = 0  # in the logarithm, whatever the noise: both its mean and its deviation
    jump: float = 0  # the deviation of a lasting change of level


_SHARE, _DELAY, _SPREAD, _STALL, _JUMP = np.array(
    [
        _Kind(0.7),
        _Kind(0.2, delay=3, spread=2.5),
        _Kind(0.01, spread=6),
        _Kind(0.04, stall=0.06),
        _Kind(0.03, stall=0.3),
        _Kind(0.01, stall=1.5),
        _Kind(0.01, jump=0.1),
    ]
).T


class SizeCurve(NamedTuple):
    """A parabola in the logarithms of batch size and step time, through the batch of size `usual`."""

    usual: float = 1
    slope: float = 0
    bend: float = 0

    def at_usual_s(self, time_s: float, size: float) -> float:
        """Return what a step would have taken on the usual batch."""
        log_size = math.log(size / self.usual)
        return time_s / math.exp(self.slope * log_size + self.bend * log_size**2)


class StepModel:
    """The belief about each finalist's effect, in the logarithm of step time."""

    def __init__(self, num_sms: Sequence[int]) -> None:
        self._random = np.random.default_rng(0)
        self._noise, self._drift, effect = (
            low * (high / low) ** self._random.random(_GUESSES) for low, high in (_NOISE, _DRIFT, _EFFECT)
        )
        width = _FIRST_EFFECT + len(num_sms)
        self._weight = np.full(_GUESSES, 1 / _GUESSES)
        self._seen = np.tile(_PRIOR_STEPS * _SHARE, (_GUESSES, 1))  # of each kind: every job has its own mix
        self._mean = np.zeros((_GUESSES, width))
        self._cov = np.zeros((_GUESSES, width, width))
        self._mean[:, _SIZE] = 0.6
        self._cov[:, _SIZE, _SIZE], self._cov[:, _SIZE_SQUARED, _SIZE_SQUARED] = 0.5**2, 0.15**2
        # Close SM counts tend to have close times, but each finalist has chunks of its own.
        log_sms = np.log(np.maximum(num_sms, 1))
        likeness = np.exp(-abs(log_sms[:, None] - log_sms)) + 0.1 * np.eye(len(num_sms))
        self._cov[:, _FIRST_EFFECT:, _FIRST_EFFECT:] = effect[:, None, None] ** 2 * likeness
        self._first_size = 0.0

    def advance(self) -> None:
        """Let one step's worth of drift pass."""
        change = self._random.standard_normal((2, _GUESSES))
        self._noise = np.clip(self._noise * np.exp(_NOISE_CHANGE * change[0]), *_NOISE)
        self._drift = np.clip(self._drift * np.exp(_DRIFT_CHANGE * change[1]), *_DRIFT)
        for rows in (self._mean, self._cov, self._cov.swapaxes(1, 2)):
            rows[:, _LEVEL] += rows[:, _SLOPE]
            rows[:, _SLOPE] *= _SLOPE_KEPT
        self._cov[:, _LEVEL, _LEVEL] += self._drift**2
        self._cov[:, _SLOPE, _SLOPE] += (_SLOPE_SHARE * self._drift) ** 2

    def observe(self, finalist: int, time_s: float, size: float) -> None:
        """Take in the time of the current step."""
        if not self._first_size:
            self._first_size = size
            self._start_level(math.log(time_s))
        log_time, log_size = math.log(time_s), math.log(size / self._first_size)
        terms = np.zeros(self._mean.shape[1])
        terms[[_LEVEL, _SIZE, _SIZE_SQUARED, _FIRST_EFFECT + finalist]] = 1, log_size, log_size**2, 1

        # Every guess branches into every kind of step...
        shared = np.einsum("gij,j->gi", self._cov, terms)
        noise = self._noise[:, None]
        error = (log_time - self._mean @ terms)[:, None] - _DELAY * noise - _STALL
        variance = (shared @ terms)[:, None] + (_SPREAD * noise) ** 2 + _STALL**2 + _JUMP**2
        score = np.log(self._weight[:, None] * self._seen) - (error**2 / variance + np.log(variance)) / 2
        score = np.maximum(score - score.max(), -200).ravel()

        # ...and some branches go on. Long shots get more than their share, as later steps may prove them right.
        ends = np.exp(_TEMPER * score).cumsum()
        kept = ends.searchsorted((np.arange(_GUESSES) + self._random.random()) / _GUESSES * ends[-1])
        guess, kind = np.divmod(kept, len(_SHARE))
        weight = np.exp((1 - _TEMPER) * score[kept])
        self._weight = weight / weight.sum()
        self._noise, self._drift, self._seen = self._noise[guess], self._drift[guess], self._seen[guess]
        self._seen[np.arange(_GUESSES), kind] += 1

        self._cov, shared = self._cov[guess], shared[guess]
        self._cov[:, _LEVEL, _LEVEL] += _JUMP[kind] ** 2
        shared[:, _LEVEL] += _JUMP[kind] ** 2
        pull = shared / variance[guess, kind, None]
        self._mean = self._mean[guess] + pull * error[guess, kind, None]
        self._cov -= np.einsum("gi,gj->gij", pull, shared)

    def _start_level(self, log_time: float) -> None:
        self._cov[:, :_SIZE] = self._cov[:, :, :_SIZE] = 0
        self._mean[:, _LEVEL] = log_time
        self._cov[:, _LEVEL, _LEVEL], self._cov[:, _SLOPE, _SLOPE] = 3.0**2, (2 * self._drift) ** 2

    def size_curve(self) -> SizeCurve:
        """Return how a step's time grows with its batch."""
        return SizeCurve(self._first_size, *(self._weight @ self._mean[:, [_SIZE, _SIZE_SQUARED]]).tolist())

    def effects(self) -> Floats:
        """Return each finalist's expected effect. Only their differences have a meaning."""
        return self._weight @ self._mean[:, _FIRST_EFFECT:]

    def savings(self, against: int) -> tuple[Floats, Floats]:
        """Return the mean and the deviation of what each finalist saves against one of them."""
        means, variances = self._savings(against)
        mean = self._weight @ means
        return mean, np.sqrt(self._weight @ (variances + (means - mean) ** 2))

    def regrets(self, chosen: int) -> Floats:
        """Return what is expected to be lost by choosing one finalist, because each of the others may be faster."""
        means, variances = self._savings(chosen)
        scale = np.sqrt(variances) / 1.75 + 1e-12  # a logistic curve stands in for the normal one: numpy has no erf
        return self._weight @ (scale * np.logaddexp(0, means / scale))

    def _savings(self, against: int) -> tuple[Floats, Floats]:
        mean, cov = self._mean[:, _FIRST_EFFECT:], self._cov[:, _FIRST_EFFECT:, _FIRST_EFFECT:]
        own = cov.diagonal(axis1=1, axis2=2)
        return mean[:, [against]] - mean, np.maximum(own + own[:, [against]] - 2 * cov[:, against], 0)
