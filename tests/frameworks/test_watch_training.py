"""`enable()` in a trainer with pipeline stages and recomputation, whose numbers must not change."""

import functools
import pickle
import random
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.frameworks.test_watch import settings_of, switched_on
from tests.support.clock import deadlines_by
from tests.support.deep_ep_env import CallLog
from tests.tuning import planted

STEPS, MICROBATCHES = 2, 2


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, chosen, buffer, handles):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(chosen, 4)
        rows, *_, handle, _ = buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, chosen, torch.ones(chosen.shape)
        )
        ctx.buffer, ctx.handle = buffer, handle
        handles.append(handle)
        return rows

    @staticmethod
    def backward(ctx, grad):
        return ctx.buffer.combine(grad.contiguous(), ctx.handle)[0], None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, buffer, handle):
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(ctx, grad):
        return ctx.buffer.dispatch(grad.contiguous(), handle=ctx.handle)[0], None, None


def layer(buffer, weight, x):
    x = torch.nn.functional.dropout(x @ weight, 0.1)
    if buffer is None:
        return x
    handles, chosen = [], x[:, :4].detach().topk(2).indices
    rows = Dispatch.apply(x.bfloat16(), chosen, buffer, handles)
    return Combine.apply((rows.float() @ weight).bfloat16(), buffer, handles[0]).float().tanh()


def pipeline(recompute, dense_stage, outcome):
    """Train two stages of two ranks, of which the second waits for the first."""
    rank = dist.get_rank()
    stage, peer = rank // 2, (rank + 2) % 4
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][stage]
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    weight = (torch.randn(256, 256) / 16).requires_grad_()
    buffer = None if stage == dense_stage else glue.V1(group=group).get_buffer()
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"use_reentrant": True} if recompute == "full" else {"use_reentrant": False, "context_fn": saving}
    for _ in range(STEPS):
        passes = []
        for _ in range(MICROBATCHES):
            x = torch.randn(8, 256)
            if stage == 1:
                dist.recv(x, peer)
            passes.append((x, y := checkpoint(layer, buffer, weight, x.requires_grad_(), **options)))
            if stage == 0:
                dist.send(y.detach(), peer)
        for x, y in passes:
            grad = y.detach().clone()
            if stage == 0:
                dist.recv(grad, peer)
            y.backward(grad)
            if stage == 1:
                dist.send(x.grad, peer)
        weight.data -= 0.01 * weight.grad
    states = torch.get_rng_state().numpy().tobytes(), pickle.dumps(np.random.get_state()), random.getstate()
    outcome.append((weight.detach().numpy().tobytes(), *states))
    dist.barrier()
    dist.destroy_process_group(group)


def train(cache, env, recompute, dense_stage=None):
    scene = functools.partial(pipeline, recompute, dense_stage, outcome := [])
    with fresh_deep_ep("1"):
        scene()
    _, metrics = switched_on(scene, cache / str(dist.get_rank() // 2), env)  # the stages share no disk
    return outcome[0] == outcome[1], metrics.get("epautotune/source")


@pytest.mark.slow
def test_stages_share_one_tune_and_train_to_the_same_bits(ranks, tmp_path):
    log = planted.slow_elsewhere(tmp_path)
    assert ranks(4).run(train, tmp_path / "cache", log.env, "full") == [(True, "tuned")] * 4
    assert len({event["pid"] for event in log.events("buffer")}) == 4 + 2
    trainers = [event["pid"] for event in log.events("buffer")[:4]]
    for pid in trainers:
        assert set(settings_of(log.events("dispatch", "combine", pid=pid))) == {(32, 16), (32, 8)}
        assert len(log.events("dispatch", pid=pid, cached=False)) == 2 * STEPS * MICROBATCHES
    assert not log.events("violation")

    # A cache hit runs its check in the trainer, inside the checkpointed region.
    assert ranks(4).run(train, tmp_path / "cache", {}, "selective") == [(True, "cache")] * 4
    assert ranks(4).run(train, tmp_path / "cache", {}, "selective", 0) == [(True, None)] * 2 + [(True, "cache")] * 2


def two_groups(timeout_s):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    everyone = dist.new_group(timeout=timedelta(seconds=timeout_s))
    if dist.get_rank() < 2:
        glue.V1(group=groups[0]).step()
    dist.barrier(everyone)  # where the second group waits
    if dist.get_rank() >= 2:
        glue.V1(group=groups[1]).step()
    dist.barrier(everyone)
    for group in (everyone, groups[dist.get_rank() // 2]):
        dist.destroy_process_group(group)


def half_the_timeout_in_one_hang(timeout_s, cache, log):
    with deadlines_by(lambda: timeout_s / 2 if log.events("fault") else 0):
        return switched_on(functools.partial(two_groups, timeout_s), cache, log.env, trial_timeout_s=timeout_s)


def test_a_short_timeout_ends_the_tune_and_the_next_group_keeps_its_baseline(ranks, tmp_path):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "num_sms": 32}, "kind": "hang"}])
    answers = ranks(4).run(half_the_timeout_in_one_hang, 90, tmp_path / "cache", log)
    assert "was still running" in answers[0][0]
    assert len({event["pid"] for event in log.events("buffer")}) == 4 + 2  # only the first group had children
    assert [metrics["epautotune/source"] for _, metrics in answers] == ["default"] * 4
    assert ["tuning did not finish" in said for said, _ in answers] == [True, False, False, False]
    assert {call["num_sms"] for call in log.events("combine")} == {20}


def validated_first(modes):
    buffer, weight = glue.V1().get_buffer(), torch.eye(256, requires_grad=True)
    with mock.patch("epautotune.frameworks.watch._describe", lambda one: modes.append(one.group.target.workload.mode)):
        with torch.inference_mode():
            layer(buffer, weight, torch.randn(8, 256))
        for _ in range(3):
            layer(buffer, weight, torch.randn(8, 256)).sum().backward()


def modes_learnt(cache, deepep):
    switched_on(functools.partial(validated_first, modes := []), cache, {}, autotune=False, num_sms=28, **deepep)
    return modes


@pytest.mark.parametrize(("deepep", "modes"), [({}, ["inference", "training"]), ({"mode": "inference"}, ["inference"])])
def test_a_first_validation_does_not_leave_a_training_job_tuned_for_serving(ranks, tmp_path, deepep, modes):
    assert ranks(2).run(modes_learnt, tmp_path, deepep)[0] == modes
