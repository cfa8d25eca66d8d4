"""A pipeline whose stages each have two ranks and a buffer of their own, on the double."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import epautotune
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue

HIDDEN, TOKENS, EXPERTS = 256, 8, 4


class Step(NamedTuple):
    began: float  # by the clock of the double's log
    stepped: float  # when the optimizer was called
    ended: float


class _Exchange(torch.autograd.Function):
    """Megatron's four calls around identity experts."""

    @staticmethod
    def forward(ctx, x, buffer):
        _, chosen, weights, _ = glue.routing(HIDDEN, buffer.group)
        ctx.buffer, ctx.permutes, sent = buffer, hasattr(buffer, "dispatch_with_permute"), x.bfloat16()
        if ctx.permutes:
            probs = torch.zeros(TOKENS, EXPERTS).scatter(1, chosen, weights)
            rows, ctx.weights, _, _, ctx.handle = buffer.dispatch_with_permute(
                hidden=sent, routing_map=probs > 0, probs=probs, pad_multiple=16
            )
            buffer.combine_with_unpermute(hidden=rows, handle=ctx.handle)
        else:
            rows, _, ctx.weights, ctx.handle, _ = buffer.dispatch(
                sent, chosen, weights, num_experts=EXPERTS, num_sms=24
            )
            buffer.combine(rows, ctx.handle, num_sms=24)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        buffer, sent, count = ctx.buffer, grad.bfloat16(), len(ctx.weights)
        if ctx.permutes:
            rows = buffer.dispatch_with_permute(
                hidden=sent, handle=ctx.handle, num_permuted_tokens=count, pad_multiple=16
            )
            buffer.combine_with_unpermute(hidden=rows[0], probs=ctx.weights, handle=ctx.handle)
        else:
            rows = buffer.dispatch(sent, handle=ctx.handle, num_sms=24)[0]
            buffer.combine(rows, ctx.handle, ctx.weights, num_sms=24)
        return grad, None


def _buffer(release, group):
    import deep_ep

    if release == "hybrid":
        return deep_ep.HybridEPBuffer(group, HIDDEN, TOKENS, EXPERTS // 2)
    return deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_topk=2)


def keys(cache):
    search = {"num_sms": [24], "dispatch_chunk": [64], "combine_chunk": [64], "strategy": "grid"}
    return {"cache_dir": str(cache), "search": search, "autotune_warmup": 0, "autotune_repeat": 1}


def plant_finalists(release, cache, sm_counts, kernel_s):
    """Give the entry that a start has left these finalists, as timing them would be slow and noisy.

    On Hybrid-EP they have another chunk than the job, and those with its 24 SMs are home.
    """
    (path,) = Path(cache).glob("entries/*.json")
    entry, chunk = json.loads(path.read_text()), {"chunk": 128} if release == "hybrid" else {}
    own = entry["baseline"]
    at = {
        n: {"dispatch": own["dispatch"] | {"num_sms": n}, "combine": own["combine"] | {"num_sms": n} | chunk}
        for n in sorted([*sm_counts, *[24] * bool(chunk)])
    }
    planted = {"finalists": [own, *at.values()], "home": at.get(24), "tuning": entry["tuning"] | {"kernel_s": kernel_s}}
    path.write_text(json.dumps(entry | planted))


def train(release, env, deepep, steps, later_timeout_s=None):
    """Train under the switch, or without it if `deepep` is None. After step 1 the tuner sees `later_timeout_s`."""
    rank, size, times = dist.get_rank(), dist.get_world_size(), []
    group = [dist.new_group([first, first + 1]) for first in range(0, size, 2)][rank // 2]
    with fresh_deep_ep(release, env), contextlib.ExitStack() as stack:
        if deepep is not None:
            epautotune.enable({"deepep": deepep})
            stack.callback(epautotune.shutdown)
        buffer, weight = _buffer(release, group), torch.ones(HIDDEN, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.0)
        for step in range(steps):
            dist.barrier()
            began, x = time.time(), torch.ones(TOKENS, HIDDEN)
            if rank > 1:
                dist.recv(x, rank - 2)
            y = _Exchange.apply(x.requires_grad_() * weight, buffer)
            grad = y.detach().clone()
            if rank + 2 < size:
                dist.send(grad, rank + 2)
                dist.recv(grad, rank + 2)
            y.backward(grad)
            if rank > 1:
                dist.send(x.grad, rank - 2)
            stepped = time.time()
            optimizer.step()
            dist.barrier()
            times.append(Step(began, stepped, time.time()))
            if later_timeout_s and step == 0:
                stack.enter_context(mock.patch("epautotune.tuning.warmup.timeout_s", return_value=later_timeout_s))
    dist.barrier()
    dist.destroy_process_group(group)
    return os.getpid(), times
