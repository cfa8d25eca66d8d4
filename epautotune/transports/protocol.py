"""What every back end does. Row order aside, all follow DeepEP V1's layout."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.errors import InputError
from epautotune.space.settings import BufferSize, Setting
from epautotune.space.target import Target
from epautotune.transports.installed import find_deep_ep, pristine

T = TypeVar("T")
Payload = Tensor | tuple[Tensor, Tensor]  # rows, or FP8 rows with their [rows, hidden / 128] float32 scales
Combined = tuple[Tensor, Tensor | None]  # each token's sum, and its weights if any were sent


@dataclass(frozen=True)
class Route:
    """What a fresh dispatch leaves for the other three calls, which must use its `num_sms`."""

    handle: Any
    num_sms: int
    num_tokens: int
    counts: list[int]  # rows per local expert


class Received(NamedTuple):
    x: Payload  # [rows, hidden]: one row per token that chose any expert of this rank
    topk_idx: Tensor  # [rows, k] int64: local expert ids, -1 elsewhere
    topk_weights: Tensor  # [rows, k] float32: 0 where topk_idx is -1
    route: Route


class Routing(NamedTuple):
    """One rank's routing, in both of the forms that a framework may pass."""

    topk_idx: Tensor
    topk_weights: Tensor
    map: Tensor  # [tokens, experts] bool
    probs: Tensor  # [tokens, experts] float32
    num_rows: int  # that arrive, with their padding


class Permuted(NamedTuple):
    x: Payload  # [rows, hidden]: one row per token and expert of this rank, by expert, source rank and token
    probs: Tensor  # [rows] float32
    counts: Tensor  # by expert, with the padding
    handle: Any


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A call's outputs. After `overlap=True` their content is undefined until `wait`."""

    outputs: T
    finish: Callable[[], object] | None = None

    def wait(self) -> T:
        """Make the current stream wait, not the host."""
        if self.finish:
            self.finish()
        return self.outputs


class Backend(ABC):
    """One buffer and its collective calls. Rows are contiguous and of `wire_dtype`, ids int64, weights float32."""

    def __init__(self, target: Target, group: dist.ProcessGroup | None, device: torch.device, size: BufferSize) -> None:
        """Build the buffer, and add to `target` what only a live one knows. `group` None is a single process."""
        self.target, self.group, self.device, self.size = target, group, device, size

    @classmethod
    def facts(cls, target: Target, group: dist.ProcessGroup | None, device: torch.device) -> dict[str, int]:
        """Find out what the buffer's size depends on, before one is built."""
        return {}

    def build(self) -> None:  # noqa: B027
        """Build the buffer now, if that was left for later."""

    def wire_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def expect(self, *settings: Setting) -> None:  # noqa: B027
        """Take settings for the calls that follow, where a dispatch fixes them for all."""

    @abstractmethod
    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, setting: Setting, overlap: bool = False
    ) -> Pending[Received]: ...

    @abstractmethod
    def redispatch(self, x: Tensor, route: Route, setting: Setting, overlap: bool = False) -> Pending[Tensor]:
        """Send other rows along an existing route: the backward of combine."""

    @abstractmethod
    def combine(
        self, x: Tensor, route: Route, setting: Setting, topk_weights: Tensor | None = None, overlap: bool = False
    ) -> Pending[Combined]:
        """Sum each token's rows, unweighted. With `topk_weights`, zero in the -1 slots, the backward of dispatch."""

    def settle(self) -> None:
        """Finish all queued work, so that a trap surfaces now and not in someone else's call."""
        synchronize(self.device)

    def close(self) -> None:  # noqa: B027
        """Free the buffer."""


class PermutingBackend(Backend):
    """Also has the calls that frameworks make, with rows by expert. `expect` gives their settings."""

    token_step: int  # all ranks send the same number of tokens, a multiple of this

    @abstractmethod
    def dispatch_permuted(self, x: Payload, routing: Routing, handle: Any, overlap: bool) -> Pending[Permuted]:
        """With a `handle` this is the backward of combine, which returns only rows."""

    @abstractmethod
    def combine_permuted(self, x: Tensor, probs: Tensor | None, handle: Any, overlap: bool) -> Pending[Combined]:
        """Sum each token's rows, unweighted, and return `probs` [rows] as [tokens, experts]."""


def open_backend(
    target: Target, group: dist.ProcessGroup | None, device: torch.device, size: BufferSize, defer: bool = False
) -> Backend:
    """Make the target's back end. With `defer` it may leave its buffer to `build`, or to its first call."""
    backend = target.transport.backend(target, group, device, size)
    if not defer:
        backend.build()
    return backend


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def largest(value: int, group: dist.ProcessGroup, device: torch.device) -> int:
    """Return the largest of the ranks' values."""
    tensor = torch.tensor([int(value)], device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return int(tensor)


class DeepEPBackend(Backend):
    buffer: Any = None
    borrowed = False
    own_stream = True  # its kernels run on a stream of DeepEP's

    def __init__(self, target: Target, group: dist.ProcessGroup, device: torch.device, size: BufferSize) -> None:
        super().__init__(target, group, device, size)
        self.installed = find_deep_ep(target.transport.name)
        self.index_dtype = getattr(self.installed.module, "topk_idx_t", torch.int64)  # a build option
        filling = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
        if filling and self.own_stream:
            raise InputError(
                "torch's deterministic mode fills new tensors, which races with DeepEP's communication stream. "
                "Set torch.utils.deterministic.fill_uninitialized_memory = False."
            )

    @classmethod
    def borrow(cls, target: Target, buffer: Any, device: torch.device) -> "DeepEPBackend":
        """Make a back end on a framework's buffer, whose calls pass by every wrapper."""
        assert target.room is not None
        self = cls.__new__(cls)
        DeepEPBackend.__init__(self, target, buffer.group, device, target.room)
        kind = pristine(buffer.__class__)
        # The buffer may hold wrappers of its own, and only a property goes before those.
        methods = {name: property(item.__get__) for name, item in inspect.getmembers(kind, inspect.isfunction)}
        shadowed = {name: methods[name] for name in methods.keys() & vars(buffer).keys()}
        self.buffer, self.borrowed = object.__new__(type(kind.__name__, (kind,), shadowed)), True
        self.buffer.__dict__ = vars(buffer)
        return self

    def settle(self) -> None:
        if not self.borrowed:
            synchronize(self.device)
        elif self.device.type == "cuda":
            # Another stream may hold a pipeline's receive, which ends only after this pass.
            torch.zeros(1, device=self.device).item()

    def wire_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def check_capacity(self, num_tokens: int, capacity: int) -> None:
        if num_tokens > capacity:
            raise InputError(
                f"dispatch got {num_tokens} tokens, and DeepEP's buffer was built for max_tokens = {capacity}. "
                "Set [deepep] max_tokens to the most that one call carries on any rank."
            )

    def close(self) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            synchronize(self.device)
            buffer.destroy()


def pending(outputs: T, event: Any, overlap: bool) -> Pending[T]:
    """Wrap a call's outputs. A synchronous call has made the current stream wait already, and its event is empty."""
    return Pending(outputs, event.current_stream_wait if overlap else None)
