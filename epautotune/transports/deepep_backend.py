"""What the two DeepEP back ends share."""

import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from epautotune.errors import InputError
from epautotune.space.settings import Setting
from epautotune.space.sizes import BufferSize
from epautotune.space.target import Target
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.protocol import Backend, Pending, synchronize
from epautotune.transports.unpatched import unpatched

T = TypeVar("T")


class DeepEPBackend(Backend):
    buffer: Any = None
    borrowed = False
    options: dict[str, Any]  # what its constructor was told, besides the sizes

    def __init__(self, target: Target, group: dist.ProcessGroup, device: torch.device, size: BufferSize) -> None:
        super().__init__(target, group, device, size)
        self.installed = find_deep_ep(target.transport.name)
        self.options = {}
        self._configs: dict[Setting, Any] = {}
        self.index_dtype = getattr(self.installed.module, "topk_idx_t", torch.int64)  # a build option
        filling = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        if filling:
            raise InputError(
                "torch's deterministic mode fills new tensors, which races with DeepEP's communication stream. "
                "Set torch.utils.deterministic.fill_uninitialized_memory = False."
            )

    @classmethod
    def borrow(cls, target: Target, buffer: Any, device: torch.device) -> "DeepEPBackend":
        """Make a back end on a framework's buffer, whose calls pass by every patch."""
        assert target.room is not None
        self = cls.__new__(cls)
        DeepEPBackend.__init__(self, target, buffer.group, device, target.room)
        self.buffer, self.borrowed = object.__new__(unpatched(type(buffer))), True
        self.buffer.__dict__ = vars(buffer)
        return self

    def _synchronize(self) -> None:
        if not self.borrowed:
            synchronize(self.device)
        elif (
            self.device.type == "cuda"
        ):  # another stream may hold a pipeline's receive, which ends only after this pass
            torch.zeros(1, device=self.device).item()

    def wire_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def close(self) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            synchronize(self.device)
            buffer.destroy()

    def hand_over(self, heir: Any, group: dist.ProcessGroup, explicitly_destroy: bool) -> None:
        """Make `heir`, whose constructor has not run, the owner of the buffer's memory and connections."""
        buffer, self.buffer = self.buffer, None
        synchronize(self.device)
        # Frameworks compare `group` with their own, and replace a buffer that has another.
        vars(heir).update(vars(buffer), group=group, explicitly_destroy=explicitly_destroy)
        if not explicitly_destroy:  # the framework counts on a destructor, which this runtime was built without
            weakref.finalize(heir, _destroy_dropped, buffer).atexit = False


def _destroy_dropped(buffer: Any) -> None:
    if dist.is_initialized():  # otherwise the job is ending, and its peers may be gone
        buffer.destroy()


def pending(outputs: T, event: Any, overlap: bool) -> Pending[T]:
    """Wrap a call's outputs. A synchronous call has made the current stream wait already, and its event is empty."""
    return Pending(outputs, event.current_stream_wait if overlap else None)
