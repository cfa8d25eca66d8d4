"""What the lead asks and is answered, and the worker that does it on one rank, in a child or in the trainer."""

import traceback
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from epautotune.cluster.hardware import free_bytes, total_bytes
from epautotune.config.schema import Config
from epautotune.errors import EpautotuneError, InputError
from epautotune.files import MB
from epautotune.measure.probe import Probe, Tick, probe_for, working_bytes
from epautotune.measure.routing import make_routing, skewed
from epautotune.results.format import Traffic
from epautotune.space.settings import BufferSize, Setting
from epautotune.space.target import Target
from epautotune.transports.protocol import Backend, open_backend


@dataclass(frozen=True, kw_only=True)
class Request:
    patience_s: float = 0  # between signs of life
    limit_s: float | None = None  # in all


@dataclass(frozen=True)
class Start(Request):
    generation: int


@dataclass(frozen=True)
class Open(Request):
    size: BufferSize


@dataclass(frozen=True)
class Measure(Request):
    setting: Setting
    warmup: int
    count: int
    overlap: bool


@dataclass(frozen=True)
class Close(Request):
    """Free the buffer."""


@dataclass(frozen=True)
class Kill(Request):
    """End the child."""


@dataclass(frozen=True)
class Reply:
    """The request is done."""


@dataclass(frozen=True)
class Started(Reply):
    free_bytes: int | None  # for the buffer
    facts: dict[str, int]


@dataclass(frozen=True)
class Opened(Reply):
    num_nodes: int
    facts: dict[str, int]
    traffic: Traffic | None  # from a group's first rank


@dataclass(frozen=True)
class Measured(Reply):
    times_us: list[list[float]]  # by call, then by round


# The first five are a trial's status. The others are no candidate's fault.
Kind = Literal["wrong", "hang", "trap", "killed", "error", "input", "busy", "oom", "late", "stopped", "bug"]


@dataclass(frozen=True)
class Failure(Reply):
    kind: Kind
    cause: str
    output: str = ""  # the traceback, and the child's last output
    place: int | None = None  # in the order in which ranks reported theirs
    passed_elsewhere: bool = False  # another expert-parallel group carried out the same request

    def __str__(self) -> str:
        return f"{self.cause}. The worker's last output:\n{self.output}\n" if self.output else self.cause


class Rendezvous(NamedTuple):
    host: str
    port: int
    prefix: str  # never used twice, as its keys name dead sockets


# What a buffer takes beyond the bytes asked for. NVSHMEM's heap grows in steps of 512 MB.
_WORKSPACE_BYTES, _NVSHMEM_BYTES = 64 * MB, 1024 * MB


@dataclass(frozen=True)
class Assignment:
    target: Target
    config: Config
    device: torch.device
    rank: int  # in the expert-parallel group
    timed: bool = True  # otherwise the calls are only checked
    routing: np.ndarray | None = None  # in place of the config's


class Worker:
    def __init__(self, assignment: Assignment, group: dist.ProcessGroup | None, lent: Backend | None = None) -> None:
        """A back end that is `lent` serves whatever size is asked for."""
        self._job, self._group, self._lent, self.backend = assignment, group, lent, lent
        self._probe: Probe | None = None

    def answer(self, request: Request, tick: Tick = lambda: None) -> Reply:
        """Carry out a request. `tick` is called after each call into the back end, as a sign of life."""
        try:
            if isinstance(request, Start):
                return self._start()
            if isinstance(request, Open):
                return self._open(request.size)
            if isinstance(request, Measure):
                return self._measure(request, tick)
            self._close()
            return Reply()
        except Exception as error:
            return failure_of(error)

    def _start(self) -> Started:
        target, device = self._job.target, self._job.device
        if (needed := working_bytes(target.workload)) > (total := total_bytes(device)):
            raise InputError(
                f"{self._job.config.origin}: timing this workload needs about {needed // MB:,} MB on each rank, which "
                f"has {total // MB:,} MB ({device.type}). Lower [deepep] num_tokens, or tune on the real GPUs."
            )
        facts = target.transport.backend.facts(target, self._group, device)
        free = free_bytes(device)  # only now, as NCCL's communicator takes memory too
        kept_back = working_bytes(target.workload, target.transport.backend)
        if not self._lent:
            kept_back += _NVSHMEM_BYTES if target.num_nodes > 1 else _WORKSPACE_BYTES
        return Started(None if free is None else free - kept_back, facts)

    def _open(self, size: BufferSize) -> Opened:
        job = self._job
        if self.backend is None or (size != self.backend.size and not self._lent):
            self._close()
            self.backend = open_backend(job.target, self._group, job.device, size)
        target = self.backend.target
        routing = job.routing if job.timed else skewed(target.workload, job.rank, 0)  # which is quicker to deal
        routing = make_routing(target.workload, job.config.deepep.search, job.rank) if routing is None else routing
        self._probe = probe_for(self.backend, routing, job.config.model.expert_width, job.timed)
        traffic = self._probe.traffic() if job.timed and job.rank == 0 else None
        return Opened(target.num_nodes, dict(target.facts), traffic)

    def _measure(self, request: Measure, tick: Tick) -> Reply:
        assert self._probe is not None
        measured = self._probe.run(request.setting, request.warmup, request.count, request.overlap, tick)
        if measured.wrong:
            return Failure("wrong", f"{measured.wrong} differed from the right answer")
        return Measured([times_us for times_us in (measured.forward_us, measured.backward_us) if times_us])

    def _close(self) -> None:
        backend, self.backend, self._probe = self.backend, None, None
        if backend is not None:
            backend.close()


def failure_of(error: Exception) -> Failure:
    """Classify an error. CUDA and DeepEP raise RuntimeError for everything, so only their words tell them apart."""
    if isinstance(error, InputError):
        return Failure("input", str(error))
    text = " ".join(str(error).split())[:400]
    kind: Kind = "bug" if _is_ours(error) else "error"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in text:
        kind = "oom"
    elif "busy or unavailable" in text:
        kind = "busy"
    elif "DeepEP error" in text and "timeout" in text:
        kind = "hang"
    elif "CUDA error" in text or "CUDA runtime" in text or "CUDA driver" in text:
        kind = "trap"
    return Failure(kind, f"{type(error).__name__}: {text}", "".join(traceback.format_exception(error, limit=-6)))


def _is_ours(error: Exception) -> bool:
    """Tell whether it is a kind of error that no kernel causes, or was raised by our code outside a transport."""
    if isinstance(error, EpautotuneError) or not isinstance(error, RuntimeError | AssertionError | OSError):
        return True
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        name.startswith("epautotune.") and not name.startswith("epautotune.transports.") for name in modules[-1:]
    )
