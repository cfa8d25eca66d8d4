"""A script that knows nothing of epautotune: forward and backward through the DeepEP glue of Megatron-Core or NeMo."""

import importlib
import sys

import torch
import torch.distributed as dist

from tests.frameworks.drivers.forking import fork_ranks

glue = importlib.import_module(sys.argv[1])


def train():
    dist.init_process_group("gloo")
    group, experts = dist.group.WORLD, 2 * dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    for asynchronous in (False, True):
        glue.set_deepep_num_sms(20)  # as the constructor of each MoE layer does
        x = torch.randint(-8, 8, (8, 256)).bfloat16().requires_grad_()
        weights, chosen = torch.rand(8, experts).topk(2)
        streams = asynchronous, asynchronous
        rows, _, probs, _, handle = glue.fused_dispatch(x, chosen, weights.requires_grad_(), experts, group, *streams)
        y, _ = glue.fused_combine(rows, group, handle, *streams)
        torch.autograd.backward([y, probs], [torch.ones_like(y), torch.ones_like(probs)])
        ranks_reached = 1 + (chosen[:, :1] // 2 != chosen[:, 1:] // 2)
        assert torch.equal(y, x * ranks_reached)
        assert torch.equal(x.grad, torch.ones_like(x) * ranks_reached)
        assert torch.equal(weights.grad, torch.ones_like(weights) * ranks_reached)
    dist.barrier()


if __name__ == "__main__":
    assert glue.HAVE_DEEP_EP
    fork_ranks(train)
