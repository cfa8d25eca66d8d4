"""Tries few settings, the most promising first, where each new one costs compiles. More samples of one are cheap."""

import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from epautotune.search.pick import WINDOW, Race, curve_of, pick_of, pick_point
from epautotune.search.problem import CurvePoint, Problem, Timer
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


class Frugal(Race):
    """The search for one SM count, and for the other knobs of the ops that share it."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        super().__init__(problem, timer)
        self._most = {op: _limits(problem, op)[0] for op in self.lattices}
        self._most_counts = min(_limits(problem, op)[1] for op in self.lattices)
        self._leaders = dict(problem.default)  # whose other knobs are carried to each new SM count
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
            self.race(_RACE_CALLS * len(self.lattices))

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
        pick, default = pick_of(self.problem, self.times_us), self.problem.default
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
