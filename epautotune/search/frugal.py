"""Tries few settings, the most promising first, where each new one costs compiles. More samples of one are cheap."""

import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from epautotune.search.lattice import Lattice
from epautotune.search.pick import curve_of, pick_of, pick_point
from epautotune.search.problem import CurvePoint, OutOfTime, Problem, Timer
from epautotune.search.race import WINDOW, Race
from epautotune.search.samples import SampleStore
from epautotune.space.settings import Op, Setting

_SM_COUNTS, _PER_KNOB = 5, 4  # trials of each op, the baseline among them. Dear SM counts leave a knob one fewer
_FIRST_SAMPLES = 3
_RACE_CALLS, _LAST_RACE_CALLS = 8, 60  # for each op: before each new trial, and at the end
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


class Frugal:
    def __init__(self, problem: Problem, timer: Timer) -> None:
        self._walks = [_Walk(part, timer) for part in problem.parts()]

    def run(self) -> None:
        """Let ops with their own SM counts take turns, so that both have gained wherever the budget ends."""
        try:
            for _ in zip_longest(*(walk.trials() for walk in self._walks)):
                pass
        except OutOfTime:
            self._race()  # time that is too short for a compile may still do for this
            raise
        self._race()

    def times_us(self) -> dict[Setting, float]:
        return {setting: time_us for walk in self._walks for setting, time_us in walk.race.times_us().items()}

    def _race(self) -> None:
        for walk in self._walks:
            walk.settle()


