"""Averages that a spike cannot move. Interference only ever slows a call, so only slow samples are dropped."""

import math
from collections.abc import Sequence
from statistics import fmean, median_low

_SPIKE_SIGMAS = 5  # above the fastest eighth, which is itself about one below the mean
_MAD_TO_SIGMA = 1.4826
_LEAST_NOISE = 0.02  # a handful of samples can agree by chance


def log_time(time_us: float) -> float:
    """Return the logarithm, in which noise is the same size at every time. A coarse clock can read 0."""
    return math.log(max(time_us, 1e-9))


def without_spikes(log_times: Sequence[float], noise: float) -> list[float]:
    """Drop the times far above the fastest eighth, which catches even a burst over most of the samples."""
    limit = sorted(log_times)[(len(log_times) - 1) // 8] + _SPIKE_SIGMAS * noise
    return [value for value in log_times if value <= limit]


def estimate(samples: Sequence[float]) -> float:
    """Return the geometric mean of one or more times, less their spikes."""
    logs = sorted(map(log_time, samples))
    middle = median_low(logs)
    noise = _MAD_TO_SIGMA * median_low(abs(value - middle) for value in logs)
    kept = without_spikes(logs, max(noise, _LEAST_NOISE))
    return min(samples) * math.exp(fmean(value - kept[0] for value in kept))


def noise_of(differences: Sequence[float]) -> float:
    """Return one sample's standard deviation, from the absolute differences between repeats of the same settings."""
    limit = _SPIKE_SIGMAS * _MAD_TO_SIGMA * median_low(differences)
    return math.sqrt(fmean(value**2 for value in differences if value <= limit) / 2)
