"""How long this process has waited, leaving out the time for which it was suspended."""

import time

_SLACK_S = 0.5


class Stopwatch:
    """For a loop that reads it at every pass. A pass that takes far too long means that the process did not run."""

    def __init__(self) -> None:
        self._last, self._waited_s = time.monotonic(), 0.0

    def read(self, expected_s: float) -> float:
        """Return the seconds waited so far. `expected_s` is the longest that the loop meant to sleep in this pass."""
        now = time.monotonic()
        self._waited_s += min(now - self._last, expected_s + _SLACK_S)
        self._last = now
        return self._waited_s
