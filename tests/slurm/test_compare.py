"""compare.sbatch on a real Slurm of two nodes."""

import json
import sys

import pytest

from tests.compare.jobs import JOB, living, started
from tests.support.deep_ep_env import ROOT

pytestmark = pytest.mark.slurm
SCRIPT = ROOT / "slurm" / "compare.sbatch"


def saved(folder):
    return json.loads((folder / "compare.json").read_text())


def test_a_cancelled_comparison_resumes_and_finds_the_winner(slurm, tmp_path):
    args = "--vary", "mode=a,crash,b", "--vary", "SMS=32", "--", sys.executable, JOB, "listed", "{mode}"
    (tmp_path / "hang-3").touch()
    job = slurm.submit(SCRIPT, *args, cwd=tmp_path)
    slurm.wait_for(lambda: [one["argv"] for one in started(tmp_path)].count(["b"]) == 4)
    assert not (tmp_path / "saved").exists()
    slurm.run("scancel", job)
    slurm.finish(job)
    assert living(tmp_path) == []

    (tmp_path / "saved").unlink(missing_ok=True)  # scancel's own SIGTERM is not ours to stop
    code, output = slurm.finish(slurm.submit(SCRIPT, *args, cwd=tmp_path))
    found = saved(tmp_path)
    assert (code, found["winner"]) == (0, {"mode": "b", "SMS": "32"}), output
    assert [one["number"] for one in found["launches"]][:2] == [1, 4]
    assert {one["node"] for one in started(tmp_path)} == {"left", "right"}
    assert living(tmp_path) == [] and not (tmp_path / "saved").exists()


def test_torchrun_spans_the_nodes_with_no_flag(slurm, tmp_path):
    code, output = slurm.finish(slurm.submit(SCRIPT, "--steps", 4, "--", "torchrun", JOB, "torch", "a", cwd=tmp_path))
    assert code == 0, output
    (launch,) = saved(tmp_path)["launches"]
    assert (launch["ranks"], launch["steps_s"]) == (2, pytest.approx([0.1] * 4, rel=0.5))
    assert living(tmp_path) == [] and not (tmp_path / "saved").exists()
