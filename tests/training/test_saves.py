"""A resumed run takes the steps of an unbroken one, and no failure costs the last save."""

import contextlib
import errno
import functools
import json
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import epautotune
from epautotune import InputError, RunError
from epautotune.cli.main import main
from epautotune.log import logger
from epautotune.training.inputs import Text
from epautotune.training.loop import open_saves, train
from tests.moe.support import run_on
from tests.support import command
from tests.support.deep_ep_env import ROOT
from tests.training.support import config_of

SMALL = {"dim": 32, "n_layers": 1, "load_balance_coeff": 0.05}
TOML = """
model = {dim = 32, num_experts = 4, top_k = 2, moe_inter_dim = 8, n_layers = 1, load_balance_coeff = 0.05}
training = {local_batch_size = 2, seq_len = 8}
"""
FSDP = {"expert_parallel_degree": 2, "data_parallel_shard_degree": -1}


def steps(backend, folder, last, parallelism=None, precision="float32", every=None):
    batch = {"local_batch_size": 4 // dist.get_world_size(), "steps": last, "mixed_precision_param": precision}
    config = config_of(backend, model=SMALL, training=batch, parallelism=parallelism or {})
    epautotune.setup(config)
    try:
        with open_saves(folder, every, config, text := Text(config)) as saves:
            return [(step.loss, step.grad_norm) for step in train(config, text, torch.device("cpu"), saves)]
    finally:
        epautotune.shutdown()


@pytest.mark.parametrize(("job", "precision"), [("torch-2", "float32"), ("v1-2", "bfloat16")])
def test_a_resumed_run_has_the_losses_of_an_unbroken_one_bit_for_bit(ranks, tmp_path, job, precision):
    def run(name, last):
        return run_on(ranks, job, steps, tmp_path / name, last, precision=precision)[0]

    assert run("broken", 2) + run("broken", 5) == run("unbroken", 5)


EVERY_LAYOUT = [
    ("torch-2", {}),
    ("torch-4", {}),
    ("torch-4", FSDP),
    ("torch-4", FSDP | {"data_parallel_replicate_degree": 2}),
    ("torch-4", {"expert_parallel_degree": 2}),
    ("torch-1", {}),
]


@pytest.mark.parametrize(
    "layouts", [EVERY_LAYOUT[:1], pytest.param(EVERY_LAYOUT, marks=pytest.mark.slow)], ids=["two", "all"]
)
def test_a_run_goes_on_in_other_layouts(ranks, tmp_path, layouts):
    got = []
    for job, parallelism in layouts:
        got += run_on(ranks, job, steps, tmp_path / "broken", len(got) + 1, parallelism)[0]
    got += run_on(ranks, "torch-1", steps, tmp_path / "broken", len(got) + 2, every=1)[0]
    expected = run_on(ranks, "torch-1", steps, tmp_path / "unbroken", len(layouts) + 2)[0]
    torch.testing.assert_close(got, expected, rtol=2e-5, atol=0)
    assert sorted(os.listdir(tmp_path / "broken")) == [".lock", f"step-{len(got) - 1}", f"step-{len(got)}"]


def fail_to_save(backend, folder, fault):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    local = dcp.FileSystemWriter(folder.parent / "local")
    rank, patch = {
        "shard": (1, mock.patch.object(dcp.FileSystemWriter, "write_data", full)),
        "rename": (0, mock.patch("epautotune.training.loop.write_atomically", full)),
        "local disk": (1, mock.patch.object(dcp, "FileSystemWriter", lambda _: local)),
    }[fault]
    with patch if dist.get_rank() == rank else contextlib.nullcontext(), pytest.raises(RunError) as caught:
        steps(backend, folder, 2)
    return str(caught.value)


def test_a_save_that_fails_on_one_rank_stops_all_and_keeps_the_last(ranks, tmp_path):
    run, folder = functools.partial(run_on, ranks, "torch-2"), tmp_path / "broken"
    got = run(steps, folder, 1)[0]
    for fault, cause in (("shard", "rank 1: .*No space"), ("rename", "No space"), ("local disk", "does not see")):
        for message in run(fail_to_save, folder, fault):
            assert re.search(f"step 2 was not saved .*{cause}.* step 1 is intact", message)
    assert got + run(steps, folder, 3)[0] == run(steps, tmp_path / "unbroken", 3)[0]
    assert sorted(os.listdir(folder)) == [".lock", "step-1", "step-3"]


def fail_to_resume(backend, folder):
    with pytest.raises(InputError, match=r"step-2: cannot be resumed .* Move it away"):
        steps(backend, folder, 3)


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "run.json"])
def test_a_damaged_save_stops_all_ranks_and_the_one_before_still_resumes(ranks, tmp_path, name):
    first = run_on(ranks, "torch-2", steps, tmp_path, 2, every=1)[0]
    os.truncate(tmp_path / "step-2" / name, 100)
    run_on(ranks, "torch-2", fail_to_resume, tmp_path)
    shutil.rmtree(tmp_path / "step-2")
    assert run_on(ranks, "torch-2", steps, tmp_path, 2)[0] == first[1:]


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.toml").write_text(TOML)
    return lambda name, last, *more: [
        *("train", "train.toml", "--checkpoint", name, "--metrics", f"{name}.jsonl"),
        *("--set", f"training.steps={last}", *more),
    ]


