"""What a search is given, and how its times become a choice: the curve over SM counts, the pick and the finalists."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Protocol

from epautotune.space.settings import OPS, Op, Setting

if TYPE_CHECKING:  # a replay needs no config, which is slow to import
    from epautotune.config.schema import DeepEP
    from epautotune.search.candidates import Space
    from epautotune.space.target import Target


class OutOfTime(Exception):
    """Raised by a timer whose budget is spent. The search then answers with what it has."""


class Timer(Protocol):
    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        """Return `count` times in microseconds, after `warmup` untimed calls. A setting's first call is never timed.

        An empty list means that the setting must not be picked, even if it gave samples earlier.
        """


@dataclass(frozen=True)
class Problem:
    candidates: Mapping[Op, Sequence[Setting]]  # one op or both; sorted; the grid may have gaps
    default: Mapping[Op, Setting]  # among the candidates; empty where there is none
    max_sms: int | None = None
    sm_tolerance: float = 0.0
    warmup: int = 5  # the most that one request may ask for
    repeat: int = 10
    costly: bool = False  # each new candidate costs a compile, so try few
    shares_sms: bool = True  # otherwise each op gets an SM count of its own
    dear_counts: bool = False  # a new SM count costs more compiles than another new setting
    listed: bool = False  # the user chose the SM counts, so even a costly search tries each
    objective: str = "transfer"  # the search ignores it, but the others time their finalists afterwards

    @classmethod
    def of(cls, space: "Space", target: "Target", deepep: "DeepEP") -> "Problem":
        search, transport = deepep.search, target.transport
        return cls(
            space.candidates,
            dict(zip(OPS, space.baseline, strict=True)),
            space.max_sms,
            search.sm_tolerance,
            deepep.autotune_warmup,
            deepep.autotune_repeat,
            costly=transport.compiles and search.strategy != "grid",
            shares_sms=transport.shares_sms,
            dear_counts=any(transport.kernels(target, op).per_count for op in OPS),
            listed=bool(search.num_sms),
            objective=search.objective,
        )

    @property
    def tolerance(self) -> float:
        """What fewer SMs may cost against the best time measured. A costly search may have missed a better one."""
        return self.sm_tolerance * 2 / 3 if self.costly else self.sm_tolerance

    def finalist_trials(self, op: Op) -> tuple[int, int]:
        """Return how many settings of `op`, and how many SM counts, the finalists may add to a costly search."""
        if self.objective != "step":
            return (1, 1) if self.objective == "overlap" else (0, 0)  # one below the default's SMs
        counts = 1 + (not self.allows(self.candidates[op][-1].num_sms))  # and one above the cap
        # Home has other knobs than the default, and ops with their own counts may lack them at more SMs.
        knobs = len({setting.swept for setting in self.candidates[op]}) > 1
        return counts + knobs * (1 if self.shares_sms else 2), counts

    def allows(self, num_sms: int) -> bool:
        return self.max_sms is None or num_sms <= self.max_sms

    def among(self, settings: Collection[Setting]) -> "Problem":
        """Return the same problem with these candidates alone."""
        by_op = {op: sorted(setting for setting in settings if setting.op == op) for op in OPS}
        return replace(self, candidates={op: some for op, some in by_op.items() if some})

    def parts(self) -> list["Problem"]:
        """Split it into the problems that each choose one SM count."""
        alone = (replace(self, candidates={op: settings}) for op, settings in self.candidates.items())
        return [self] if self.shares_sms else list(alone)


@dataclass(frozen=True)
class CurvePoint:
    """The best settings found at one SM count, and their summed time. An op with its own count may use fewer."""

    num_sms: int
    settings: Mapping[Op, Setting]
    time_us: float


@dataclass(frozen=True)
class Outcome:
    pick: CurvePoint | None  # None when no SM count within `max_sms` has a usable setting for every op
    curve: Sequence[CurvePoint]  # by SM count, also above `max_sms`
    times_us: Mapping[Setting, float]  # the estimate for every usable setting that was timed
    finished: bool  # False when time ran out


_LOWEST = {"num_sms": 2}  # one channel; every other axis starts at 1


def curve_of(problem: Problem, times_us: Mapping[Setting, float]) -> list[CurvePoint]:
    """Return each op's fastest setting at every SM count that has one for all ops. The first timed wins a tie.

    Where ops have their own counts, one that was not timed at a count keeps its setting from the count below.
    """
    best: dict[int, dict[Op, Setting]] = {}
    for setting, time_us in times_us.items():
        settings = best.setdefault(setting.num_sms, {})
        if setting.op not in settings or time_us < times_us[settings[setting.op]]:
            settings[setting.op] = setting
    if not problem.shares_sms:
        for fewer, num_sms in pairwise(sorted(best)):
            best[num_sms] = best[fewer] | best[num_sms]
    return [
        CurvePoint(num_sms, settings, sum(times_us[setting] for setting in settings.values()))
        for num_sms, settings in sorted(best.items())
        if len(settings) == len(problem.candidates)
    ]


def pick_point(curve: Sequence[CurvePoint], max_sms: int | None, sm_tolerance: float) -> CurvePoint | None:
    """Return the point with the fewest SMs whose time is within `sm_tolerance` of the best time under the cap."""
    allowed = [point for point in curve if max_sms is None or point.num_sms <= max_sms]
    if not allowed:
        return None
    limit_us = min(point.time_us for point in allowed) * (1 + sm_tolerance)
    return min((point for point in allowed if point.time_us <= limit_us), key=lambda point: point.num_sms)


def pick_of(problem: Problem, times_us: Mapping[Setting, float]) -> CurvePoint | None:
    """Apply the cap and the tolerance to each SM count that the problem has to choose."""
    settings: dict[Op, Setting] = {}
    for part in problem.parts():
        curve = curve_of(part, {s: time_us for s, time_us in times_us.items() if s.op in part.candidates})
        if (point := pick_point(curve, part.max_sms, part.tolerance)) is None:
            return None
        settings |= point.settings
    return CurvePoint(max(s.num_sms for s in settings.values()), settings, sum(times_us[s] for s in settings.values()))


def conclude(problem: Problem, times_us: Mapping[Setting, float], finished: bool) -> Outcome:
    return Outcome(pick_of(problem, times_us), curve_of(problem, times_us), times_us, finished)


def edges(problem: Problem, settings: Mapping[Op, Setting], key_of: Callable[[Op, str], str]) -> list[str]:
    """Return a sentence for each winning value at the end of a swept axis, beyond which a better one may lie."""
    sentences = []
    for op, winner in settings.items():
        candidates, default = problem.candidates[op], problem.default.get(op)
        for axis, value in winner.axes.items():
            # The default joins every grid, so it makes no sweep of a single value. 0 is a mode, not a size.
            swept = {getattr(setting, axis) for setting in candidates if setting != default} - {0}
            if not value or len(swept) < 2:
                continue
            if default and getattr(default, axis):
                swept.add(getattr(default, axis))
            key = key_of(op, axis)
            if value >= max(swept):
                sentences.append(f"{key} = {value} is the largest value tried; a larger one may be faster.")
            elif _LOWEST.get(axis, 1) < value <= min(swept):
                sentences.append(f"{key} = {value} is the smallest value tried; a smaller one may do as well.")
    return list(dict.fromkeys(sentences))


_CHALLENGERS = 4
FEWER = 0.55  # of the baseline's SMs: the best count in the one published sweep where fewer won was half the default


def choose_finalists(
    curve: Sequence[CurvePoint], baseline_sms: int, pick_sms: int, sm_tolerance: float
) -> list[CurvePoint]:
    """Return points on both sides of the baseline, spread up to where more SMs stop making transfers faster."""
    points = {point.num_sms: point for point in curve}
    fewer, more = [n for n in points if n < baseline_sms], [n for n in points if n > baseline_sms]
    chosen = {pick_sms} & points.keys() - {baseline_sms}
    if fewer:
        chosen.add(min(fewer, key=lambda n: log_distance(n, FEWER * baseline_sms)))
    if more and (level := pick_point(curve, None, sm_tolerance)):
        chosen.add(max(level.num_sms, min(more)))
    rest = [n for n in points if n < max(chosen | {baseline_sms}) and n not in chosen | {baseline_sms}]
    while rest and len(chosen) < _CHALLENGERS:
        between = [n for n in rest if n > min(chosen)] or rest
        chosen.add(widest := max(between, key=lambda n: min(log_distance(n, m) for m in chosen | {baseline_sms})))
        rest.remove(widest)
    return [points[n] for n in sorted(chosen)]


def log_distance(one: float, other: float) -> float:
    return abs(math.log(one / other))


# Interference only ever slows a call, so only slow samples count as spikes.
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
