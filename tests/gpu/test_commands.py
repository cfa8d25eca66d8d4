"""Whole commands on real GPUs: children, recovery from a device trap, training and `verify`."""

import json
import os
from pathlib import Path

import pytest
import torch

from epautotune.transports.installed import find_deep_ep
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT
from tests.tuning import planted

pytestmark = pytest.mark.gpu
# DeepEP may be on the caller's PYTHONPATH alone.
PATH = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
PLAIN = {"PYTHONPATH": os.pathsep.join(PATH)}
TRAP = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("trap")), *PATH])}


@pytest.fixture(params=["torch", "deepep-v1"])
def job(request, tmp_path):
    """A config for the GPUs that there are."""
    one_gpu, search = torch.cuda.device_count() == 1, {"strategy": "grid"}
    if request.param == "torch":
        return planted.config_file(tmp_path, 1 if one_gpu else 2, search, backend="torch", isolate=True)
    request.getfixturevalue("needs_deep_ep")
    if not find_deep_ep().has_v1:
        pytest.skip("needs DeepEP V1")
    return planted.config_file(tmp_path, 2, search, backend="deepep-v1", share_gpu=one_gpu)


def test_a_device_trap_costs_only_a_child(job, tmp_path):
    epautotune("tune", job, "-o", tmp_path / "tuned.json", env=TRAP)
    result = json.loads((tmp_path / "tuned.json").read_text())
    assert result["environment"]["device"] == "cuda"
    assert planted.failures_of(result) == {("dispatch", 32, 16): "trap"}
    assert result["dispatch"]["nvl_chunk"] != 16


def test_children_tune_beside_the_trainer(job):
    done = epautotune("train", job, env=PLAIN)
    assert "source=tuned" in done.stderr
    assert done.stdout.count("loss") == 2


def test_gradients_match_the_reference(job):
    assert "DIFFERS" not in epautotune("verify", job, env=PLAIN).stdout


def test_doctor(job):
    assert "correctly" in epautotune("doctor", job, env=PLAIN).stdout
