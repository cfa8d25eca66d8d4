"""The programs that the rig runs on each rank, and what they share."""

import contextlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import epautotune
from tests.gpu.instruments import DELAY_CYCLES
from tests.gpu.rig import SHAPE

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 32, SHAPE["dim"], SHAPE["moe_inter_dim"], SHAPE["num_experts"], SHAPE["top_k"]
STEPS = 48  # the config's max_steps, and some that follow the choice


@contextlib.contextmanager
def joined(backend="nccl"):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    yield
    torch.cuda.synchronize()
    dist.barrier()
    epautotune.shutdown()
    dist.destroy_process_group()


def report(**values):
    """Hand these values and `epautotune.metrics()` to the test."""
    values |= {key.removeprefix("epautotune/"): value for key, value in epautotune.metrics().items()}
    folder = json.loads(os.environ["RIG_PLAN"])["log"]
    Path(folder, f"report-{dist.get_rank()}.json").write_text(json.dumps(values))


def fit(layer, forward, each_step=lambda: None):
    """Train a layer from seeded weights to return its one batch, and return the losses."""
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for parameter in layer.parameters():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            local.copy_(torch.randn(local.shape) * 0.05)
    x = torch.randn(1, TOKENS, HIDDEN).to("cuda", torch.bfloat16)
    optimizer, losses = torch.optim.SGD(layer.parameters(), 2.0, foreach=False), []
    for _ in range(STEPS):
        each_step()
        torch.cuda._sleep(DELAY_CYCLES)  # or the host's load would set a step's time, and look like a new workload
        loss = (forward(x.clone().requires_grad_()) - x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]
