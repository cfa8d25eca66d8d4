"""Plain data parallelism: every rank holds all dense parameters, and each expert-parallel group all experts."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from epautotune.config.schema import Config
from epautotune.training.decoder import Decoder, is_expert, parameter_dtype


class Replicated:
    """As under FSDP, the model computes in its own dtype, and gradients are summed and applied in FP32."""

    def __init__(self, config: Config, device: torch.device, group_size: int) -> None:
        self._world_size = dist.get_world_size()
        self.dense_copies, self.expert_copies = self._world_size, self._world_size // group_size
        self._expert_peers = None
        if self.expert_copies > 1:
            peers = [list(range(first, self._world_size, group_size)) for first in range(group_size)]
            self._expert_peers, _ = dist.new_subgroups_by_enumeration(peers)
        with device:
            self.model = Decoder(config)
        self.parameters = {name: nn.Parameter(weight.detach()) for name, weight in self.model.named_parameters()}
        self._working = dict(self.model.to(parameter_dtype(config, device)).named_parameters())

    def backward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            for name, weight in self._working.items():
                if weight.dtype != torch.float32:  # otherwise the two share their memory
                    weight.copy_(self.parameters[name])
        loss = self.model(tokens)
        loss.backward()
        self._reduce([name for name in self._working if not is_expert(name)], None, self.dense_copies)
        self._reduce([name for name in self._working if is_expert(name)], self._expert_peers, self.expert_copies)
        self.model.zero_grad()
        return loss.detach()

    def _reduce(self, names: list[str], group: dist.ProcessGroup | None, copies: int) -> None:
        grads = [grad.flatten() for name in names if (grad := self._working[name].grad) is not None]
        flat = torch.cat(grads).float()
        if copies > 1:
            dist.all_reduce(flat, group=group)
        # Experts too: theirs already holds the sum over their group, so `copies` would leave it too large.
        flat /= self._world_size
        for name, grad in zip(names, flat.split([len(grad) for grad in grads]), strict=True):
            self.parameters[name].grad = grad.view_as(self.parameters[name])
