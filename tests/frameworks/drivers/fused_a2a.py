"""A script that knows nothing of epautotune: forward and backward through the DeepEP glue of Megatron-Core or NeMo.

Its arguments are the glue's module, and `v1`, `v2` or `hybrid`.
"""

import importlib
import sys
import typing
from unittest import mock

import torch
import torch.distributed as dist

from tests.frameworks.drivers.forking import fork_ranks

sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.MagicMock()  # Triton kernels, which 0.21 imports
vars(typing).setdefault("override", lambda method: method)  # 0.21 wants Python 3.12
glue = importlib.import_module(sys.argv[1])


def v1(x, chosen, weights, experts, group, streams):
    assert glue.HAVE_DEEP_EP
    glue.set_deepep_num_sms(20)  # as the constructor of each MoE layer does
    rows, _, probs, _, handle = glue.fused_dispatch(x, chosen, weights, experts, group, *streams)
    return glue.fused_combine(rows, group, handle, *streams)[0], probs


def v2(x, chosen, weights, experts, group, streams):
    """The calls of Megatron-Core's `deepepv2` back end, with its SM count left to DeepEP."""
    with mock.patch.object(torch, "zeros", lambda *size, device=None, zeros=torch.zeros, **more: zeros(*size, **more)):
        buffer = glue.get_elastic_buffer(group, *x.shape, chosen.shape[1])  # it warms the group up on "cuda"
    rows, _, probs, _, handle = glue.deepepv2_dispatch(buffer, x, chosen, weights, experts, len(x), 1, 0, *streams)
    return glue.deepepv2_combine(buffer, rows, handle, 0, *streams)[0], probs


def train():
    dist.init_process_group("gloo")
    group, experts, exchange = dist.group.WORLD, 2 * dist.get_world_size(), {"v1": v1, "v2": v2}[sys.argv[2]]
    torch.manual_seed(dist.get_rank())
    for asynchronous in (False, True):
        x = torch.randint(-8, 8, (8, 256)).bfloat16().requires_grad_()
        weights, chosen = torch.rand(8, experts).topk(2)
        y, probs = exchange(x, chosen, weights.requires_grad_(), experts, group, (asynchronous, asynchronous))
        torch.autograd.backward([y, probs], [torch.ones_like(y), torch.ones_like(probs)])
        ranks_reached = 1 + (chosen[:, :1] // 2 != chosen[:, 1:] // 2)
        assert torch.equal(y, x * ranks_reached)
        assert torch.equal(x.grad, torch.ones_like(x) * ranks_reached)
        copies = ranks_reached if exchange is v1 else 1  # V2 takes a weight from its expert's rank alone
        assert torch.equal(weights.grad, torch.ones_like(weights) * copies)
    dist.barrier()


def train_on_hybrid_ep():
    """Train a router and experts that scale their rows, in turn with and without a wait for the row count."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    x, router, scale = (
        torch.randn(8, 256),
        torch.randn(256, 8).div_(16).requires_grad_(),
        torch.ones(256).requires_grad_(),
    )
    optimizer = torch.optim.SGD([router, scale], lr=1.0)
    for capacity in (None, 32, None):
        probs = (x @ router).softmax(1)
        chosen = torch.zeros(8, 8, dtype=torch.bool).scatter(1, probs.topk(2).indices, True)
        rows, weights, _, counts, handle = glue.hybrid_ep_dispatch(
            (x * scale).bfloat16(), chosen, probs, dist.group.WORLD, 4, 16, 16, num_permuted_tokens=capacity
        )
        used = int(counts.sum())  # the rest of a fixed capacity is not written
        rows = torch.cat([rows[:used] * weights[:used, None].bfloat16(), rows[used:].detach()])
        loss = (glue.hybrid_ep_combine(rows, handle, len(rows), None) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"loss: {loss:.8f}", flush=True)
    dist.barrier()


if __name__ == "__main__":
    fork_ranks(train_on_hybrid_ep if sys.argv[2] == "hybrid" else train)
