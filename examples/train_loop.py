"""A small training loop on DeepEP V1, written as a framework would write it. It knows of no tuner.

The demo runs it. Its one argument is the number of steps.
"""

import statistics
import sys
import time
from typing import Any

import deep_ep
import simulated_gpu
import torch
import torch.distributed as dist
from torch import Tensor

TOKENS, HIDDEN, EXPERTS, TOP_K, NUM_SMS = 16, 256, 8, 2, 32


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, buffer: deep_ep.Buffer) -> tuple[Tensor, Any]:
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(chosen, EXPERTS)
        weights = torch.ones(chosen.shape)
        rows, *_, handle, _ = buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, chosen, weights)
        ctx.buffer, ctx.handle = buffer, handle
        return rows, handle

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, None, None]:
        return ctx.buffer.combine(grad.contiguous(), ctx.handle)[0], None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, handle: Any, buffer: deep_ep.Buffer) -> Tensor:
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.buffer.dispatch(grad.contiguous(), handle=ctx.handle)[0], None, None


def make_buffer() -> deep_ep.Buffer:
    deep_ep.Buffer.set_num_sms(NUM_SMS)
    size = dist.get_world_size()
    configs = deep_ep.Buffer.get_dispatch_config(size), deep_ep.Buffer.get_combine_config(size)
    return deep_ep.Buffer(dist.group.WORLD, max(one.get_nvl_buffer_size_hint(2 * HIDDEN, size) for one in configs), 0)


def train(steps: int) -> None:
    torch.manual_seed(dist.get_rank())
    buffer, before, expert = make_buffer(), torch.nn.Linear(HIDDEN, HIDDEN), torch.nn.Linear(HIDDEN, HIDDEN)
    optimizer = torch.optim.SGD([*before.parameters(), *expert.parameters()], lr=0.1)
    times_ms = []
    for _ in range(steps):
        began, x = time.perf_counter(), torch.randn(TOKENS, HIDDEN)
        rows, handle = Dispatch.apply(before(x).bfloat16(), x[:, :EXPERTS].topk(TOP_K).indices, buffer)
        simulated_gpu.compute_beside(handle)
        y = Combine.apply(expert(rows.float()).bfloat16(), handle, buffer)
        torch.nn.functional.mse_loss(y.float(), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        times_ms.append(1000 * (time.perf_counter() - began))
    if dist.get_rank() == 0:
        print(f"trained for {steps} steps; the last 5 took {statistics.median(times_ms[-5:]):.0f} ms each")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(int(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
