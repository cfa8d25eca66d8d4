"""The searches and their cost: the full grid, a survey and a race, and a frugal one where candidates compile."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, groupby, zip_longest
from operator import attrgetter
from statistics import NormalDist
from typing import NamedTuple, TypeVar

from epautotune.search.problem import (
    CurvePoint,
    Outcome,
    OutOfTime,
    Problem,
    Timer,
    conclude,
    curve_of,
    estimate,
    log_distance,
    log_time,
    noise_of,
    pick_of,
    pick_point,
    without_spikes,
)
from epautotune.space.settings import OPS, Op, Setting
from epautotune.space.target import Target

T = TypeVar("T")
_SMS = attrgetter("num_sms")


def spread(items: Sequence[T]) -> list[T]:
    """Order from coarse to fine, last item first, so any prefix covers the range and a burst spares neighbours."""
    backwards = items[::-1]
    return [backwards[i] for i in sorted(range(len(items)), key=lambda i: -(i & -i) if i else -len(items))]


def in_turns(lines: Iterable[Sequence[Setting]]) -> list[Setting]:
    """Order each op's line from coarse to fine, with the ops taking turns."""
    return [setting for turn in zip_longest(*map(spread, lines)) for setting in turn if setting]


def by_count(settings: Iterable[Setting]) -> dict[int, list[Setting]]:
    return {num_sms: list(some) for num_sms, some in groupby(sorted(settings, key=_SMS), _SMS)}


