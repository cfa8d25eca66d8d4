"""Chooses among a few finalists by the time of the job's own steps."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class Step(NamedTuple):
    finalist: int
    time_s: float | None
    size: float = 1.0


class Estimate(NamedTuple):
    step_s: float | None
    gain: float | None
    low: float | None
    high: float | None
    steps: int


class StepOutcome(NamedTuple):
    winner: int
    final: bool
    steps: int
    estimates: list[Estimate]


class StepComparison:
    def __init__(
        self,
        num_sms: Sequence[int],
        baseline: int,
        max_steps: int = 100,
        history: Sequence[Step] = (),
        slow_starts: bool = False,
    ) -> None:
        self.history = [Step(*step) for step in history]
        self._count, self._baseline = len(num_sms), baseline
        self._limit = min(max_steps, 5 * len(num_sms))
        self._pending = deque[int]()

    def next(self) -> int | None:
        issued = len(self.history) + len(self._pending)
        if issued >= self._limit:
            return None
        self._pending.append((self._baseline + issued) % self._count)
        return self._pending[-1]

    def record(self, time_s: float | None, size: float = 1.0) -> None:
        self.history.append(Step(self._pending.popleft(), time_s, size))

    def outcome(self) -> StepOutcome:
        usable = self.history[self._count :]
        times = [[s.time_s for s in usable if s.finalist == i and s.time_s] for i in range(self._count)]
        estimates = [Estimate(None, None, None, None, len(own)) for own in times]
        winner, best = self._baseline, 0.01
        for i, own in enumerate(times):
            if own and times[self._baseline]:
                gain = 1 - median(own) / median(times[self._baseline])
                low, high = (1 - pick(own) / median(times[self._baseline]) for pick in (max, min))
                estimates[i] = Estimate(median(own), gain, low, high, len(own))
                if gain > best:
                    winner, best = i, gain
        issued = len(self.history) + len(self._pending)
        return StepOutcome(winner, issued >= self._limit, issued, estimates)
