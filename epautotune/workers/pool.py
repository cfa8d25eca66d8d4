"""The lead's view of the workers: starting them, sizing their Buffer and running one trial."""

import dataclasses
import math
import time
from typing import NamedTuple

from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.log import logger
from epautotune.results.format import Traffic
from epautotune.search.problem import OutOfTime
from epautotune.space.settings import Setting
from epautotune.space.sizes import BufferSize
from epautotune.space.target import Target
from epautotune.tuning.crew import Crew, Failure
from epautotune.workers.budget import Budget
from epautotune.workers.worker import Message

_CLOSE_S = 10


class NoGpuForChild(RunError):
    """The GPU admits one process, and the trainer is that one."""


class OutOfMemory(RunError):
    pass


class CutShort(OutOfTime):
    """The workers were stopped in the middle of a request."""


class Samples(NamedTuple):
    slowest_us: list[float]  # for each round, the sum over its calls of the slowest rank's time
    by_rank_us: list[list[float]]


class Workshop:
    def __init__(self, crew: Crew, target: Target, config: Config, isolated: bool, budget: Budget) -> None:
        self._crew, self._deepep, self._budget, self.isolated = crew, config.deepep, budget, isolated
        self.target = target  # completed by the workers' start and the first Buffer
        self.traffic: Traffic | None = None
        self.size: BufferSize | None = None  # of the open Buffer
        self.free_bytes: int | None = None
        self.routed: set[int] = set()  # SM counts at which the workers hold a handle that was checked
        self.calls = 0
        self.start_s = self.open_s = 0.0  # how long the last of each took
        self._running = False
        self._generation = 0
        self._warm: set[Setting] = set()

    def start(self) -> None:
        if self._running:
            return
        self._generation += 1
        began = time.monotonic()
        replies = self._set_up({"do": "start", "generation": self._generation}, "the workers could not start")
        self.free_bytes = min((r["free_bytes"] for r in replies if r["free_bytes"] is not None), default=None)
        self.target = dataclasses.replace(self.target, buffer_bytes=max(r.get("buffer_bytes", 0) for r in replies))
        self._running, self.start_s = True, time.monotonic() - began

    def needs_new_workers(self, size: BufferSize) -> bool:
        """NVSHMEM is not reliably initialised twice in one process."""
        return self.size is not None and self.size != size and self.size.rdma_bytes > 0

    def open(self, size: BufferSize) -> None:
        if self.needs_new_workers(size):
            if not self.isolated:
                return  # the larger Buffer is the one that training gets
            self.stop(gently=True)
        if size == self.size:
            return
        self.start()
        self._forget_buffer()
        began = time.monotonic()
        first = self._set_up({"do": "open", "size": size}, "DeepEP's buffer could not be built")[0]
        self.size, self.open_s = size, time.monotonic() - began
        self.target, self.traffic = dataclasses.replace(self.target, **first["target"]), Traffic(**first["traffic"])

    def stop(self, gently: bool = False) -> None:
        if gently and self.size is not None:
            limit_s = min(_CLOSE_S, max(self._budget.left_s, 0))
            self._crew.ask({"do": "close", "patience_s": _CLOSE_S, "limit_s": limit_s})
        self._crew.ask({"do": "kill"})
        self._running = False
        self._forget_buffer()

    def trial(self, setting: Setting, warmup: int, count: int, overlap: bool = False) -> Samples | Failure:
        cold = setting not in self._warm
        warmup = max(warmup, cold)
        patience_s = self._deepep.trial_timeout_s
        if cold and self.target.backend == "deepep-v2":
            patience_s += self._deepep.compile_timeout_s
        request = {"do": "trial", "setting": setting, "warmup": warmup, "count": count, "overlap": overlap}
        self.calls += (warmup + count) * (1 if self.target.workload.mode == "inference" else 2)
        replies = self._ask(request, patience_s, self._budget.overrun_limit_s)
        if isinstance(replies, Failure):
            self.routed.discard(setting.num_sms)
            return replies
        self._warm.add(setting)
        self.routed.add(setting.num_sms)
        by_rank = [[call for call in reply["us"] if call] for reply in replies]  # [rank][call][round]
        slowest = [[max(times) for times in zip(*call, strict=True)] for call in zip(*by_rank, strict=True)]
        return Samples(_sum_calls(slowest), [_sum_calls(calls) for calls in by_rank])

    def _forget_buffer(self) -> None:
        self.size = None
        self.routed.clear()
        self._warm.clear()

    def _set_up(self, request: Message, problem: str) -> list[Message]:
        replies = self._ask(request, self._deepep.startup_timeout_s, self._budget.left_s)
        if not isinstance(replies, Failure):
            return replies
        self.stop()
        if replies.kind == "busy":
            raise NoGpuForChild(f"a child process cannot have the GPU, as in exclusive-process mode ({replies.cause})")
        raise (OutOfMemory if replies.kind == "oom" else RunError)(f"{problem}: {with_output(replies)}")

    def _ask(self, request: Message, patience_s: float, left_s: float) -> list[Message] | Failure:
        if left_s <= 0:
            raise OutOfTime
        replies = self._crew.ask(
            {**request, "patience_s": patience_s, "limit_s": None if math.isinf(left_s) else left_s}
        )
        if isinstance(replies, Failure) and replies.kind in ("late", "input"):
            self.stop()
            if replies.kind == "input":
                raise InputError(replies.cause)
            if "setting" in request:
                logger.warning("%s was still running after %.0f s, when the budget ran out", request["setting"], left_s)
            raise CutShort
        return replies


def _sum_calls(calls: list[list[float]]) -> list[float]:
    return [round(sum(times), 3) for times in zip(*calls, strict=True)]


def with_output(failure: Failure) -> str:
    return f"{failure.cause}. The child's last output:\n{failure.output}\n" if failure.output else failure.cause
