"""Spends single calls on whichever comparison is most likely to change the pick."""

import math
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import NamedTuple

from epautotune.search.lattice import Lattice
from epautotune.search.pick import curve_of, pick_point
from epautotune.search.problem import CurvePoint, Problem
from epautotune.search.samples import LEAST_REPEATS, SampleStore
from epautotune.space.settings import Op, Setting

WINDOW = 5  # noise deviations behind the best, beyond which a setting has clearly lost
_MOST_CONTENDERS = 48  # for each op; a fit costs the square of this
_LEADER_SAMPLES = 3
_NEGLIGIBLE = 0.0003  # the expected gain, as a share of the time, that is not worth another call
_NORMAL = NormalDist()


class Duel(NamedTuple):
    stake: float  # the share of time that deciding it now is expected to lose
    weights: Mapping[Setting, float]  # of each log time in the difference between the two sides


class Race:
    def __init__(self, problem: Problem, store: SampleStore, lattices: Mapping[Op, Lattice]) -> None:
        from epautotune.search.surface import Surface  # numpy loads slowly, and `--help` lists the strategies

        self._problem = problem
        self._store = store
        self._surfaces = {op: Surface(lattice) for op, lattice in lattices.items()}
        self._contenders: dict[Setting, float] = {}

    def times_us(self) -> dict[Setting, float]:
        """Return the best estimate for each usable setting: smoothed for the contenders, as read for the rest."""
        readings = self._store.readings
        times_us = {setting: math.exp(reading.log_time) for setting, reading in readings.items()}
        close = self._close(times_us)
        self._contenders = {}
        for op, surface in self._surfaces.items():
            chosen = [setting for setting in close if setting.op == op][:_MOST_CONTENDERS]
            self._contenders |= surface.fit({setting: readings[setting] for setting in chosen}, self._store.noise)
        return times_us | {setting: math.exp(value) for setting, value in self._contenders.items()}

    def run(self, calls: int) -> None:
        """Race until nothing is at stake or `calls` are spent. Leaders are always timed again, to rule out luck."""
        limit = self._store.calls + calls
        while True:
            times_us = self.times_us()
            curve = curve_of(self._problem, times_us)
            setting = self._unproven(curve)
            if setting is None and self._store.calls < limit:
                duel = max(self._duels(curve, times_us), key=lambda duel: duel.stake, default=None)
                if duel and duel.stake > _NEGLIGIBLE:
                    setting = self._most_telling(duel)
            if setting is None:
                return
            self._store.sample(setting)

    def _close(self, times_us: Mapping[Setting, float]) -> list[Setting]:
        """List the settings that could still be picked, the likeliest first."""
        curve = {p.num_sms: p for p in curve_of(self._problem, times_us) if self._problem.allows(p.num_sms)}
        if not curve:
            return []
        window = math.exp(WINDOW * self._store.noise)
        limit_us = min(point.time_us for point in curve.values()) * window * (1 + self._problem.tolerance)
        totals_us = {}
        for setting, time_us in times_us.items():
            if point := curve.get(setting.num_sms):
                best_us = times_us[point.settings[setting.op]]
                total_us = point.time_us - best_us + time_us
                if time_us <= best_us * window and total_us <= limit_us:
                    totals_us[setting] = total_us
        return sorted(totals_us, key=totals_us.__getitem__)

    def _unproven(self, curve: list[CurvePoint]) -> Setting | None:
        """Return a setting that lacks the samples to be picked, or to be quoted as what lifting the cap would give."""
        problem, store = self._problem, self._store
        points = pick_point(curve, problem.max_sms, problem.tolerance), pick_point(curve, None, 0)
        leaders = [setting for point in points if point for setting in point.settings.values()]
        least = min(leaders, key=store.count, default=None)
        return least if least and (store.count(least) < _LEADER_SAMPLES or store.repeats < LEAST_REPEATS) else None

    def _duels(self, curve: list[CurvePoint], times_us: Mapping[Setting, float]) -> Iterator[Duel]:
        problem = self._problem
        best = pick_point(curve, problem.max_sms, 0)
        pick = pick_point(curve, problem.max_sms, problem.tolerance)
        if not best or not pick:
            return
        points = {point.num_sms: point for point in curve}
        for setting in self._contenders:
            point = points[setting.num_sms]
            rival = {**point.settings, setting.op: setting}
            if point is pick and setting != pick.settings[setting.op]:
                yield self._duel(rival, pick.settings, 0, times_us)
            else:
                # Fewer SMs win by coming within the tolerance.
                handicap = math.log1p(problem.tolerance) if point.num_sms < best.num_sms else 0
                yield self._duel(rival, best.settings, handicap, times_us)

    def _duel(
        self, a: Mapping[Op, Setting], b: Mapping[Op, Setting], handicap: float, times_us: Mapping[Setting, float]
    ) -> Duel:
        a_us, b_us = (sum(times_us[setting] for setting in side.values()) for side in (a, b))
        weights: dict[Setting, float] = {}
        for op in a:
            if a[op] != b[op]:
                weights |= {a[op]: times_us[a[op]] / a_us, b[op]: -times_us[b[op]] / b_us}
        variance = sum(weight * self._shared(setting, weights) for setting, weight in weights.items())
        if variance <= 0:
            return Duel(0, weights)
        deviation = self._store.noise * math.sqrt(variance)
        lead = abs(math.log(a_us / b_us) - handicap) / deviation
        return Duel(deviation * (_NORMAL.pdf(lead) - lead * _NORMAL.cdf(-lead)), weights)

    def _most_telling(self, duel: Duel) -> Setting:
        """Return the setting whose next sample removes the most doubt about the duel."""
        return max(duel.weights, key=lambda s: self._shared(s, duel.weights) ** 2 / (1 + self._shared(s, {s: 1})))

    def _shared(self, setting: Setting, weights: Mapping[Setting, float]) -> float:
        """Return the covariance of one log time with a weighted sum of them, in units of one sample's variance."""
        if setting not in self._contenders:
            return weights[setting] / self._store.readings[setting].samples
        surface = self._surfaces[setting.op]
        return sum(
            weight * surface.covariance(setting, other)
            for other, weight in weights.items()
            if other.op == setting.op and other in self._contenders
        )
