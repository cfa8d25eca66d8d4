"""The wall clock of one tune: what is left of `budget_s`, and where the rest went."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator


class Budget:
    def __init__(self, budget_s: float | None) -> None:
        self._since = time.monotonic()
        self._deadline = self._since + (budget_s or math.inf)
        self._phase = "other"
        self._seconds: dict[str, float] = defaultdict(float)
        self.reserve_s = 0.0  # kept back for the phases still to come

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def overrun_limit_s(self) -> float:
        """When to cut a trial short, so that a hang leaves most of the reserve."""
        return self.left_s - 0.75 * max(self.reserve_s, 0)

    def affords(self, cost_s: float) -> bool:
        return cost_s < self.left_s - self.reserve_s

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another is not counted twice."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def seconds(self) -> dict[str, float]:
        return {name: round(seconds, 3) for name, seconds in self._seconds.items() if name != "other"}

    def _switch(self, name: str) -> str:
        now, previous = time.monotonic(), self._phase
        self._seconds[previous] += now - self._since
        self._since, self._phase = now, name
        return previous
