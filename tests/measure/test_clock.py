"""The clock's head start, on a pretended GPU whose host is slow."""

from unittest import mock

import pytest
import torch

from epautotune.measure.probe import Clock

CYCLES_PER_MS = 2_000_000


@pytest.mark.parametrize(
    ("python_ms", "host_waits", "final_ms", "warned"),
    [
        ([0.5], False, 1, False),
        ([10, 0.5], False, 1, False),
        ([10], False, 16, False),
        ([10], True, 1, False),
        ([100], False, 64, True),
    ],
)
def test_it_grows_until_the_host_keeps_up(python_ms, host_waits, final_ms, warned):
    clock, now_s, calls = Clock(None, torch.device("cpu")), [0.0], []
    clock._runs_ahead, clock._l2, clock._cycle_s = True, torch.zeros(1), 1e-3 / CYCLES_PER_MS

    def call():
        calls.append(python_ms[min(len(calls), len(python_ms) - 1)])
        now_s[0] += calls[-1] / 1e3

    with (
        mock.patch("epautotune.measure.probe.logger") as logger,
        mock.patch("time.perf_counter", lambda: now_s[0]),
        mock.patch.multiple(torch.cuda, _sleep=mock.DEFAULT, Event=mock.DEFAULT) as cuda,
    ):
        while not calls or clock.lengthen_if_late():
            with mock.patch.object(clock, "_device", torch.device("cuda")):
                clock.time(call, host_waits)
    assert (cuda["_sleep"].call_args.args[0] / CYCLES_PER_MS, logger.warning.called) == (final_ms, warned)
    assert len(calls) >= len(python_ms)