class Lattice:
    """How one op's candidates lie to each other."""

    def __init__(self, candidates: Sequence[Setting]) -> None:
        self.size = len(candidates)
        self.at = by_count(candidates)
        # Times follow ratios of sizes, so places are logarithms. 0 means unchunked or automatic: beyond the largest.
        self._places: dict[str, dict[int, float]] = {}
        knobs = [name for name, _ in reversed(candidates[0].swept)] if candidates else []  # the most telling first
        for axis in ("num_sms", *knobs):
            values = {getattr(setting, axis) for setting in candidates}
            if len(values) > 1:
                self._places[axis] = {value: math.log(value or 2 * max(values)) for value in values}
        self.knobs = [axis for axis in knobs if axis in self._places]

    def place(self, setting: Setting) -> tuple[float, ...]:
        return tuple(places[getattr(setting, axis)] for axis, places in self._places.items())

    def middle(self, num_sms: int) -> Setting:
        """Return a start for a search that has no default."""
        settings = self.at[num_sms]
        for axis in self.knobs:
            values = sorted({getattr(setting, axis) for setting in settings})
            settings = [setting for setting in settings if getattr(setting, axis) == values[(len(values) - 1) // 2]]
        return settings[0]

    def nearest(self, origin: Setting, num_sms: int, failed: Container[Setting]) -> Setting | None:
        """Return the candidate at `num_sms` whose other knobs are most like those of `origin`."""
        usable = (setting for setting in self.at[num_sms] if setting not in failed)
        return min(usable, key=lambda setting: self._distance(origin, setting), default=None)

    def line(self, origins: Sequence[Setting], axis: str, failed: Container[Setting]) -> list[Setting]:
        """List the candidate at each value of `axis` nearest to each of `origins` in turn. It bends around gaps."""
        groups: dict[float, list[Setting]] = {}
        for setting in self.at[origins[0].num_sms]:
            if setting not in failed:
                groups.setdefault(self._places[axis][getattr(setting, axis)], []).append(setting)
        return [
            origins[0] if origins[0] in groups[place] else min(groups[place], key=partial(self._distance, origin))
            for place, origin in zip(sorted(groups), cycle(origins))
        ]

    def _distance(self, a: Setting, b: Setting) -> float:
        return sum(abs(self._places[k][getattr(a, k)] - self._places[k][getattr(b, k)]) for k in self.knobs)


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
        self.default = {op: setting for op, setting in problem.default.items() if op in problem.candidates}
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

    def in_order(self, lines: Iterable[Sequence[Setting]]) -> Iterator[Setting]:
        """Order each op's line so that any cut is useful: SM counts from coarse to fine, those under the cap first."""
        at = [by_count(line) for line in lines]
        counts = sorted(set().union(*at))
        allowed = list(filter(self.problem.allows, counts))
        for num_sms in spread(allowed) + counts[len(allowed) :]:
            yield from in_turns(line.get(num_sms, []) for line in at)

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


class Grid(Race):
    """Times every candidate in full."""

    def trials(self) -> Iterator[None]:
        """Start with the defaults, then SM counts under the cap, so that a run is useful wherever it is cut."""
        for setting in dict.fromkeys([*self.default.values(), *self.in_order(self.problem.candidates.values())]):
            if samples := self._timer.sample(setting, self.problem.warmup, self.problem.repeat):
                self.times_us[setting] = estimate(samples)
            yield

    def settle(self) -> None:
        """Nothing is left in doubt."""


_SMALL = 50  # candidates of one op, up to which each gets a sample
_FIRST_SM_COUNTS = 4  # tried first, to find where tuning the chunks is worth it
_RETUNING = math.log(1.2)  # what chunks of its own may give an SM count that is far from every tuned one
_LOUD = 0.06  # noise at which a single sample says too little
_TIE, _MOST_TIES = 2, 6  # in noise deviations behind the best
_HALVES_APART = 2.3  # noise alone gives 1.6
_RESCANS = 1  # of an axis, after a move that brought no clear gain
_DETOURS = 3  # new lines tried when most of one fails

# Calls for each op. Further SM counts are tuned only while the survey's budget lasts.
_SURVEY_CALLS_PER_CANDIDATE, _LEAST_SURVEY_CALLS, _MOST_SURVEY_CALLS = 0.3, 150, 600
_RACE_CALLS, _SM_RACE_CALLS = 36, 12  # the second in addition, where an SM count has to be chosen too


class Adaptive(Race):
    """Surveys the grid with one sample of each of a few settings, then races the ones that are left."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        super().__init__(problem, timer)
        self.tuned: list[int] = []  # the SM counts whose chunks were scanned
        self.survey_calls = sum(
            min(max(_SURVEY_CALLS_PER_CANDIDATE * lattice.size, _LEAST_SURVEY_CALLS), _MOST_SURVEY_CALLS)
            for lattice in self.lattices.values()
        )

    def trials(self) -> Iterator[None]:
        for setting in self.default.values():
            self.sample(setting)
        small = [lattice for lattice in self.lattices.values() if lattice.size <= _SMALL]
        if len(small) < len(self.lattices):
            self._survey()
        self._scan([[setting for num_sms in self.sm_counts for setting in lattice.at[num_sms]] for lattice in small])
        self._rescue()
        if len(self.sm_counts) > 1:
            self._review(small)
        yield

    def settle(self) -> None:
        spare = max(self.survey_calls - self.calls, 0) if self.noise > _LOUD else 0
        calls = _RACE_CALLS + _SM_RACE_CALLS * (len(self.allowed) > 1)
        self.race(calls * len(self.lattices) + int(spare / 2))
        while self._rescue():  # the finalists failed late
            self.race(0)

    def _survey(self) -> None:
        """Alternate between tuning the chunks at one SM count and trying them at the others."""
        self._carry(sorted(spread(self.allowed)[:_FIRST_SM_COUNTS]))
        self._rescue()
        if num_sms := self._promising():
            self._tune(num_sms)
        self._carry(self.sm_counts)
        while (num_sms := self._promising()) and (self.calls < self.survey_calls or self._is_clearly_best(num_sms)):
            self._tune(num_sms)
            totals = self._totals()
            self._carry([count for count, total in totals.items() if total < min(totals.values()) + _RETUNING])

    def _review(self, small: Sequence[Lattice]) -> None:
        """Spend what is left of the survey's calls on second samples: a spike can hide a peak."""
        before = self._totals()
        best = min(before, key=before.__getitem__, default=0)
        for op, lattice in self.lattices.items():
            leaders = self._best(op)
            for setting in [setting for setting in self.times_us if setting.op == op and setting.num_sms in before]:
                decisive = lattice in small or setting.num_sms == best or setting == leaders[setting.num_sms]
                if decisive and self.count(setting) == 1 and self.calls < self.survey_calls:
                    self.sample(setting)
        after = self._totals()
        if after and min(after.values()) < before[best] - WINDOW * self.noise:
            self._tune(min(after, key=after.__getitem__))
            self._carry(self.sm_counts)

    def _totals(self) -> dict[int, float]:
        """Return the log of the best summed time at each SM count under the cap."""
        return {point.num_sms: math.log(point.time_us) for point in self.curve()}

    def _promising(self) -> int | None:
        """Return the SM count that is likeliest to be picked once its chunks are tuned, if any could be."""
        totals = self._totals()
        best = min(totals, key=totals.__getitem__, default=0)
        hopes = {}
        for num_sms in totals.keys() - self.tuned:
            distance = min([1, *(log_distance(num_sms, other) for other in self.tuned)])
            handicap = math.log1p(self.problem.sm_tolerance) if self.tuned and num_sms < best else 0
            hopes[num_sms] = totals[num_sms] - _RETUNING * distance - handicap
        return min((n for n in sorted(hopes) if hopes[n] <= totals[best]), key=hopes.__getitem__, default=None)

    def _is_clearly_best(self, num_sms: int) -> bool:
        totals = self._totals()
        return all(totals[num_sms] < totals.get(other, math.inf) - WINDOW * self.noise for other in self.tuned)

    def _best(self, op: Op) -> dict[int, Setting]:
        """Return the fastest setting of `op` at each SM count."""
        slowest_first = sorted((s for s in self.times_us if s.op == op), key=lambda s: -self.times_us[s])
        return {setting.num_sms: setting for setting in slowest_first}

    def _carry(self, sm_counts: Sequence[int]) -> None:
        """Try at each SM count the chunks that won at the nearest tuned one."""
        lines = []
        for op, lattice in self.lattices.items():
            winners = [setting for num_sms, setting in self._best(op).items() if num_sms in self.tuned]
            carried = []
            for num_sms in sm_counts:
                nearest = min(winners, key=lambda winner: log_distance(winner.num_sms, num_sms), default=None)
                origin = nearest or self.default.get(op) or lattice.middle(num_sms)
                carried.append(lattice.nearest(origin, num_sms, self.failed))
            lines.append(list(filter(None, carried)))
        self._scan(lines)
        # One failed setting should not cost its whole SM count.
        for line in lines:
            for setting in sorted(self.failed.intersection(line)):
                stand_by = self.lattices[setting.op].nearest(setting, setting.num_sms, self.failed)
                if stand_by and self.is_new(stand_by):
                    self.sample(stand_by)

    def _tune(self, num_sms: int) -> None:
        self.tuned.append(num_sms)
        for op in self.lattices:
            self._descend(op, num_sms)

    def _descend(self, op: Op, num_sms: int) -> None:
        """Scan one whole axis at a time. A move along one that matters may lift a bottleneck that hid the others."""
        lattice = self.lattices[op]
        pending, scanned, detours, rescans = list(lattice.knobs), set[str](), _DETOURS, _RESCANS
        while pending and (origin := self._best(op).get(num_sms)):
            axis = pending.pop(0)
            # A new axis weaves through the earlier ties: that tells them apart, and one may be a bottleneck.
            origins = self._ties(origin) if scanned and axis not in scanned else [origin]
            scanned.add(axis)
            line = lattice.line(origins, axis, self.failed)
            self._scan([line])
            best, others = self._best(op).get(num_sms), [other for other in lattice.knobs if other != axis]
            if best and self.times_us.get(origin, math.inf) > self.times_us[best] * math.exp(WINDOW * self.noise):
                pending = others
            elif rescans and not pending and self._varies(line):
                pending, rescans = others, rescans - 1
            if detours and 2 * len(self.failed.intersection(line)) > len(line):
                pending, detours = [*pending, axis], detours - 1

    def _varies(self, line: Sequence[Setting]) -> bool:
        """Say whether its slower half is further behind its faster half than noise would put it."""
        times = sorted(math.log(self.times_us[setting]) for setting in line if setting in self.times_us)
        half = len(times) // 2
        return half > 0 and (sum(times[-half:]) - sum(times[:half])) / half > _HALVES_APART * self.noise

    def _ties(self, best: Setting) -> list[Setting]:
        limit_us = self.times_us[best] * math.exp(_TIE * self.noise)
        ties = [s for s, time_us in self.times_us.items() if s[:2] == best[:2] and time_us <= limit_us]
        return sorted(ties, key=self.times_us.__getitem__)[:_MOST_TIES]

    def _rescue(self) -> bool:
        """Try the rest if all that was tried under the cap has failed. Return True if that found one that works."""
        if self._totals():
            return False
        for setting in in_turns(lattice.at[n] for n in spread(self.allowed) for lattice in self.lattices.values()):
            if self.is_new(setting) and setting.num_sms not in self._best(setting.op):
                self.sample(setting)
                if self._totals():
                    return True
        return False

    def _scan(self, lines: Sequence[Sequence[Setting]]) -> None:
        """Sample every setting of each op's line, and again those whose one sample may mislead."""
        for setting in filter(self.is_new, self.in_order(lines)):
            self.sample(setting)
        for line in lines:
            while suspect := self._suspect([setting for setting in line if setting in self.times_us]):
                self.sample(suspect)
        if any(len(line) > 1 for line in lines):
            self.race(0)  # which measures the noise
        if self.noise > _LOUD:
            for setting in in_turns(lines):
                if self.count(setting) == 1 and self.problem.allows(setting.num_sms):
                    self.sample(setting)

    def _suspect(self, line: Sequence[Setting]) -> Setting | None:
        """Return a setting whose only sample is far behind a neighbour. Clearing one exposes the next of a burst."""
        times = [math.log(self.times_us[setting]) for setting in line]
        for i, setting in enumerate(line):
            if self.count(setting) == 1 and times[i] > min(times[max(0, i - 1) : i + 2]) + SPIKE:
                return setting
        return None


_SM_COUNTS, _PER_KNOB = 5, 4  # trials of each op, the baseline among them. Dear SM counts leave a knob one fewer
_FIRST_SAMPLES = 3
_SHORT_RACE_CALLS, _LAST_RACE_CALLS = 8, 60  # for each op: before each new trial, and at the end
_CLOSE_ROUNDS = 8  # in turns at the end, since the first samples of two settings lie whole compiles apart
_SURE, _MOST_SAMPLES = 4, 64  # noise deviations, and samples of a setting, to show that fewer SMs cost little
_HOPE = 0.08  # in log time: the gain that a new SM count is chosen to bring
_LEVEL = 0.04  # in log time: counts this close lie on one plateau
_LAST = -1000  # the odds of a count that was tried with other knobs: after all that were not
_FAR_BEHIND = math.log(1.15)  # nothing is expected between two counts that are both this much slower than the best


def most_trials(problem: Problem) -> dict[Op, int]:
    """Return how many settings of each op a tune times at most, unless some fail."""
    return {
        op: min(_limits(problem, op)[0] + problem.finalist_trials(op)[0], len(candidates))
        for op, candidates in problem.candidates.items()
    }


def most_counts(problem: Problem, op: Op) -> int:
    """Return how many SM counts are among them at most."""
    counts = len({setting.num_sms for setting in problem.candidates[op]})
    return min(_limits(problem, op)[1] + problem.finalist_trials(op)[1], counts)


def _limits(problem: Problem, op: Op) -> tuple[int, int]:
    """Return how many settings, and how many SM counts, the search itself may try."""
    useful = [s for s in problem.candidates[op] if problem.allows(s.num_sms) or s == problem.default.get(op)]
    lengths = [len(set(values)) for values in zip(*(s.axes.values() for s in useful), strict=True)]
    usual = _SM_COUNTS + sum(max(_PER_KNOB - problem.dear_counts, length) for length in lengths[1:] if length > 1)
    trials = min(len(useful), max(usual, sum(lengths) * problem.listed))
    counts = len({setting.num_sms for setting in useful})
    return trials, min(counts, _SM_COUNTS if problem.dear_counts and not problem.listed else trials)


class Frugal(Race):
    """Tries few settings, the most promising first, as each new one costs compiles. More samples of one are cheap."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        super().__init__(problem, timer)
        self._most = {op: _limits(problem, op)[0] for op in self.lattices}
        self._most_counts = min(_limits(problem, op)[1] for op in self.lattices)
        self._leaders = dict(self.default)  # whose other knobs are carried to each new SM count
        self._discounts: dict[Setting, float] = {}  # what better knobs, found later, are expected to do to a time

    def trials(self) -> Iterator[None]:
        """Try one setting of each op at a time."""
        for settings in self._proposals():
            new = list(filter(self.is_new, settings))
            if not all(map(self._has_room, new)) and any(map(self.problem.allows, self._shape())):
                return
            for setting in new:
                while setting not in self.failed and self.count(setting) < _FIRST_SAMPLES:
                    self.sample(setting)
            yield
            self.race(_SHORT_RACE_CALLS * len(self.lattices))

    def _has_room(self, setting: Setting) -> bool:
        return sum(other.op == setting.op for other in self.times_us) < self._most[setting.op]

    def _may_visit(self, num_sms: int, shape: Mapping[int, float]) -> bool:
        return num_sms in shape or len(shape) < self._most_counts or not any(map(self.problem.allows, shape))

    def settle(self) -> None:
        """Race, and then time the pick beside the fastest until it is surely within `sm_tolerance`."""
        for _ in range(_CLOSE_ROUNDS):
            curve = self.curve()
            limit_us = min((point.time_us for point in curve), default=0) * math.exp(WINDOW * self.noise)
            close = [s for point in curve if point.time_us <= limit_us for s in point.settings.values()]
            for setting in close if len(close) > len(self.lattices) else ():
                self.sample(setting)
        self.race(_LAST_RACE_CALLS * len(self.lattices))
        while True:
            pick, best = (pick_point(self.curve(), None, tolerance) for tolerance in (self.problem.tolerance, 0))
            if not pick or not best or pick == best:
                return
            least = min((*pick.settings.values(), *best.settings.values()), key=self.count)
            doubt = _SURE * self.noise * math.sqrt(2 / self.count(least) / len(self.lattices))
            within = math.log(pick.time_us / best.time_us) + doubt < math.log1p(self.problem.sm_tolerance)
            if within or self.count(least) >= _MOST_SAMPLES:
                return
            self.sample(least)

    def _proposals(self) -> Iterator[list[Setting]]:
        if not self.allowed:
            return
        if not self._leaders:
            middle = self.allowed[(len(self.allowed) - 1) // 2]
            self._leaders = {op: lattice.middle(middle) for op, lattice in self.lattices.items()}
        yield list(self._leaders.values())
        yield self._carried(self.allowed[-1])
        yield from self._other_knobs()
        yield from self._other_counts(min(self._most_counts, math.inf if self.problem.listed else _SM_COUNTS + 1))
        yield from self._other_knobs()
        yield from self._other_counts(math.inf)

    def _carried(self, num_sms: int) -> list[Setting]:
        nearest = (self.lattices[op].nearest(s, num_sms, self.failed) for op, s in self._leaders.items())
        settings = list(filter(None, nearest))
        return settings if len(settings) == len(self.lattices) else []

    def _shape(self) -> dict[int, float]:
        """Return the log time at each SM count that was tried, as expected with the best knobs so far."""
        times_us = {s: time_us * self._discounts.get(s, 1) for s, time_us in self.times_us.items()}
        return {point.num_sms: math.log(point.time_us) for point in curve_of(self.problem, times_us)}

    def _other_knobs(self) -> Iterator[list[Setting]]:
        """Try every value of each other knob at the SM count that leads."""
        for turn in range(max(len(lattice.knobs) for lattice in self.lattices.values())):
            if (pick := self._leader_with_choices(turn)) is None:
                return
            lines = {op: self._line(origin, turn) for op, origin in pick.settings.items()}
            yield from (list(filter(None, settings)) for settings in zip_longest(*lines.values()))
            times_us = self.times_us
            self._leaders |= pick.settings
            for op, origin in pick.settings.items():
                if origin not in times_us:
                    continue
                best = min(filter(times_us.__contains__, [origin, *lines[op]]), key=times_us.__getitem__)
                if times_us[best] * (1 + self.problem.tolerance) < times_us[origin]:
                    self._leaders[op] = best
                    alike = [s for s in times_us if (s.op, s.swept, best.num_sms) == (op, origin.swept, origin.num_sms)]
                    self._discounts |= dict.fromkeys(alike, times_us[best] / times_us[origin])

    def _leader_with_choices(self, turn: int) -> CurvePoint | None:
        """Return the pick, or the next best if it is the baseline at a count that the user's list leaves out."""
        pick, default = pick_of(self.problem, self.times_us), self.default
        if pick and pick.settings == default and not any(self._line(s, turn) for s in default.values()):
            return pick_of(self.problem, {s: us for s, us in self.times_us.items() if s != default[s.op]}) or pick
        return pick

    def _line(self, origin: Setting, turn: int) -> list[Setting]:
        """List a candidate for each other value of one knob, the nearest first. A lone op may change its SM count."""
        lattice = self.lattices[origin.op]
        counts = self.allowed if len(self.lattices) == 1 else [origin.num_sms]
        nearest_first = sorted(
            (setting for num_sms in counts for setting in lattice.at[num_sms] if setting not in self.failed),
            key=lambda setting: math.dist(lattice.place(setting), lattice.place(origin)),
        )
        line: dict[int, Setting] = {}
        for axis in lattice.knobs[turn : turn + 1]:
            for setting in nearest_first:
                line.setdefault(getattr(setting, axis), setting)
        return [setting for setting in line.values() if setting != origin]

    def _other_counts(self, most: float) -> Iterator[list[Setting]]:
        """Try the SM count with the best odds, until `most` are known or none can win."""
        while len(shape := self._shape()) < most:
            untried = [n for n in self.allowed if any(map(self.is_new, self._carried(n)))]
            known = {n: time for n, time in shape.items() if n not in untried or self._tells_of(n)}
            odds = {num_sms: self._odds(num_sms, known) for num_sms in untried if self._may_visit(num_sms, shape)}
            num_sms = max(odds, key=odds.__getitem__, default=0)
            if not num_sms or (odds[num_sms] == -math.inf and not self.problem.listed):
                return
            yield self._carried(num_sms)

    def _tells_of(self, num_sms: int) -> bool:
        """Tell whether a time with other knobs says what this count would take with the leaders'.

        A lone op may have changed its count and its knobs in one move, and then either may be why it is faster.
        """
        return self.problem.shares_sms or any(setting.num_sms == num_sms for setting in self._discounts)

    def _odds(self, num_sms: int, shape: Mapping[int, float]) -> float:
        """Score an SM count's chance of being picked, as if the curve were a random walk between its known points."""
        allowed = {n: time for n, time in shape.items() if self.problem.allows(n)}
        if not allowed:
            return num_sms
        best, slack = min(allowed.values()), math.log1p(self.problem.tolerance)
        picked = min(n for n, time in allowed.items() if time <= best + slack)
        goal = best + slack * (num_sms < picked)  # fewer SMs win by coming within the tolerance
        doubt = 2 * self.noise
        if num_sms in shape:  # with other knobs
            behind = shape[num_sms] - goal
            return math.inf if num_sms == picked else -math.inf if behind > _FAR_BEHIND else _LAST - behind
        # Beyond the last known point, the curve is taken to be level.
        fewer, more = [n for n in shape if n < num_sms], [n for n in shape if n > num_sms]
        left, right = max(fewer, default=self.allowed[0] / 1.5), min(more, default=self.allowed[-1] * 1.5)
        low, high = shape[max(fewer, default=min(shape))], shape[min(more, default=max(shape))]
        back, ahead = math.log(num_sms / left), math.log(right / num_sms)
        # Twice the SMs are at most twice as fast.
        if (fewer and low - back > goal + doubt) or min(low, high) > best + _FAR_BEHIND + doubt:
            return -math.inf
        expected = (low * ahead + high * back) / (back + ahead)
        if fewer and len(more) > 1 and all(abs(shape[n] - high) <= _LEVEL for n in more):
            expected = min(expected, max(high, low - back))  # a plateau may begin as early as the SMs allow
        return (goal - _HOPE - expected) / math.sqrt(back * ahead / (back + ahead))


STRATEGIES: dict[str, type[Adaptive | Grid]] = {"adaptive": Adaptive, "grid": Grid}


def search(strategy: str, problem: Problem, timer: Timer) -> Outcome:
    """Run a strategy. The same samples always lead to the same requests, so stored samples can resume it."""
    kind = Frugal if problem.costly and strategy == "adaptive" else STRATEGIES[strategy]
    parts, tried, settled = [kind(part, timer) for part in problem.parts()], False, False
    with suppress(OutOfTime):
        # Ops with their own SM counts take turns, so that both have gained wherever the budget ends.
        for _ in zip_longest(*(part.trials() for part in parts)):
            pass
        tried = True
    with suppress(OutOfTime):  # time that is too short for a compile may still do for this
        for part in parts:
            part.settle()
        settled = True
    return conclude(problem, {s: time_us for part in parts for s, time_us in part.times_us.items()}, tried and settled)


HOOK_BUDGET_S = 300  # of a tune that a job waits for, unless its config gives one
_LAST_ROUNDS = 100  # to confirm and soak


class Forecast(NamedTuple):
    trials: int  # at most, unless some fail
    compiles: int  # likewise, on each rank
    rounds: int  # of an op's checked calls. On simulated workers it is within about a factor of 2

    @classmethod
    def of(cls, problem: Problem, target: Target, strategy: str) -> "Forecast":
        candidates = problem.candidates
        trials = most_trials(problem) if problem.costly else {op: len(candidates[op]) for op in OPS}
        counts = {op: len({setting.num_sms for setting in candidates[op]}) for op in OPS}
        counts = {op: most_counts(problem, op) for op in OPS} if problem.costly else counts
        compiles = sum(target.transport.kernels(target, op).total(trials[op], counts[op]) for op in OPS)
        # The adaptive search walks along the axes, so its cost grows with their lengths and not with their product.
        values = {(op, item) for op in OPS for setting in candidates[op] for item in setting.axes.items()}
        timed = sum(trials.values()) if strategy == "grid" else min(sum(trials.values()), len(values))
        return cls(sum(trials.values()), compiles, _LAST_ROUNDS + timed * (problem.warmup + problem.repeat))

    def seconds(self, round_s: float, compile_s: float) -> float:
        return self.rounds * round_s + self.compiles * compile_s

    def __str__(self) -> str:
        return f"about {self.rounds:,} rounds of calls" + f" and up to {self.compiles} compiles" * bool(self.compiles)
