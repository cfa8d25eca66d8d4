"""The clock on a real GPU. The delays are planted, and far apart, so no machine's speed decides."""

import time

import pytest
import torch

from epautotune.measure.probe import Clock, Payloads
from epautotune.space.target import Workload

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def timed_us(clock, call):
    while True:
        _, reading = clock.time(call, host_waits=False)
        torch.cuda.synchronize()
        if not clock.lengthen_if_late():
            return reading()


def test_it_times_the_device():
    clock = Clock(None, CUDA)
    short_us, long_us = (timed_us(clock, lambda n=cycles: torch.cuda._sleep(n)) for cycles in (10**7, 10**8))
    assert 5 < long_us / short_us < 20


def test_it_does_not_time_a_slow_host():
    assert timed_us(Clock(None, CUDA), lambda: time.sleep(0.02)) < 10_000


def test_payloads_are_the_same_under_a_default_device():
    work, ids = Workload(256, 8, 2, 4, 2, fp8=True), torch.arange(4, device=CUDA)
    with CUDA:
        rows = Payloads(work, torch.bfloat16, CUDA).rows(ids)
    assert torch.equal(rows, Payloads(work, torch.bfloat16, CUDA).rows(ids))
