"""Training loops on the double, whose steps take what a test says for the SMs that DeepEP was really given."""

import contextlib
import json
import logging
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import epautotune
from epautotune.live import steps as live_steps
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.frameworks.test_watch import Lines
from tests.frameworks.test_watch_training import layer

COSTS_S = {"overlapped": lambda n: 1 + n / 40, "exposed": lambda n: 1 + 40 / n, "flat": lambda n: 1.0}
AXES = {"1": {"dispatch_nvl_chunk": [6], "combine_nvl_chunk": [4]}, "2.1": {"num_qps": [5]}}


class Run(NamedTuple):
    sms: list  # of each step's calls
    metrics: dict
    said: str
    weights: bytes
    first: dict  # the metrics after step 1


class _Pass(torch.autograd.Function):
    """The four calls of `glue`, where autograd would make them."""

    @staticmethod
    def forward(ctx, x, framework):
        ctx.framework = framework.forward()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.framework.backward()
        return grad, None


def _model(how, release, group, deepep):
    """Return the parameters and the forward pass."""
    if how == "setup":
        model = {"dim": 256, "num_experts": 4, "top_k": 2, "moe_inter_dim": 16}
        keys = {"autotune": True, "backend": "deepep", "num_tokens": 8, "isolate": False}
        epautotune.setup({"model": model, "deepep": keys | deepep}, group)
    elif how == "enable":
        epautotune.enable({"deepep": deepep})
    weight = (torch.randn(256, 256) / 16).requires_grad_()
    if group is None:
        return [weight], lambda x: x @ weight
    if how == "setup":
        moe = epautotune.MoE()
        return list(moe.parameters()), moe
    if release != "1":
        framework = glue.V2(16)
        return [weight], lambda x: _Pass.apply(x @ weight, framework)
    buffer = glue.V1(group=group).get_buffer()
    return [weight], lambda x: checkpoint(layer, buffer, weight, x, use_reentrant=True)


@contextlib.contextmanager
def _listening():
    handler, logger = Lines(), logging.getLogger("epautotune")
    with mock.patch.object(logger, "handlers", [handler]):
        yield handler.lines


def _sms_since(file):
    return {call["num_sms"] for call in map(json.loads, file) if call["event"] in ("dispatch", "combine")}


def train(
    how, release, env, cost, steps=30, stages="m", passes=1, search=(), each_step=None, short=0, by_hand=False, **deepep
):
    """Run a pipeline of MoE (`m`) and dense (`d`) stages of two ranks, whose first `short` steps have few tokens."""
    dies = deepep.pop("dies", False) and dist.get_rank() == 1
    stage, rank, now, sms, first = dist.get_rank() // 2, dist.get_rank(), [0.0], [], None
    groups = [dist.new_group([2 * n, 2 * n + 1]) for n in range(len(stages))] if stages[1:] else [dist.group.WORLD]
    deepep |= {"autotune_warmup": 0, "autotune_repeat": 2, "on_failure": "raise"}
    deepep["search"] = {"strategy": "grid", **AXES[release], **dict(search)}
    log = Path(env["DEEP_EP_STANDIN_LOG"], f"{os.getpid()}.jsonl")
    log.touch()
    with (
        fresh_deep_ep(release, env),
        _listening() as lines,
        mock.patch.object(live_steps, "time", SimpleNamespace(perf_counter=lambda: now[0]) if cost else time),
        log.open() as calls,
    ):
        torch.manual_seed(rank)
        parameters, forward = _model(how, release, groups[stage] if stages[stage] == "m" else None, deepep)
        optimizer = torch.optim.SGD(parameters, 0.001)
        for step in range(steps):
            if each_step:
                each_step(step, forward)
            for _ in range(passes):
                x = torch.randn(2 if step < short else 8, 256)
                if stage:
                    dist.recv(x, rank - 2)
                y = forward(x.requires_grad_())
                grad = y.detach().clone()
                if stages[stage + 1 :]:
                    dist.send(grad, rank + 2)
                    dist.recv(grad, rank + 2)
                y.backward(grad)
                if stage:
                    dist.send(x.grad, rank - 2)
            sms.append(_sms_since(calls))
            epautotune.step() if by_hand else optimizer.step()
            optimizer.zero_grad()
            calls.read()  # a finalist that compiles is checked between steps
            now[0] += COSTS_S[cost](max(sms[-1], default=1)) if cost else 0
            first = first or _metrics()
        dist.barrier()
        metrics = _metrics()
        dist.barrier()
        try:
            if dies:
                raise RuntimeError("CUDA error")
        except RuntimeError:
            epautotune.shutdown()
        epautotune.shutdown()
    dist.barrier()
    if stages[1:]:
        dist.destroy_process_group(groups[stage])
    return Run(sms, metrics, "\n".join(lines), parameters[0].detach().numpy().tobytes(), first)


def _metrics():
    return {key.removeprefix("epautotune/"): value for key, value in epautotune.metrics().items()}