class _Walk:
    """The search for one SM count, and for the other knobs of the ops that share it."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        self._problem, self._store = problem, SampleStore(problem, timer)
        self.lattices = {op: Lattice(candidates) for op, candidates in problem.candidates.items()}
        self.race = Race(problem, self._store, self.lattices)
        counts = set.intersection(*(set(lattice.at) for lattice in self.lattices.values()))
        self._allowed = sorted(filter(problem.allows, counts))
        self._most = {op: _limits(problem, op)[0] for op in self.lattices}
        self._most_counts = min(_limits(problem, op)[1] for op in self.lattices)
        self._leaders = dict(problem.default)  # whose other knobs are carried to each new SM count
        self._discounts: dict[Setting, float] = {}  # what better knobs, found later, are expected to do to a time

    def trials(self) -> Iterator[None]:
        """Try one setting of each op at a time."""
        store = self._store
        for settings in self._proposals():
            new = list(filter(store.is_new, settings))
            if not all(map(self._has_room, new)) and any(map(self._problem.allows, self._shape())):
                return
            for setting in new:
                while setting not in store.failed and store.count(setting) < _FIRST_SAMPLES:
                    store.sample(setting)
            yield
            self.race.run(_RACE_CALLS * len(self.lattices))

    def _has_room(self, setting: Setting) -> bool:
        return sum(other.op == setting.op for other in self._store.readings) < self._most[setting.op]

    def _may_visit(self, num_sms: int, shape: Mapping[int, float]) -> bool:
        return num_sms in shape or len(shape) < self._most_counts or not any(map(self._problem.allows, shape))

    def settle(self) -> None:
        """Race, and then time the pick beside the fastest until it is surely within `sm_tolerance`."""
        problem, store = self._problem, self._store
        for _ in range(_CLOSE_ROUNDS):
            curve = [point for point in curve_of(problem, self.race.times_us()) if problem.allows(point.num_sms)]
            limit_us = min((point.time_us for point in curve), default=0) * math.exp(WINDOW * store.noise)
            close = [s for point in curve if point.time_us <= limit_us for s in point.settings.values()]
            for setting in close if len(close) > len(self.lattices) else ():
                store.sample(setting)
        self.race.run(_LAST_RACE_CALLS * len(self.lattices))
        while True:
            curve = curve_of(problem, self.race.times_us())
            pick, best = (pick_point(curve, problem.max_sms, tolerance) for tolerance in (problem.tolerance, 0))
            if not pick or not best or pick == best:
                return
            least = min((*pick.settings.values(), *best.settings.values()), key=store.count)
            doubt = _SURE * store.noise * math.sqrt(2 / store.count(least) / len(self.lattices))
            within = math.log(pick.time_us / best.time_us) + doubt < math.log1p(problem.sm_tolerance)
            if within or store.count(least) >= _MOST_SAMPLES:
                return
            store.sample(least)

    def _proposals(self) -> Iterator[list[Setting]]:
        if not self._allowed:
            return
        if not self._leaders:
            middle = self._allowed[(len(self._allowed) - 1) // 2]
            self._leaders = {op: lattice.middle(middle) for op, lattice in self.lattices.items()}
        yield list(self._leaders.values())
        yield self._carried(self._allowed[-1])
        yield from self._other_knobs()
        yield from self._other_counts(min(self._most_counts, math.inf if self._problem.listed else _SM_COUNTS + 1))
        yield from self._other_knobs()
        yield from self._other_counts(math.inf)

    def _carried(self, num_sms: int) -> list[Setting]:
        nearest = (self.lattices[op].nearest(s, num_sms, self._store.failed) for op, s in self._leaders.items())
        settings = list(filter(None, nearest))
        return settings if len(settings) == len(self.lattices) else []

    def _shape(self) -> dict[int, float]:
        """Return the log time at each SM count that was tried, as expected with the best knobs so far."""
        times_us = {s: time_us * self._discounts.get(s, 1) for s, time_us in self.race.times_us().items()}
        return {point.num_sms: math.log(point.time_us) for point in curve_of(self._problem, times_us)}

    def _other_knobs(self) -> Iterator[list[Setting]]:
        """Try every value of each other knob at the SM count that leads."""
        problem = self._problem
        for turn in range(max(len(lattice.knobs) for lattice in self.lattices.values())):
            if (pick := self._leader_with_choices(turn)) is None:
                return
            lines = {op: self._line(origin, turn) for op, origin in pick.settings.items()}
            yield from (list(filter(None, settings)) for settings in zip_longest(*lines.values()))
            times_us = self.race.times_us()
            self._leaders |= pick.settings
            for op, origin in pick.settings.items():
                if origin not in times_us:
                    continue
                best = min(filter(times_us.__contains__, [origin, *lines[op]]), key=times_us.__getitem__)
                if times_us[best] * (1 + problem.tolerance) < times_us[origin]:
                    self._leaders[op] = best
                    alike = [s for s in times_us if (s.op, s.swept, best.num_sms) == (op, origin.swept, origin.num_sms)]
                    self._discounts |= dict.fromkeys(alike, times_us[best] / times_us[origin])

    def _leader_with_choices(self, turn: int) -> CurvePoint | None:
        """Return the pick, or the next best if it is the baseline at a count that the user's list leaves out."""
        times_us = self.race.times_us()
        pick = pick_of(self._problem, times_us)
        if (
            pick
            and pick.settings == self._problem.default
            and not any(self._line(s, turn) for s in pick.settings.values())
        ):
            others = {s: time_us for s, time_us in times_us.items() if s != pick.settings[s.op]}
            return pick_of(self._problem, others) or pick
        return pick

    def _line(self, origin: Setting, turn: int) -> list[Setting]:
        """List a candidate for each other value of one knob, the nearest first. A lone op may change its SM count."""
        lattice = self.lattices[origin.op]
        counts = self._allowed if len(self.lattices) == 1 else [origin.num_sms]
        nearest_first = sorted(
            (setting for num_sms in counts for setting in lattice.at[num_sms] if setting not in self._store.failed),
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
            untried = [n for n in self._allowed if any(map(self._store.is_new, self._carried(n)))]
            known = {n: time for n, time in shape.items() if n not in untried or self._tells_of(n)}
            odds = {num_sms: self._odds(num_sms, known) for num_sms in untried if self._may_visit(num_sms, shape)}
            num_sms = max(odds, key=odds.__getitem__, default=0)
            if not num_sms or (odds[num_sms] == -math.inf and not self._problem.listed):
                return
            yield self._carried(num_sms)

    def _tells_of(self, num_sms: int) -> bool:
        """Tell whether a time with other knobs says what this count would take with the leaders'.

        A lone op may have changed its count and its knobs in one move, and then either may be why it is faster.
        """
        return self._problem.shares_sms or any(setting.num_sms == num_sms for setting in self._discounts)

    def _odds(self, num_sms: int, shape: Mapping[int, float]) -> float:
        """Score an SM count's chance of being picked, as if the curve were a random walk between its known points."""
        allowed = {n: time for n, time in shape.items() if self._problem.allows(n)}
        if not allowed:
            return num_sms
        best, slack = min(allowed.values()), math.log1p(self._problem.tolerance)
        picked = min(n for n, time in allowed.items() if time <= best + slack)
        goal = best + slack * (num_sms < picked)  # fewer SMs win by coming within the tolerance
        doubt = 2 * self._store.noise
        if num_sms in shape:  # with other knobs
            behind = shape[num_sms] - goal
            return math.inf if num_sms == picked else -math.inf if behind > _FAR_BEHIND else _LAST - behind
        # Beyond the last known point, the curve is taken to be level.
        fewer, more = [n for n in shape if n < num_sms], [n for n in shape if n > num_sms]
        left, right = max(fewer, default=self._allowed[0] / 1.5), min(more, default=self._allowed[-1] * 1.5)
        low, high = shape[max(fewer, default=min(shape))], shape[min(more, default=max(shape))]
        back, ahead = math.log(num_sms / left), math.log(right / num_sms)
        # Twice the SMs are at most twice as fast.
        if (fewer and low - back > goal + doubt) or min(low, high) > best + _FAR_BEHIND + doubt:
            return -math.inf
        expected = (low * ahead + high * back) / (back + ahead)
        if fewer and len(more) > 1 and all(abs(shape[n] - high) <= _LEVEL for n in more):
            expected = min(expected, max(high, low - back))  # a plateau may begin as early as the SMs allow
        return (goal - _HOPE - expected) / math.sqrt(back * ahead / (back + ahead))
