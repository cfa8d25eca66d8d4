"""The commands on DeepEP 2.1 and 2.5, beside an NCCL plugin. `tests/gpu` has them on V1 and Hybrid-EP."""

import json
import math
import os
from pathlib import Path

import pytest

from epautotune import load_result
from tests.cudasim.environment import contexts_made
from tests.cudasim.job import Job

pytestmark = pytest.mark.cudasim


@pytest.fixture(scope="module", params=["2.1", "2.5"])
def job(request, tmp_path_factory):
    """Ranks that have run `tune` and nothing else. Later commands find its winners in the cache."""
    with Job(tmp_path_factory.mktemp("job"), request.param, nccl_plugin=True) as job:
        job.command("tune", job.config, "-o", "tuned.json")
        job.contexts_of_tune = contexts_made(job.context_log)
        job.pids_of_tune, job.result = job.ranks.run(pid), load_result(job.folder / "tuned.json")
        # Times here mean nothing, so the tune may keep the baseline, which a framework is not given.
        winners = {op: getattr(job.result, op).model_copy(update={"num_sms": 8}) for op in ("dispatch", "combine")}
        job.winners = job.result.model_copy(update=winners)
        job.winners.save(job.folder / "winners.json")
        yield job


def pid():
    return os.getpid()


def test_tune(job):
    assert (job.result.source, job.result.backend) == ("tuned", job.backend)
    assert job.result.environment.gpu == "NVIDIA B200"
    assert job.result.environment.release == job.api


def test_only_the_children_of_tune_make_a_context(job):
    for context in job.contexts_of_tune:
        assert context["pid"] not in job.pids_of_tune, "".join(context["stack"])
    assert sorted(context["gpu"] for context in job.contexts_of_tune) == [0, 1]


def plugin_is_mapped():
    return "libnccl-net.so" in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("checkpointing", ["none", "selective"])
def test_train(job, checkpointing):
    mode = f"activation_checkpoint.mode={checkpointing}"
    output = job.command("train", job.config, "--metrics", "steps.jsonl", "--set", mode)
    assert f"source=cache backend={job.backend}: {job.result.pair}" in output
    steps = [json.loads(line) for line in (job.folder / "steps.jsonl").read_text().splitlines()]
    assert [math.isfinite(step["loss"]) and step["grad_norm"] > 0 for step in steps] == [True, True]
    assert job.ranks.run(plugin_is_mapped) == [True] * 2


def test_verify(job):
    output = job.command("verify", job.config)
    assert "\nok  " in output
    assert "DIFFERS" not in output


def test_bench(job):
    job.command("bench", job.config, "--tokens", "32", "--rounds", "1", "-o", "bench.json")
    assert json.loads((job.folder / "bench.json").read_text())["links"]["nvl_gbs"] == 18 * 53.125


def test_doctor(job):
    output = job.command("doctor", job.config)
    assert f"{job.backend} moved 32 tokens a rank correctly on 2 ranks with the cached winners" in output


def test_run(job):
    output = job.command("run", "--result", "winners.json", Path(__file__).with_name("framework.py"))
    assert f"the winners took effect on 2 ranks: {job.winners.pair}" in output


def apply_after_nccl():
    import epautotune
    from tests.cudasim import framework

    framework.start_nccl()
    with epautotune.apply("winners.json"):
        framework.round_trip()


def test_apply_after_the_trainer_has_used_nccl(job):
    assert "the winners took effect" in job.call(apply_after_nccl)[1]


def setup_after_nccl():
    import torch

    import epautotune
    from tests.cudasim import framework

    framework.start_nccl()
    with torch.device("cuda"):
        return epautotune.setup("config.toml").source


def test_setup_after_the_trainer_has_used_nccl(job):
    assert job.call(setup_after_nccl)[0] == ["cache", "cache"]
