"""Building the back end that a target names."""

import torch
import torch.distributed as dist

from epautotune.space.sizes import BufferSize
from epautotune.space.target import Target
from epautotune.transports.all_to_all.backend import AllToAll
from epautotune.transports.deepep_v1.backend import DeepEPV1
from epautotune.transports.deepep_v2.backend import DeepEPV2
from epautotune.transports.protocol import Backend


def open_backend(
    target: Target, group: dist.ProcessGroup | None, device: torch.device, size: BufferSize, token_capacity: int
) -> Backend:
    """Collective. V1 allocates `size`. V2 takes its queue pairs from it, and its bytes from `token_capacity`."""
    if target.backend == "torch":
        return AllToAll(target, group, device)
    assert group is not None, "a shape with one rank is refused before this"
    if target.backend == "deepep-v1":
        return DeepEPV1(target, group, device, size)
    return DeepEPV2(target, group, device, token_capacity, size.num_qps)
