import os
import subprocess
from unittest import mock

import pytest

from epautotune.cluster.launch import RankEnvironment, find_rank_environment
from epautotune.cluster.processes import python_running
from epautotune.errors import InputError

STEP = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77", "PATH": ""}


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]-n[07,09]", "r1-n07")]
)
def test_srun_tasks_meet_on_the_first_node(nodes, first):
    with mock.patch.dict(os.environ, {**STEP, "SLURM_STEP_NODELIST": nodes}, clear=True):
        assert find_rank_environment() == RankEnvironment(9, 16, 1, 1)
        assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == (first, "20077")


@pytest.mark.parametrize("env", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_or_a_single_task_starts_its_own_ranks(env):
    with mock.patch.dict(os.environ, env, clear=True):
        assert find_rank_environment() is None


@pytest.mark.parametrize("rendezvous", [{}, *({"MASTER_ADDR": "a", "MASTER_PORT": port} for port in ("abc", "70000"))])
def test_a_broken_rendezvous_is_refused(rendezvous):
    env = {"RANK": "0", "WORLD_SIZE": "2", **rendezvous}
    with mock.patch.dict(os.environ, env, clear=True), pytest.raises(InputError, match="MASTER_"):
        find_rank_environment()


def test_a_started_process_imports_what_this_one_would(tmp_path, monkeypatch):
    for place in ("ours", "cwd"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "deep_ep.py").write_text(f"import sys; print({place!r}, __name__, sys.argv[1:])")
    monkeypatch.syspath_prepend(tmp_path / "ours")
    shown = subprocess.check_output([*python_running("deep_ep"), "-x"], cwd=tmp_path / "cwd", text=True, timeout=60)
    assert shown == "ours __main__ ['-x']\n"
