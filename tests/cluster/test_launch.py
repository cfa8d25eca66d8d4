import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest

from epautotune.cluster.job import open_store
from epautotune.cluster.launch import RankEnvironment, find_rank_environment
from epautotune.cluster.processes import python_running
from epautotune.errors import InputError
from tests.support.ranks import free_port

STEP = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77", "PATH": ""}
NGC = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "61077"}


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]-n[07,09]", "r1-n07")]
)
def test_srun_tasks_meet_on_the_first_node(nodes, first):
    with mock.patch.dict(os.environ, {**STEP, "SLURM_STEP_NODELIST": nodes}, clear=True):
        assert find_rank_environment() == RankEnvironment(9, 16, 1, 1)
        assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == (first, "20077")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["a"]),
        ({"MASTER_ADDR": "a", "WORLD_SIZE": "4"}, ["a"]),  # as in an NGC image
        ({"WORLD_SIZE": "4"}, ["a"]),  # the same, on a host without scontrol
        ({"MASTER_ADDR": "192.0.2.7"}, ["b", "a"]),
    ],
)
def test_one_task_listens_on_the_first_node_though_task_0_is_elsewhere(given, expected):
    listeners = []
    for rank, node in enumerate("bbaa"):
        task = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank % 2), "SLURMD_NODENAME": node, "RANK": str(rank)}
        step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "a,b"}
        with mock.patch.dict(os.environ, STEP | step | task | given, clear=True):
            place = find_rank_environment()
        assert place[:3] == (rank, 4, rank % 2)
        listeners += [node] * place.listens
    assert listeners == expected


@pytest.mark.parametrize("listener", [0, 2])
def test_rank_0_serves_the_store_whoever_listens(monkeypatch, listener):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setattr("epautotune.cluster.job.default_pg_timeout", timedelta(seconds=30))
    with ThreadPoolExecutor(3) as pool:
        stores = dict(enumerate(pool.map(open_store, [RankEnvironment(n, 3, 0, 1, n == listener) for n in range(3)])))
    stores.pop(2).add("count", 1)
    stores.pop(1).add("count", 1)
    assert stores[0].add("count", 1) == 3


@pytest.mark.parametrize("size", [1, 2])
def test_torchrun_in_a_step_has_the_last_word(size):
    env = STEP | NGC | {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_PROCID": "0", "SLURMD_NODENAME": "a"}
    with mock.patch.dict(os.environ, env | {"WORLD_SIZE": str(size), "TORCHELASTIC_RUN_ID": "none"}, clear=True):
        assert find_rank_environment() == RankEnvironment(0, size, 0, 1, None)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "16"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_STEP_NUM_TASKS": "1", **NGC},
        {"RANK": "0", "WORLD_SIZE": "1"},
    ],
)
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
