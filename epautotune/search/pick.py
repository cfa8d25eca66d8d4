"""From samples to a choice: the best settings at each SM count, the SM rules, the finalists, and the race."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import NormalDist

from epautotune.search.problem import CurvePoint, Lattice, Outcome, Problem, Timer
from epautotune.search.statistic import log_time, noise_of, without_spikes
from epautotune.space.settings import Op, Setting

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
        chosen.add(min(fewer, key=lambda n: _distance(n, FEWER * baseline_sms)))
    if more and (level := pick_point(curve, None, sm_tolerance)):
        chosen.add(max(level.num_sms, min(more)))
    rest = [n for n in points if n < max(chosen | {baseline_sms}) and n not in chosen | {baseline_sms}]
    while rest and len(chosen) < _CHALLENGERS:
        between = [n for n in rest if n > min(chosen)] or rest
        chosen.add(widest := max(between, key=lambda n: min(_distance(n, m) for m in chosen | {baseline_sms})))
        rest.remove(widest)
    return [points[n] for n in sorted(chosen)]


def _distance(one: float, other: float) -> float:
    return abs(math.log(one / other))


WINDOW = 5  # noise deviations behind the best, beyond which a setting has clearly lost
SPIKE = math.log(1.25)  # a sample this much slower than another may have been disturbed
# A few repeats say little about noise, so they are blended with a guess that counts as this many more.
_GUESSED_NOISE, _GUESS_WEIGHT = 0.02, 3
_LEAST_NOISE = 0.005
_LEAST_REPEATS = 4  # before the noise is estimated at all
_LEADER_SAMPLES = 3
_NEGLIGIBLE = 0.0004  # the expected gain, as a share of the time, that is not worth another call
_NORMAL = NormalDist()


class Race:
    """Holds a search's samples, and spends single calls on the comparison that is most likely to change the pick."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        self.problem, self._timer = problem, timer
        self.lattices = {op: Lattice(candidates) for op, candidates in problem.candidates.items()}
        self.sm_counts = sorted(set.intersection(*(set(lattice.at) for lattice in self.lattices.values())))
        self.allowed = list(filter(problem.allows, self.sm_counts))
        self.times_us: dict[Setting, float] = {}  # of each usable setting that was timed, less its spikes
        self.failed: set[Setting] = set()
        self.noise = _GUESSED_NOISE  # the standard deviation of one log time
        self.calls = 0
        self._samples: dict[Setting, list[float]] = {}  # log times
        self._kept: dict[Setting, int] = {}  # how many of them are no spikes
        self._differences: list[float] = []

    def count(self, setting: Setting) -> int:
        return len(self._samples.get(setting, ()))

    def is_new(self, setting: Setting) -> bool:
        return setting not in self._samples and setting not in self.failed

    def curve(self) -> list[CurvePoint]:
        """Return the best settings so far at each SM count under the cap."""
        return [point for point in curve_of(self.problem, self.times_us) if self.problem.allows(point.num_sms)]

    def sample(self, setting: Setting) -> None:
        new = self.is_new(setting)
        times_us = self._timer.sample(setting, min(1, self.problem.warmup) if new else 0, 1)
        self.calls += 2 if new else 1
        if not times_us:
            self.failed.add(setting)
            self._samples.pop(setting, None)
            self.times_us.pop(setting, None)
            return
        samples, changed = self._samples.setdefault(setting, []), [setting]
        samples.append(log_time(times_us[0]))
        # A first sample that is repeated because it seemed a spike, and was one, would overstate the noise.
        if not new and not (len(samples) == 2 and samples[0] > samples[1] + SPIKE):
            self._differences.append(abs(samples[-1] - samples[-2]))
            if (repeats := len(self._differences)) >= _LEAST_REPEATS:
                squares = repeats * noise_of(self._differences) ** 2 + _GUESS_WEIGHT * _GUESSED_NOISE**2
                self.noise = max(math.sqrt(squares / (repeats + _GUESS_WEIGHT)), _LEAST_NOISE)
                changed = [other for other in self._samples if self.count(other) > 1]
        for other in changed:
            kept = without_spikes(self._samples[other], self.noise)
            self.times_us[other], self._kept[other] = math.exp(sum(kept) / len(kept)), len(kept)

    def race(self, calls: int) -> None:
        """Race until nothing is at stake or `calls` are spent. Leaders are always timed again, to rule out luck."""
        limit = self.calls + calls
        while True:
            setting = self._unproven()
            if setting is None and self.calls < limit:
                _, setting = max((duel for duel in self._duels() if duel[0] > _NEGLIGIBLE), default=(0, None))
            if setting is None:
                return
            self.sample(setting)

    def _unproven(self) -> Setting | None:
        """Return a setting that lacks the samples to be picked, or to be quoted as what lifting the cap would give."""
        curve = curve_of(self.problem, self.times_us)
        points = pick_point(curve, self.problem.max_sms, self.problem.tolerance), pick_point(curve, None, 0)
        least = min((s for point in points if point for s in point.settings.values()), key=self.count, default=None)
        unproven = least and (self.count(least) < _LEADER_SAMPLES or len(self._differences) < _LEAST_REPEATS)
        return least if unproven else None

    def _duels(self) -> Iterator[tuple[float, Setting]]:
        """Set each setting that could still be picked against the leader that it has to beat."""
        curve, tolerance, window = self.curve(), self.problem.tolerance, math.exp(WINDOW * self.noise)
        best, pick = pick_point(curve, None, 0), pick_point(curve, None, tolerance)
        if not best or not pick:
            return
        points = {point.num_sms: point for point in curve if point.time_us <= best.time_us * window * (1 + tolerance)}
        for setting, time_us in self.times_us.items():
            point = points.get(setting.num_sms)
            if point is None or time_us > self.times_us[point.settings[setting.op]] * window:
                continue
            rival = {**point.settings, setting.op: setting}
            if point is pick and rival != pick.settings:
                yield self._duel(rival, pick.settings, 0)
            elif rival != best.settings:  # fewer SMs win by coming within the tolerance
                yield self._duel(rival, best.settings, math.log1p(tolerance) * (point.num_sms < best.num_sms))

    def _duel(self, a: Mapping[Op, Setting], b: Mapping[Op, Setting], handicap: float) -> tuple[float, Setting]:
        """Return the share of time that deciding now is expected to lose, and whose next sample would tell most."""
        a_us, b_us = (sum(self.times_us[setting] for setting in side.values()) for side in (a, b))
        variances = {  # in units of one sample's
            side[op]: (self.times_us[side[op]] / total_us) ** 2 / self._kept[side[op]]
            for side, total_us in ((a, a_us), (b, b_us))
            for op in a
            if a[op] != b[op]
        }
        deviation = self.noise * math.sqrt(sum(variances.values()))
        lead = abs(math.log(a_us / b_us) - handicap) / deviation
        stake = deviation * (_NORMAL.pdf(lead) - lead * _NORMAL.cdf(-lead))
        return stake, max(variances, key=lambda setting: variances[setting] / (self._kept[setting] + 1))
