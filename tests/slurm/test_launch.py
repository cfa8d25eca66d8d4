"""The scripts without Slurm: small scripts play its commands."""

import os
import shutil
import subprocess
import sys

import pytest

from epautotune.cli.preflight import check_job
from epautotune.config.load import load_config
from epautotune.errors import InputError
from tests.double.fresh import fresh_deep_ep
from tests.support.deep_ep_env import ROOT

NODES = "NodeName=n1 NodeAddr=192.0.2.1 NodeHostName=one\nNodeName=n2 NodeAddr=192.0.2.2 NodeHostName=two"


@pytest.fixture
def launch(tmp_path):
    """Runs tune.sbatch, and returns how it ended. Here srun only prints its arguments."""

    def run(*args, gres="gres:gpu:8", site="", srun='echo "$@"', **env):
        shutil.copytree(ROOT / "slurm", tmp_path / "slurm")
        with (tmp_path / "slurm/site.sh").open("a") as file:
            file.write(site)
        for name, body in {"squeue": f"echo {gres}", "scontrol": f"echo '{NODES}'", "srun": srun}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        job = {"SLURM_JOB_ID": "41234", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]"}
        full = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "EPAUTOTUNE_PYTHON": sys.executable, **job, **env}
        command = ["bash", tmp_path / "slurm" / "tune.sbatch", *args]
        return subprocess.run(command, env=full, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize(
    ("how", "per_node"),
    [
        ({"gres": "gres:gpu:b200:4"}, 4),
        ({"gres": "gres/gpu=8"}, 8),
        ({"gres": "gres:gpu:8,gres:gpu:2"}, 2),
        ({"gres": "N/A", "SLURM_GPUS_ON_NODE": "4"}, 4),
        ({"gres": "N/A", "SLURM_GPUS": "h100:4", "SLURM_GPUS_ON_NODE": "8"}, 2),
        ({"EPAUTOTUNE_RANKS_PER_NODE": "3"}, 3),
    ],
)
def test_ranks_and_rendezvous_come_from_the_allocation(launch, how, per_node):
    check, ranks = launch("job.toml", "-o", "out.json", **how).stdout.splitlines()
    assert check.endswith(f"preflight one,two {per_node} tune job.toml -o out.json")
    assert f"--nnodes=2 --nproc-per-node={per_node} --master-addr=192.0.2.1 --master-port=212" in ranks
    assert "--kill-on-bad-exit=1" in ranks and "--container" not in ranks


def test_both_steps_run_in_the_container(launch, tmp_path):
    env = {"EPAUTOTUNE_IMAGE": "a.sqsh", "EPAUTOTUNE_MOUNTS": "/x:/x", "EPAUTOTUNE_CACHE_DIR": f"{tmp_path}/c"}
    steps = launch("job.toml", EPAUTOTUNE_PYTHON="/only/in/the/image", **env).stdout.splitlines()
    mounts = f"--container-mounts={tmp_path}:{tmp_path},/x:/x,{tmp_path}/c:{tmp_path}/c "
    assert ["--container-image=a.sqsh" in step and mounts in step for step in steps] == [True, True]
    assert not any("--container-name" in step for step in steps)  # pyxis would never remove it


# As pyxis does: the image's variables replace the host's, except those that --container-env names.
PYXIS = r"""
while [ "${1#--}" != "$1" ]; do
  case $1 in --container-env=*) named=,${1#*=},;; esac
  shift
done
for name in $IN_IMAGE; do
  case $named in *,$name,*) ;; *) export "$name=image";; esac
done
export PATH=/usr/bin:/bin
exec "$@"
"""
SITE = """
source ./module.sh
export NCCL_IB_HCA==mlx5_0,mlx5_1 NVSHMEM_DIR='/my nvshmem'
export SAME_AS_BEFORE=site
export LD_LIBRARY_PATH="/my lib:${LD_LIBRARY_PATH:-}"
export PYTHONPATH=/code
# export LANGUAGE=site
"""


@pytest.mark.parametrize("host_paths", [{}, {"LD_LIBRARY_PATH": "/host/lib:/host/*"}])
def test_the_site_file_overrides_the_image_but_the_hosts_software_does_not(launch, tmp_path, host_paths):
    expected = {
        "NCCL_IB_HCA": "=mlx5_0,mlx5_1",
        "NVSHMEM_DIR": "/my nvshmem",
        "SAME_AS_BEFORE": "site",
        "SET_BY_MODULE": "site",
        "NCCL_DEBUG": "host",
        "LD_LIBRARY_PATH": "/my lib:image",
        "PYTHONPATH": "/code:image",
        **dict.fromkeys(["CUDA_HOME", "NCCL_VERSION", "NVSHMEM_HOME", "LANGUAGE"], "image"),
    }
    (tmp_path / "module.sh").write_text("export CUDA_HOME=/host/cuda PATH=/host/bin:$PATH SET_BY_MODULE=site")
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nprintenv {' '.join(expected)}\n")
    python.chmod(0o755)
    host = dict.fromkeys(["NCCL_DEBUG", "NCCL_VERSION", "NVSHMEM_HOME", "LANGUAGE"], "host") | host_paths
    host |= {"SAME_AS_BEFORE": "site", "EPAUTOTUNE_IMAGE": "a.sqsh", "EPAUTOTUNE_PYTHON": str(python)}
    done = launch("job.toml", site=SITE, srun=PYXIS, IN_IMAGE=" ".join(expected), **host)
    assert done.stdout.splitlines() == [*expected.values()] * 2, done.stderr


@pytest.mark.parametrize("script", ["tune", "bench", "train"])
def test_the_scripts_leave_the_request_for_gpus_to_the_user(script):
    """From Slurm 26.05 on, --gres=gpu beside --gpus-per-node is fatal, even with one of them in the script."""
    lines = (ROOT / "slurm" / f"{script}.sbatch").read_text().splitlines()
    options = [line.split()[1] for line in lines if line.startswith("#SBATCH")]
    assert "--exclusive" in options
    assert not [option for option in options if "gpu" in option]


@pytest.mark.parametrize(
    ("args", "how", "message"),
    [
        ([], {}, "no CONFIG"),
        (["job.toml"], {"SLURM_JOB_ID": ""}, "not a Slurm job"),
        (["job.toml"], {"gres": "N/A"}, "--gpus-per-node=N"),
        (["job.toml"], {"gres": "N/A", "SLURM_GPUS": "3"}, "does not split evenly"),
        (["job.toml"], {"EPAUTOTUNE_PYTHON": "false"}, "cannot import epautotune"),
    ],
)
def test_refusals(launch, args, how, message):
    done = launch(*args, **how)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_site_file_guesses_nothing():
    assert all(line.startswith("#") for line in filter(None, (ROOT / "slurm" / "site.sh").read_text().splitlines()))


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_is_clean():
    scripts = [*ROOT.glob("slurm/*.s*"), *ROOT.glob("tests/slurm/*.sh")]
    done = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True, timeout=60)
    assert (len(scripts), done.returncode) == (7, 0), done.stdout


@pytest.mark.parametrize(
    ("backend", "release", "nodes", "per_node", "refusal"),
    [
        ("deepep", "1", 2, 8, None),
        ("deepep", "1", 3, 8, None),
        ("deepep", "1.2.1", 3, 8, "no kernels for 24 ranks"),
        ("deepep", "1", 2, 3, "no kernels for 6 ranks"),
        ("deepep", "1.2.1", 2, 4, "spread over the hosts n0, n1"),
        ("deepep", "1", 2, 4, None),
        ("deepep", "2.5", 2, 3, None),
        ("deepep-v2", "2.1", 2, 4, None),
        ("torch", "1", 2, 3, None),
        ("torch", "1", 5, 1, "cannot be shared evenly"),
    ],
)
def test_only_groups_that_cannot_run_are_refused(backend, release, nodes, per_node, refusal):
    config = load_config({"model": {"dim": 256, "num_experts": 48, "top_k": 2}, "deepep": {"backend": backend}})
    message = None
    with fresh_deep_ep(release):
        try:
            check_job(config, [f"n{node}" for node in range(nodes)], per_node)
        except InputError as error:
            message = str(error)
    assert refusal in message if refusal else message is None
