"""Choosing the few SM counts that take turns in a job's own steps."""

import math
from collections.abc import Sequence

from epautotune.search.pick import curve_of, pick_of, pick_point
from epautotune.search.problem import CurvePoint, Outcome, Problem

_CHALLENGERS = 4
FEWER = 0.55  # of the baseline's SMs: the best count in the one published sweep where fewer won was half the default
_WORTH_A_TURN = 0.95  # of the baseline's transfer time, for other chunks at its own SM count


def switchable(problem: Problem, outcome: Outcome) -> Outcome:
    """Keep what can take turns with the default on a live buffer. With an SM count for each op, that has its chunks."""
    if problem.shares_sms:
        return outcome
    alike = {s: time_us for s, time_us in outcome.times_us.items() if s.swept == problem.default[s.op].swept}
    pick = pick_of(problem, alike)
    curve = [pick if pick and point.num_sms == pick.num_sms else point for point in curve_of(problem, alike)]
    return Outcome(pick, curve, alike, outcome.finished)


def choose_finalists(
    curve: Sequence[CurvePoint], baseline_sms: int, baseline_us: float, pick_sms: int, sm_tolerance: float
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
    if (own := points.get(baseline_sms)) and (pick_sms == baseline_sms or own.time_us < _WORTH_A_TURN * baseline_us):
        chosen.add(baseline_sms)
    return [points[n] for n in sorted(chosen)]


def _distance(one: float, other: float) -> float:
    return abs(math.log(one / other))
