"""Which untried settings resemble those that failed. They are tried last, since each failure costs a restart."""

import enum
from collections.abc import Collection, Iterable

from epautotune.space.settings import Setting


class Risk(enum.IntEnum):
    NONE = 0
    NEIGHBOUR = 1  # one step from a failure
    LIKELY = 2  # has a value that has failed twice and never passed


class FailureRisk:
    def __init__(self, candidates: Iterable[Setting]) -> None:
        values: dict[tuple[str, str], set[int]] = {}
        for setting in candidates:
            for axis in setting.axes:
                values.setdefault((setting.op, axis), set()).add(getattr(setting, axis))
        self._steps = {key: {value: step for step, value in enumerate(sorted(axis))} for key, axis in values.items()}

    def level(self, setting: Setting, failed: Collection[Setting], passed: Collection[Setting]) -> Risk:
        failures = [other for other in failed if other.op == setting.op]
        for axis in setting.axes:
            value = getattr(setting, axis)
            if sum(getattr(other, axis) == value for other in failures) >= 2 and not any(
                other.op == setting.op and getattr(other, axis) == value for other in passed
            ):
                return Risk.LIKELY
        return Risk.NEIGHBOUR if any(self._distance(setting, other) == 1 for other in failures) else Risk.NONE

    def _distance(self, one: Setting, other: Setting) -> int:
        far = 1 << 20  # a remembered failure may lie outside today's grid
        steps = ((self._steps[one.op, axis], getattr(one, axis), getattr(other, axis)) for axis in one.axes)
        return sum(abs(step[a] - step.get(b, far)) for step, a, b in steps)
