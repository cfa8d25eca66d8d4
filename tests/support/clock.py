"""Deadlines that run on a test's own clock, so that they pass at the same point on a fast machine and a slow one."""

import contextlib
from types import SimpleNamespace
from unittest import mock


@contextlib.contextmanager
def deadlines_by(now_s):
    """Have the budget, and the wait for a child's answer, read `now_s()` in this process."""

    def stopwatch():
        began_s = now_s()
        return SimpleNamespace(read=lambda expected_s: now_s() - began_s)

    with (
        mock.patch("epautotune.workers.pool.time", SimpleNamespace(monotonic=now_s)),
        mock.patch("epautotune.workers.pool.Stopwatch", stopwatch),
    ):
        yield
