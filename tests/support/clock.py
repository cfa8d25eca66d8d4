"""Deadlines and steps that run on a test's own clock, so that a fast machine and a slow one give the same result."""

import contextlib
import json
import os
from pathlib import Path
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


def time_steps_by_calls(fast_sms):
    """Have a step take a second for each call that its process logs on `fast_sms`, and two for each other call."""

    def now_s():
        events = map(
            json.loads, Path(os.environ["DEEP_EP_STANDIN_LOG"], f"{os.getpid()}.jsonl").read_text().splitlines()
        )
        return sum(1 + (one["num_sms"] != fast_sms) for one in events if one["event"] in ("dispatch", "combine"))

    mock.patch("epautotune.live.steps.time", SimpleNamespace(perf_counter=now_s)).start()
