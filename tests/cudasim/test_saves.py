"""Saving and resuming, where the tensors are on the device and the collectives are NCCL's."""

import json

import pytest

from tests.cudasim.job import Job

pytestmark = pytest.mark.cudasim


def test_a_resumed_run_has_the_losses_of_an_unbroken_one(tmp_path):
    def losses(name, steps):
        keys = f"training.steps={steps}", "deepep.autotune=false", "model.load_balance_coeff=0.01"
        options = [word for key in keys for word in ("--set", key)]
        job.command("train", job.config, "--checkpoint", name, "--metrics", f"{name}.jsonl", *options)
        return [json.loads(line)["loss"] for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]

    with Job(tmp_path, "v1") as job:
        assert len(losses("broken", 1)) == 1
        assert losses("broken", 3) == losses("unbroken", 3)
