"""Timing one collective call on the device's own clock."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from epautotune.files import MB

T = TypeVar("T")
Reading = Callable[[], float]  # microseconds; valid once the device has been synchronised

L2_FLUSH_BYTES = 256 * MB  # twice B200's L2
_HEAD_START_CYCLES = 1_000_000  # about half a millisecond
_WARM_UP_S = 0.3


class Clock:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self._token = torch.zeros(1, device=device)
        if device.type == "cuda":
            self._l2 = torch.empty(L2_FLUSH_BYTES, dtype=torch.uint8, device=device)
            self._leave_idle_clocks()
        self._align()  # NCCL connects on first use

    def time(self, call: Callable[[], T]) -> tuple[T, Reading]:
        """This rank's time for `call`, from a start that all ranks share."""
        if self._device.type != "cuda":
            self._align()
            began = time.perf_counter()
            value = call()
            elapsed_us = (time.perf_counter() - began) * 1e6
            return value, lambda: elapsed_us
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._l2.zero_()
        # While the GPU spins, the host queues the call, so its Python is not timed.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        self._align()
        start.record()
        value = call()
        end.record()
        return value, lambda: start.elapsed_time(end) * 1e3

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
