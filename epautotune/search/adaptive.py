"""Surveys the grid with one sample of each of a few settings, then races the ones that are left."""

import math
from collections.abc import Sequence

from epautotune.search.lattice import Lattice, in_turns, sm_order, spread
from epautotune.search.pick import curve_of
from epautotune.search.problem import Problem, Timer
from epautotune.search.race import WINDOW, Race
from epautotune.search.samples import SPIKE, SampleStore
from epautotune.space.settings import Op, Setting

_SMALL = 50  # candidates of one op, up to which each gets a sample
_FIRST_SM_COUNTS = 4  # tried first, to find where tuning the chunks is worth it
_RETUNING = math.log(1.2)  # what chunks of its own may give an SM count that is far from every tuned one
_LOUD = 0.06  # noise at which a single sample says too little
_TIE, _MOST_TIES = 0.75, 4  # in noise deviations behind the best
_RESCANS = 2  # of an axis, after a move that brought no clear gain
_DETOURS = 3  # new lines tried when most of one fails

# Calls for each op. Further SM counts are tuned only while the survey's budget lasts.
_SURVEY_CALLS_PER_CANDIDATE, _LEAST_SURVEY_CALLS, _MOST_SURVEY_CALLS = 0.3, 150, 600
_RACE_CALLS = 36


