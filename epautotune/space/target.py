"""Everything that decides which settings are legal, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from epautotune.space.gpus import model_named
from epautotune.space.settings import Pair, Setting
from epautotune.space.sizes import BufferSize

if TYPE_CHECKING:
    from epautotune.config.deepep import DeepEP
    from epautotune.transports.base import Transport

NVLINK_DOMAIN = 8  # GPUs of an ordinary node
FP8_BLOCK = 128  # columns that share one scale


@dataclass(frozen=True)
class Gpu:
    name: str
    num_sms: int
    capability: int = 0  # as the device reports it: 90 for 9.0. Without a device the name decides

    def older_than(self, capability: int) -> bool:
        """Tell whether the GPU is known to be below a compute capability."""
        model = model_named(self.name)
        return 0 < (self.capability or (model.capability if model else 0)) < capability


@dataclass(frozen=True)
class Workload:
    """What one expert-parallel group moves in one call."""

    hidden: int
    num_experts: int
    top_k: int
    num_tokens: int  # per rank and call
    num_ranks: int
    num_expert_groups: int = 1
    num_limited_groups: int = 1  # how many of the groups a token may use
    dtype: str = "bfloat16"
    fp8: bool = False
    mode: str = "training"

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.num_ranks


@dataclass(frozen=True)
class Target:
    transport: "Transport"
    release: str  # DeepEP's; empty for a transport that needs none
    gpu: Gpu
    workload: Workload
    num_nodes: int = 1
    token_capacity: int = 0  # the most that a call may carry; at least the workload's
    facts: Mapping[str, int] = field(default_factory=dict, hash=False)  # what the transport has read off the machine
    baseline: Pair | None = None  # the job's own settings, where it has any
    room: BufferSize | None = None  # of a buffer that exists already, and that every candidate must fit
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)  # of its buffer; the rest are filled in

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", {**self.transport.options, **self.options})
        object.__setattr__(self, "num_nodes", self.transport.count_nodes(self.workload.num_ranks, self.num_nodes))
        object.__setattr__(self, "token_capacity", max(self.token_capacity, self.workload.num_tokens))

    def default(self, deepep: "DeepEP | None" = None) -> Pair:
        return self.transport.default(self, deepep)

    def untuned(self, deepep: "DeepEP") -> Pair:
        """Return what the job runs without tuning."""
        return self.baseline or self.default(deepep)

    def size(self, settings: Iterable[Setting]) -> BufferSize:
        return self.transport.size(self, settings)
