"""The stress benchmark's checks fire: faults are planted in a real job, and each must be counted once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deep_ep_env import ROOT, double_env

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stress")


@pytest.fixture(scope="module")
def verdicts(folder):
    """From one process of their own, as the benchmark adopts and reaps every process below it."""
    command = [sys.executable, "-m", "tests.benchmarks.planted"]
    env = {**os.environ, **double_env(), "TMPDIR": str(folder)}
    return json.loads(
        subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    )


def test_a_sound_job_passes(verdicts):
    assert verdicts["sound"] == [0, {}]


def test_two_orphans_a_disagreement_and_a_torn_file_are_counted_and_fail_the_run(verdicts):
    assert verdicts["faulty"] == [1, {"orphan processes": 2, "starts whose ranks disagree": 1, "torn files": 1}]


def test_the_orphan_is_ended_and_only_the_failed_run_keeps_its_files(verdicts, folder):
    (kept,) = folder.glob("stress-*")
    assert not Path("/proc", (kept / "orphan.pid").read_text()).exists()