def metrics(path):
    return [(record["step"], record["loss"]) for record in map(json.loads, path.read_text().splitlines())]


def test_the_command_resumes_and_its_metrics_have_each_step_once(arguments, tmp_path, capsys):
    assert main(arguments("unbroken", 4)) == main(arguments("a", 3, "--checkpoint-every", "2")) == 0
    shutil.rmtree("a/step-3")
    with open("a.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    assert main(arguments("a", 4)) == 0
    assert "resuming: a is at step 2\nstep    3" in capsys.readouterr().out
    assert main(arguments("a", 4)) == 0
    assert capsys.readouterr().out == "a is at step 4. To go on, raise [training] steps.\n"
    assert metrics(tmp_path / "a.jsonl") == metrics(tmp_path / "unbroken.jsonl")
    with mock.patch.object(logger, "warning") as warning:
        assert main(arguments("a", 5, "--set", "training.local_batch_size=4")) == 0
    assert warning.call_args.args[2] == "the job's batch (ranks x [training] local_batch_size) was 2 and is 4"


def refusals(backend, folder):
    steps(backend, folder, 1)

    def refused(path, message, **model):
        config = config_of(backend, model=SMALL | model, training={"local_batch_size": 2})
        with pytest.raises(InputError, match=message), open_saves(path, None, config, Text(config)):
            pass

    refused(folder, r"another model: \[model\] top_k was 3 and is 2", top_k=2)
    refused(folder, r"load_balance_coeff was 0.05 and is null", load_balance_coeff=None)
    refused(folder / "step-1", "is one save")
    refused(folder / ".lock", "cannot hold checkpoints")
    config = config_of(backend, model=SMALL)
    with open_saves(folder, None, config, Text(config)):
        refused(folder, "another job is saving there")


def test_a_folder_that_does_not_fit_is_refused_on_every_rank(ranks, tmp_path):
    run_on(ranks, "torch-2", refusals, tmp_path)


KILLER = """
import os, signal, sys
def kill(event, args):
    if event == "open" and str(args[0]).endswith(".step-4.partial/__1_0.distcp"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


@pytest.mark.slow
def test_a_job_with_a_rank_killed_while_saving_ends_and_resumes(arguments, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLER)
    options = "--nproc", "2", "--checkpoint-every", "2"
    command.epautotune(*arguments("unbroken", 6, *options), cwd=tmp_path)
    command.epautotune(*arguments("a", 6, *options), cwd=tmp_path, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"}, code=1)
    assert sorted(os.listdir("a")) == [".lock", ".step-4.partial", "step-2"]
    assert "resuming: a is at step 2" in command.epautotune(*arguments("a", 6, *options), cwd=tmp_path).stdout
    assert metrics(tmp_path / "a.jsonl") == metrics(tmp_path / "unbroken.jsonl")
