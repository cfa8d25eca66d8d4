"""Does what the lead asks on one rank, in a child or in the trainer's process. It decides nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.hardware import free_bytes
from epautotune.config.deepep import Search
from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.measure.probe import Probe, working_bytes
from epautotune.measure.routing import make_routing
from epautotune.space.settings import Setting
from epautotune.space.sizes import BufferSize
from epautotune.space.target import Target
from epautotune.transports.deepep_v2.backend import bytes_needed
from epautotune.transports.protocol import Backend
from epautotune.transports.registry import open_backend

Message = dict[str, Any]  # JSON. A request has "do"; a reply that is not a success has "failure" and "cause"

# What a Buffer takes beyond the bytes asked for. NVSHMEM's heap grows in steps of 512 MB.
_WORKSPACE_BYTES, _NVSHMEM_BYTES = 64 * MB, 1024 * MB


@dataclass(frozen=True)
class Assignment:
    target: Target
    search: Search
    expert_width: int
    token_capacity: int
    device: torch.device
    rank: int  # in the expert-parallel group


class Worker:
    def __init__(self, assignment: Assignment, group: dist.ProcessGroup | None) -> None:
        self._assignment, self._group = assignment, group
        self.backend: Backend | None = None
        self.size = BufferSize()
        self._probe: Probe | None = None

    def answer(self, request: Message, tick: Callable[[], None] | None = None) -> Message:
        """`tick` is called after each call into the back end, as a sign of life."""
        try:
            if request["do"] == "start":
                return self._memory()
            if request["do"] == "open":
                return self._open(BufferSize(*request["size"]))
            if request["do"] == "trial":
                return self._trial(request, tick)
            self.close()
            return {}
        except Exception as error:
            return failure_of(error)

    def close(self) -> None:
        backend, self.backend, self._probe = self.backend, None, None
        if backend is not None:
            backend.close()

    def _memory(self) -> Message:
        job, target, needed = self._assignment, self._assignment.target, 0
        if target.backend == "deepep-v2":
            assert self._group is not None
            needed = bytes_needed(target, self._group, job.device, job.token_capacity)
        free = free_bytes(job.device)  # only now, as NCCL's communicator takes memory too
        kept_back = working_bytes(target.workload) + (_NVSHMEM_BYTES if target.num_nodes > 1 else _WORKSPACE_BYTES)
        return {"free_bytes": None if free is None else free - kept_back, "buffer_bytes": needed}

    def _open(self, size: BufferSize) -> Message:
        job = self._assignment
        if self.backend is None or size != self.size:
            self.close()
            self.backend, self.size = open_backend(job.target, self._group, job.device, size, job.token_capacity), size
        self._probe = Probe(self.backend, make_routing(job.target.workload, job.search, job.rank), job.expert_width)
        learnt = {name: getattr(self.backend.target, name) for name in ("num_nodes", "formula_sms")}
        return {"target": learnt, "traffic": self._probe.traffic().model_dump() if job.rank == 0 else None}

    def _trial(self, request: Message, tick: Callable[[], None] | None) -> Message:
        assert self._probe is not None
        setting = Setting(*request["setting"])
        measured = self._probe.run(setting, request["warmup"], request["count"], request["overlap"], tick)
        if measured.wrong:
            return {"failure": "wrong", "cause": f"{measured.wrong} differed from the right answer"}
        return {"us": [measured.forward_us, measured.backward_us]}


def failure_of(error: Exception) -> Message:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, InputError):
        return {"failure": "input", "cause": str(error)}
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in text:
        kind = "oom"
    elif "busy or unavailable" in text:
        kind = "busy"
    elif "DeepEP error" in text and "timeout" in text:
        kind = "hang"
    else:
        kind = "trap" if "CUDA error" in text or "CUDA runtime" in text or "CUDA driver" in text else "error"
    return {"failure": kind, "cause": f"{type(error).__name__}: {text}"}
