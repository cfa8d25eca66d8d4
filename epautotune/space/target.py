"""Everything that decides which settings are legal, as plain data."""

from dataclasses import dataclass
from typing import Literal

from epautotune.config.workload import Workload

BackendName = Literal["deepep-v1", "deepep-v2", "torch"]
RELEASES = ("1.2.1", "1", "2.1", "2.5")  # "1" is the last commit before 2.0, which still calls itself 1.2.1
NVLINK_DOMAIN = 8  # compiled into V1's kernels


@dataclass(frozen=True)
class Gpu:
    name: str
    num_sms: int


@dataclass(frozen=True)
class Target:
    backend: BackendName
    release: str  # one of RELEASES; empty on the torch back end
    gpu: Gpu
    workload: Workload
    num_nodes: int = 1  # V1 goes by its rank count alone, whatever is given
    nvl_buffer: int | None = None  # V1: the installed default, where it could be read
    formula_sms: int | None = None  # V2: DeepEP's own choice, known once a buffer exists
    allocated_qps: int = 129  # V2: the queue pairs that DeepEP allocates when not told, known once a buffer exists
    buffer_bytes: int = 0  # V2: 0 until the token capacity and the nodes are known

    def __post_init__(self) -> None:
        if self.backend == "deepep-v1":
            object.__setattr__(self, "num_nodes", max(self.workload.num_ranks // NVLINK_DOMAIN, 1))
