"""Timing one collective call on the device's own clock."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from epautotune.cluster.hardware import has_nccl
from epautotune.files import MB
from epautotune.log import logger

T = TypeVar("T")
Reading = Callable[[], float]  # microseconds; valid once the device has been synchronised

L2_FLUSH_BYTES = 256 * MB  # twice B200's L2
_HEAD_START_CYCLES, _LONGEST_HEAD_START_CYCLES = 2_000_000, 128_000_000  # about 1 ms and 64 ms
_WARM_UP_S = 0.3


class Clock:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self._token = torch.zeros(1, device=device)
        self._head_start_cycles, self._late, self._late_before = _HEAD_START_CYCLES, False, False
        # Under gloo the host waits for the device in every alignment, so it has no head start to lose.
        self._runs_ahead = device.type == "cuda" and (group is None or has_nccl(group))
        if device.type == "cuda":
            self._l2 = torch.empty(L2_FLUSH_BYTES, dtype=torch.uint8, device=device)
            self._leave_idle_clocks()
            self._cycle_s = _time_a_cycle(device)
        self._align()  # NCCL connects on first use

    def time(self, call: Callable[[], T], host_waits: bool = True) -> tuple[T, Reading]:
        """Time `call` on this rank, from a start that all ranks share.

        Without `host_waits` the call only queues work, and all of it must be queued before the clock starts.
        """
        if self._device.type != "cuda":
            self._align()
            began = time.perf_counter()
            value = call()
            elapsed_us = (time.perf_counter() - began) * 1e6
            return value, lambda: elapsed_us
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._l2.zero_()
        # While the GPU spins, the host queues the call, so its Python is not timed.
        torch.cuda._sleep(self._head_start_cycles)
        deadline = time.perf_counter() + self._head_start_cycles * self._cycle_s
        self._align()
        start.record()
        self._late |= time.perf_counter() > deadline
        value = call()
        self._late |= not host_waits and time.perf_counter() > deadline
        end.record()
        return value, lambda: start.elapsed_time(end) * 1e3

    def forgive(self) -> None:
        """Forget that the host fell behind, after calls whose times do not count."""
        self._late = False

    def lengthen_if_late(self) -> bool:
        """Say whether to time again, as some rank's head start ran out. Twice in a row lengthens it. Collective."""
        late, self._late = self._late, False
        if not self._runs_ahead:
            return False
        verdict = torch.tensor([float(late)], device=self._device)
        if self._group is not None:
            dist.all_reduce(verdict, group=self._group)
        twice, self._late_before = self._late_before, bool(verdict.item())
        if not (twice and self._late_before):  # one pause of a host must not slow every later call
            return self._late_before
        if self._head_start_cycles >= _LONGEST_HEAD_START_CYCLES:
            logger.warning("a host is too slow to keep its GPU busy, so the times include some of its Python")
            self._runs_ahead = False
            return False
        self._head_start_cycles, self._late_before = 4 * self._head_start_cycles, False
        return True

    def _align(self) -> None:
        """On a GPU the streams meet, not the hosts, whose skew is as long as a kernel."""
        if self._group is not None:
            dist.all_reduce(self._token, group=self._group)

    def _leave_idle_clocks(self) -> None:
        square = torch.ones(4096, 4096, dtype=torch.bfloat16, device=self._device)
        until = time.monotonic() + _WARM_UP_S
        while time.monotonic() < until:
            torch.mm(square, square)
            torch.cuda.synchronize(self._device)


def _time_a_cycle(device: torch.device) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)  # loads the kernel, and covers the next launch
    start.record()
    torch.cuda._sleep(_HEAD_START_CYCLES)
    end.record()
    torch.cuda.synchronize(device)
    return start.elapsed_time(end) / 1e3 / _HEAD_START_CYCLES
