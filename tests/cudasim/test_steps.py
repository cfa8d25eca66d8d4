"""Finalists in the steps of a job on the simulated device, which is timed by events and never waited for."""

from unittest import mock

import pytest
import torch

import epautotune
from tests.cudasim import framework
from tests.cudasim.job import Job

pytestmark = pytest.mark.cudasim


def train(path):
    """Return each step's waits for the device and its new events, and the metrics."""
    from epautotune.config.load import load_config
    from tests.cudasim.device import streams

    deepep = load_config(path).deepep
    search = deepep.search.model_dump(exclude_none=True) | {"objective": "step", "max_steps": 12}
    keys = {"autotune": True, "autotune_warmup": 0, "autotune_repeat": 1, "num_tokens": 32, "isolate": False}
    framework.start_nccl()
    model = {"dim": 256, "num_experts": 4, "top_k": 2, "moe_inter_dim": 32}
    epautotune.setup(
        {"model": model, "deepep": keys | {"backend": deepep.backend, "search": search}}, torch.distributed.group.WORLD
    )
    moe = epautotune.MoE().to("cuda", torch.bfloat16)
    optimizer, steps = torch.optim.SGD(moe.parameters(), 0.001, foreach=False), []
    for _ in range(16):
        streams.host_syncs.clear()
        with mock.patch("torch.cuda.Event", side_effect=torch.cuda.Event) as events:
            moe(torch.randn(32, 256, device="cuda").bfloat16().requires_grad_()).sum().backward()
            optimizer.step()
        steps.append((list(streams.host_syncs), events.call_args_list.count(mock.call(enable_timing=True))))
    return steps, epautotune.metrics()


def test_comparing_adds_no_host_sync_and_a_final_choice_no_event(tmp_path):
    with Job(tmp_path, "v1") as job:
        ((steps, metrics), (others, _)), said = job.call(train, job.config)
    assert metrics["epautotune/step_choice"] == "final" and metrics["epautotune/step_s"] > 0, said
    assert all(syncs == steps[-1][0] for syncs, _ in steps[1:] + others[1:])
    assert [events for _, events in steps[1:6] + steps[-3:]] == [1] * 5 + [0] * 3
    assert not any(events for _, events in others)