class Adaptive:
    def __init__(self, problem: Problem, timer: Timer) -> None:
        self.problem = problem
        self.store = SampleStore(problem, timer)
        self.lattices = {op: Lattice(candidates) for op, candidates in problem.candidates.items()}
        self.race = Race(problem, self.store, self.lattices)
        self.times_us = self.race.times_us
        counts = [set(lattice.at) for lattice in self.lattices.values()]
        self.sm_counts = sorted(set.intersection(*counts)) if counts else []
        self.tuned: list[int] = []  # the SM counts whose chunks were scanned
        self.survey_calls = sum(
            min(max(_SURVEY_CALLS_PER_CANDIDATE * lattice.size, _LEAST_SURVEY_CALLS), _MOST_SURVEY_CALLS)
            for lattice in self.lattices.values()
        )

    def run(self) -> None:
        for setting in self.problem.default.values():
            self.store.sample(setting)
        small = [lattice for lattice in self.lattices.values() if lattice.size <= _SMALL]
        if len(small) < len(self.lattices):
            self._survey()
        self._scan([[setting for num_sms in self.sm_counts for setting in lattice.at[num_sms]] for lattice in small])
        self._rescue()
        if len(self.sm_counts) > 1:
            self._review(small)
        spare = max(self.survey_calls - self.store.calls, 0) if self.store.noise > _LOUD else 0
        self.race.run(_RACE_CALLS * len(self.lattices) + int(spare / 2))
        while self._rescue():  # the finalists failed late
            self.race.run(0)

    def _survey(self) -> None:
        """Alternate between tuning the chunks at one SM count and trying them at the others."""
        self._carry(sorted(spread(list(filter(self.problem.allows, self.sm_counts)))[:_FIRST_SM_COUNTS]))
        self._rescue()
        if num_sms := self._promising():
            self._tune(num_sms)
        self._carry(self.sm_counts)
        while (num_sms := self._promising()) and (
            self.store.calls < self.survey_calls or self._is_clearly_best(num_sms)
        ):
            self._tune(num_sms)
            totals = self._totals()
            self._carry([count for count, total in totals.items() if total < min(totals.values()) + _RETUNING])

    def _review(self, small: Sequence[Lattice]) -> None:
        """Spend what is left of the survey's calls on second samples: a spike can hide a peak."""
        store, before = self.store, self._totals()
        best = min(before, key=before.__getitem__, default=0)
        for op, lattice in self.lattices.items():
            leaders = self._best(op)
            for setting in [setting for setting in store.readings if setting.op == op and setting.num_sms in before]:
                decisive = lattice in small or setting.num_sms == best or setting == leaders[setting.num_sms]
                if decisive and store.count(setting) == 1 and store.calls < self.survey_calls:
                    store.sample(setting)
        after = self._totals()
        if after and min(after.values()) < before[best] - WINDOW * store.noise:
            self._tune(min(after, key=after.__getitem__))
            self._carry(self.sm_counts)

    def _totals(self) -> dict[int, float]:
        """Return the log of the best summed time at each SM count under the cap."""
        curve = curve_of(self.problem, self.times_us())
        return {point.num_sms: math.log(point.time_us) for point in curve if self.problem.allows(point.num_sms)}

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
        return all(totals[num_sms] < totals.get(other, math.inf) - WINDOW * self.store.noise for other in self.tuned)

    def _best(self, op: Op) -> dict[int, Setting]:
        """Return the fastest setting of `op` at each SM count."""
        times_us = self.times_us()
        slowest_first = sorted((setting for setting in times_us if setting.op == op), key=lambda s: -times_us[s])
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
                carried.append(lattice.nearest(origin, num_sms, self.store.failed))
            lines.append(list(filter(None, carried)))
        self._scan(lines)
        # One failed setting should not cost its whole SM count.
        for line in lines:
            for setting in sorted(self.store.failed.intersection(line)):
                if stand_by := self.lattices[setting.op].nearest(setting, setting.num_sms, self.store.failed):
                    self._sample_if_new(stand_by)

    def _tune(self, num_sms: int) -> None:
        self.tuned.append(num_sms)
        for op in self.lattices:
            self._descend(op, num_sms)

    def _descend(self, op: Op, num_sms: int) -> None:
        """Scan one whole axis at a time. A move along one that matters may lift a bottleneck that hid the others."""
        store, lattice = self.store, self.lattices[op]
        pending, scanned, detours, rescans = list(lattice.knobs), set[str](), _DETOURS, _RESCANS
        while pending and (origin := self._best(op).get(num_sms)):
            axis = pending.pop(0)
            # A new axis weaves through the earlier ties: that tells them apart, and one may be a bottleneck.
            origins = self._ties(origin) if scanned and axis not in scanned else [origin]
            scanned.add(axis)
            line = lattice.line(origins, axis, store.failed)
            self._scan([line])
            best, others = self._best(op).get(num_sms), [other for other in lattice.knobs if other != axis]
            if best and store.lead(best, origin) > WINDOW * store.noise:
                pending = others
            elif rescans and not pending and store.varies(line):
                pending, rescans = others, rescans - 1
            if detours and 2 * len(store.failed.intersection(line)) > len(line):
                pending, detours = [*pending, axis], detours - 1

    def _ties(self, best: Setting) -> list[Setting]:
        times_us = self.times_us()
        limit_us = times_us[best] * math.exp(_TIE * self.store.noise)
        ties = [s for s in times_us if (s.op, s.num_sms) == (best.op, best.num_sms) and times_us[s] <= limit_us]
        return sorted(ties, key=times_us.__getitem__)[:_MOST_TIES]

    def _rescue(self) -> bool:
        """Try the rest if all that was tried under the cap has failed. Return True if that found one that works."""
        if self._totals():
            return False
        allowed = spread(list(filter(self.problem.allows, self.sm_counts)))
        working = {(setting.op, setting.num_sms) for setting in self.store.readings}
        for setting in in_turns(lattice.at[num_sms] for num_sms in allowed for lattice in self.lattices.values()):
            if (setting.op, setting.num_sms) not in working:
                self._sample_if_new(setting)
                if setting in self.store.readings:
                    working.add((setting.op, setting.num_sms))
                    if self._totals():
                        return True
        return False

    def _scan(self, lines: Sequence[Sequence[Setting]]) -> None:
        """Sample every setting of each op's line, and again those whose one sample may mislead."""
        store = self.store
        # Useful wherever it is cut: SM counts under the cap come first, each with all its ops.
        for num_sms in sm_order({setting.num_sms for line in lines for setting in line}, self.problem.allows):
            for setting in in_turns([setting for setting in line if setting.num_sms == num_sms] for line in lines):
                self._sample_if_new(setting)
        for line in lines:
            while suspect := self._suspect([setting for setting in line if setting in store.readings]):
                store.sample(suspect)
        if any(len(line) > 1 for line in lines):
            self.race.run(0)  # which measures the noise
        if store.noise > _LOUD:
            for setting in in_turns(lines):
                if store.count(setting) == 1 and self.problem.allows(setting.num_sms):
                    store.sample(setting)

    def _sample_if_new(self, setting: Setting) -> None:
        if self.store.is_new(setting):
            self.store.sample(setting)

    def _suspect(self, line: Sequence[Setting]) -> Setting | None:
        """Return a setting whose only sample is far behind a neighbour. Clearing one exposes the next of a burst."""
        times = [self.store.readings[setting].log_time for setting in line]
        for i, setting in enumerate(line):
            if self.store.count(setting) == 1 and times[i] > min(times[max(0, i - 1) : i + 2]) + SPIKE:
                return setting
        return None
