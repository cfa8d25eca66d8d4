"""From times to a choice: the best settings at each SM count, the SM rules, and winners on an edge."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from epautotune.search.problem import CurvePoint, Outcome, Problem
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
