"""FSDP2 and HSDP. Dense parameters are sharded over the job, and experts over the ranks that hold the same ones."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from epautotune.config.schema import Config
from epautotune.training.decoder import Block, Decoder, Stage, is_expert, parameter_dtype
from epautotune.training.settings import expert_shard_degree


class _Gathered(nn.Module):
    """Has FSDP gather `parts` around a call that uses them.

    Sharding the experts' own module would put FSDP's hooks between dispatch and combine, and so break the graph there.
    """

    def __init__(self, parts: Iterable[nn.Module], call: Stage) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self._call = call.__call__  # type: ignore[operator]  # not the module, which would be registered as a part

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x)


class Sharded:
    def __init__(self, config: Config, device: torch.device, group_size: int, degree: int) -> None:
        world_size = dist.get_world_size()
        self._group_size = group_size
        self._expert_degree = expert_shard_degree(degree, group_size)
        self.dense_copies, self.expert_copies = world_size // degree, world_size // group_size // self._expert_degree
        self._dense_mesh = _mesh(device, self.dense_copies, degree, 1)
        self._expert_mesh = _mesh(device, self.expert_copies, self._expert_degree, group_size)
        self._policy = MixedPrecisionPolicy(parameter_dtype(config, device), reduce_dtype=torch.float32)
        self._stages: list[nn.Module] = []
        with device:
            self.model = model = Decoder(config, place=self._shard_block)
        self._root = _Gathered([model.embedding, model.positions, *self._stages, model.norm, model.output], model)
        fully_shard(self._root, mesh=self._dense_mesh, mp_policy=self._policy)
        self.parameters = dict(model.named_parameters())

    def _shard_block(self, block: Block) -> nn.Module:
        experts = block.moe.experts
        inner = _Gathered([experts], block)
        dense = [part for part in (*block.children(), *block.moe.children()) if part not in (block.moe, experts)]
        outer = _Gathered([*dense, inner], inner)
        with torch.device("cpu"):  # for FSDP's own bookkeeping; the block was built under the GPU as default device
            fully_shard(inner, mesh=self._expert_mesh, mp_policy=self._policy, shard_placement_fn=self._placement)
            fully_shard(outer, mesh=self._dense_mesh, mp_policy=self._policy)
        self._stages.append(outer)
        return outer

    def _placement(self, parameter: nn.Parameter) -> Shard:
        """A rank may hold fewer experts than there are shards."""
        uneven = [size % self._expert_degree != 0 for size in parameter.shape]
        return Shard(1 if uneven[0] and not uneven[1] else 0)

    def backward(self, tokens: Tensor) -> Tensor:
        loss = self._root(tokens)
        loss.backward()
        for name, parameter in self.parameters.items():
            # FSDP took the mean over the groups, of gradients that are each a sum over the group's ranks.
            if is_expert(name) and parameter.grad is not None:
                parameter.grad.div_(self._group_size)
        return loss.detach()


def _mesh(device: torch.device, copies: int, shards: int, stride: int) -> DeviceMesh:
    mesh = init_device_mesh(device.type, (copies, shards, stride), mesh_dim_names=("replicate", "shard", "ep"))
    return mesh["replicate", "shard"] if copies > 1 else mesh["shard"]
