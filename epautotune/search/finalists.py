"""Choosing the few SM counts that take turns in a job's own steps."""

import math
from collections.abc import Sequence

from epautotune.search.pick import pick_point
from epautotune.search.problem import CurvePoint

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
