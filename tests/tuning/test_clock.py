"""The clock's head start, on a pretended GPU whose host is slow."""

from unittest import mock

import pytest
import torch

from epautotune.tuning.clock import Clock

CYCLES_PER_MS = 2_000_000


class Gpu:
    """Passes an event once the host has taken longer than the last spin."""

    def __init__(self):
        self.spin_ms = self.host_ms = 0

    def sleep(self, cycles):
        self.spin_ms, self.host_ms = cycles / CYCLES_PER_MS, 0

    def event(self, enable_timing):
        return mock.Mock(query=lambda: self.host_ms > self.spin_ms)


@pytest.mark.parametrize(
    ("python_ms", "host_waits", "final_ms", "warned"),
    [(0.5, False, 1, False), (10, False, 16, False), (10, True, 1, False), (100, False, 64, True)],
)
def test_it_grows_until_the_host_keeps_up(monkeypatch, python_ms, host_waits, final_ms, warned):
    gpu, clock = Gpu(), Clock(None, torch.device("cpu"))
    clock._runs_ahead, clock._l2 = True, torch.zeros(1)
    monkeypatch.setattr(torch.cuda, "_sleep", gpu.sleep)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    with mock.patch("epautotune.tuning.clock.logger") as logger:
        again = True
        while again:
            with mock.patch.object(clock, "_device", torch.device("cuda")):
                clock.time(lambda: setattr(gpu, "host_ms", python_ms), host_waits)
            again = clock.lengthen_if_late()
    assert (gpu.spin_ms, logger.warning.called) == (final_ms, warned)
