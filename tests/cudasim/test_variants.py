"""Other hosts and other settings: a second NCCL, one GPU, a slow host, FP8, and tuning inside a trainer."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import epautotune
from tests.cudasim import framework
from tests.cudasim.environment import contexts_made
from tests.cudasim.job import Job, run_command

pytestmark = pytest.mark.cudasim
IN_PROCESS = ("--set", "deepep.isolate=false", "--set", "deepep.cache=false")  # children take seconds to start


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """2.1 has V1's Buffer too."""
    with Job(tmp_path_factory.mktemp("job"), "2.1", nccl_plugin=True) as job:
        yield job


def run_with(variables, *argv):
    with mock.patch.dict(os.environ, variables):
        return run_command([str(word) for word in argv])


def tune_inside_a_trainer():
    framework.start_nccl()
    with torch.device("cuda"):
        return epautotune.setup("config.toml").source


def test_setup_tunes_after_the_trainer_has_used_nccl(job):
    sources, output = job.call(tune_inside_a_trainer)
    assert sources == ["tuned", "tuned"]
    assert "too slow" not in output


@pytest.mark.parametrize(("backend", "autotune"), [("deepep-v1", "true"), ("deepep-v2", "false"), ("torch", "false")])
def test_fp8(job, backend, autotune):
    settings = ("fp8=true", f"backend={backend}", f"autotune={autotune}")
    output = job.command("verify", job.config, *IN_PROCESS, *(f"--set=deepep.{setting}" for setting in settings))
    assert f"backend={backend}" in output
    assert "\nok  " in output


def test_a_slow_host_is_reported(job):
    codes, output = job.call(run_with, {"CUDASIM_SLOW_HOST": "1"}, "tune", job.config, *IN_PROCESS)
    assert codes == [0, 0]
    assert "too slow to keep its GPU busy" in output


def test_more_ranks_than_gpus_are_refused(job):
    codes, output = job.call(run_with, {"CUDASIM_GPUS": "1"}, "tune", job.config)
    assert codes == [2, 2]
    assert "2 ranks run on this host, which shows 1 GPUs" in output


def tune_with_a_blind_rank():
    return run_with({"CUDA_VISIBLE_DEVICES": ""} if os.environ["RANK"] == "1" else {}, "tune", "config.toml")


def test_a_rank_without_a_gpu_is_named(job):
    assert "rank 1 sees no GPU, but rank 0 does" in job.call(tune_with_a_blind_rank)[1]


def refusal_of_setup(backend, gpus):
    with mock.patch.dict(os.environ, CUDASIM_GPUS=str(gpus)), pytest.raises(epautotune.EpautotuneError) as refusal:
        torch.cuda.set_device(0)
        dist.init_process_group(backend)
        epautotune.setup("config.toml")
    return str(refusal.value)


@pytest.mark.parametrize(
    ("backend", "gpus", "remedy"), [("gloo", 8, "Use an NCCL group"), ("nccl", 1, "at most one rank a GPU")]
)
def test_setup_refuses_a_group_that_deep_ep_cannot_use(job, backend, gpus, remedy):
    assert remedy in job.call(refusal_of_setup, backend, gpus)[0][0]


def setup_with_one_visible_gpu():
    framework.start_nccl()
    with mock.patch("torch.cuda.device_count", return_value=1):
        untuned = {"backend": "deepep-v1", "num_tokens": 32}
        epautotune.setup({"model": {"dim": 256, "num_experts": 4, "top_k": 2}, "deepep": untuned})


def test_ranks_that_see_only_their_own_gpu_are_warned(job):
    assert "--gpus-per-node" in job.call(setup_with_one_visible_gpu)[1]


def gpus_as_seen_before_a_launch():
    from epautotune.cli import preflight, ranks

    return ranks._gpu_count(), preflight.first_gpu()[0]


def test_the_launcher_counts_and_names_the_gpus(job):
    assert job.ranks.run(gpus_as_seen_before_a_launch)[0] == (8, "NVIDIA B200")


def test_v2_cannot_share_a_gpu(job):
    assert "is for two ranks of DeepEP V1" in job.command("tune", job.config, "--set=deepep.share_gpu=true", code=2)


def test_fp32_experts_do_without_the_grouped_kernel(job):
    settings = ("deepep.backend=torch", "deepep.autotune=false", "training.mixed_precision_param=float32")
    assert "\nok  " in job.command("verify", job.config, *(f"--set={setting}" for setting in settings))


def test_two_ranks_share_one_gpu(tmp_path):
    with Job(tmp_path, "v1", gpus=1) as job:
        output = job.command("train", job.config, "--set=deepep.share_gpu=true", "--set=deepep.save_to=tuned.json")
    assert "source=tuned" in output
    assert epautotune.load_result(tmp_path / "tuned.json").environment.shared_gpu
    assert {context["gpu"] for context in contexts_made(job.context_log)} == {0}


@pytest.mark.parametrize("api", ["2.1", "2.5"])
def test_a_second_nccl_is_reported(tmp_path, api):
    with Job(tmp_path, api, nccl_plugin=True, second_nccl=True) as job:
        assert "Duplicate NCCL runtime" in job.command("tune", job.config, code=1)
        assert "Duplicate NCCL runtime" in job.command("doctor", code=1)
        job.call(framework.start_nccl)  # from here on the plugin is mapped too, and DeepEP's own check cannot be used
        output = job.command("train", job.config, code=1)
        assert "Duplicate NCCL runtime" in output
        assert "other/libnccl.so.2" in output


def train_without_waiting(backend):
    from epautotune.transports.protocol import Pending

    module = f"epautotune.transports.{backend.replace('-', '_')}.backend"
    no_wait = mock.patch(f"{module}.pending", lambda outputs, *_: Pending(outputs))
    with no_wait, pytest.raises(RuntimeError) as failure:
        run_command(["train", "config.toml", "--set=deepep.autotune=false"])
    torch.cuda.synchronize()
    return str(failure.value)


@pytest.mark.parametrize("api", ["v1", "2.1", "2.5"])
def test_training_fails_without_a_stream_wait(tmp_path, api):
    with Job(tmp_path, api) as job:
        messages, _ = job.call(train_without_waiting, job.backend)
    assert ["stream race" in message for message in messages] == [True, True], messages
