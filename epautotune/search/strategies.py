"""The strategies by name. Where settings cost compiles, `frugal.py` stands in for the adaptive one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest

from epautotune.search.frugal import Frugal
from epautotune.search.pick import SPIKE, WINDOW, Race, conclude
from epautotune.search.problem import Lattice, Outcome, OutOfTime, Problem, Timer, in_turns, sm_order, spread
from epautotune.search.statistic import estimate
from epautotune.space.settings import Op, Setting


class Grid:
    """Times every candidate in full."""

    def __init__(self, problem: Problem, timer: Timer) -> None:
        self._problem, self._timer = problem, timer
        self.times_us: dict[Setting, float] = {}

    def trials(self) -> Iterator[None]:
        """Start with the defaults, then SM counts under the cap, so that a run is useful wherever it is cut."""
        problem = self._problem
        lattices = [Lattice(candidates) for candidates in problem.candidates.values()]
        order = list(problem.default.values())
        for num_sms in sm_order({num_sms for lattice in lattices for num_sms in lattice.at}, problem.allows):
            order += in_turns(lattice.at.get(num_sms, []) for lattice in lattices)
        for setting in dict.fromkeys(order):
            if samples := self._timer.sample(setting, problem.warmup, problem.repeat):
                self.times_us[setting] = estimate(samples)
            yield

    def settle(self) -> None:
        """Nothing is left in doubt."""


_SMALL = 50  # candidates of one op, up to which each gets a sample
_FIRST_SM_COUNTS = 4  # tried first, to find where tuning the chunks is worth it
_RETUNING = math.log(1.2)  # what chunks of its own may give an SM count that is far from every tuned one
_LOUD = 0.06  # noise at which a single sample says too little
_TIE, _MOST_TIES = 1.5, 4  # in noise deviations behind the best
_HALVES_APART = 2.0  # noise alone gives 1.6
_RESCANS = 2  # of an axis, after a move that brought no clear gain
_DETOURS = 3  # new lines tried when most of one fails

# Calls for each op. Further SM counts are tuned only while the survey's budget lasts.
_SURVEY_CALLS_PER_CANDIDATE, _LEAST_SURVEY_CALLS, _MOST_SURVEY_CALLS = 0.3, 150, 600
_RACE_CALLS, _SM_RACE_CALLS = 33, 15  # the second in addition, where an SM count has to be chosen too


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
        for setting in self.problem.default.values():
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
            distance = min([1, *(abs(math.log(num_sms / other)) for other in self.tuned)])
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
                nearest = min(winners, key=lambda winner: abs(math.log(winner.num_sms / num_sms)), default=None)
                origin = nearest or self.problem.default.get(op) or lattice.middle(num_sms)
                carried.append(lattice.nearest(origin, num_sms, self.failed))
            lines.append(list(filter(None, carried)))
        self._scan(lines)
        # One failed setting should not cost its whole SM count.
        for line in lines:
            for setting in sorted(self.failed.intersection(line)):
                if stand_by := self.lattices[setting.op].nearest(setting, setting.num_sms, self.failed):
                    self._sample_if_new(stand_by)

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
            if setting.num_sms not in self._best(setting.op):
                self._sample_if_new(setting)
                if self._totals():
                    return True
        return False

    def _scan(self, lines: Sequence[Sequence[Setting]]) -> None:
        """Sample every setting of each op's line, and again those whose one sample may mislead."""
        # Useful wherever it is cut: SM counts under the cap come first, each with all its ops.
        for num_sms in sm_order({setting.num_sms for line in lines for setting in line}, self.problem.allows):
            for setting in in_turns([setting for setting in line if setting.num_sms == num_sms] for line in lines):
                self._sample_if_new(setting)
        for line in lines:
            while suspect := self._suspect([setting for setting in line if setting in self.times_us]):
                self.sample(suspect)
        if any(len(line) > 1 for line in lines):
            self.race(0)  # which measures the noise
        if self.noise > _LOUD:
            for setting in in_turns(lines):
                if self.count(setting) == 1 and self.problem.allows(setting.num_sms):
                    self.sample(setting)

    def _sample_if_new(self, setting: Setting) -> None:
        if self.is_new(setting):
            self.sample(setting)

    def _suspect(self, line: Sequence[Setting]) -> Setting | None:
        """Return a setting whose only sample is far behind a neighbour. Clearing one exposes the next of a burst."""
        times = [math.log(self.times_us[setting]) for setting in line]
        for i, setting in enumerate(line):
            if self.count(setting) == 1 and times[i] > min(times[max(0, i - 1) : i + 2]) + SPIKE:
                return setting
        return None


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
