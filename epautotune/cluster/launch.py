"""Finding the job that this process belongs to, or starting one on this host. Needs no torch."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from epautotune.cluster.processes import child_environment, describe_exit, python_running
from epautotune.errors import InputError
from epautotune.log import logger

if TYPE_CHECKING:
    import torch

_GRACE_S = 5  # for the other ranks to report the same error and leave


class RankEnvironment(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int  # 1 where the launcher does not say
    # Under srun, whether this rank listens at MASTER_PORT. Elsewhere that is for torch to say.
    listens: bool | None = None


class Job(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    device: "torch.device"


def find_rank_environment() -> RankEnvironment | None:
    """This process's place under torchrun or srun, or None where it is alone and may start ranks of its own.

    For srun, the rendezvous is put into the environment.
    """
    env = os.environ
    tasks, by_torchrun = _number("SLURM_STEP_NUM_TASKS"), "TORCHELASTIC_RUN_ID" in env
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return _slurm_task(tasks) if tasks > 1 else None
    # enroot copies Slurm's numbers into RANK and WORLD_SIZE for NGC's images, even for a single task.
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if not by_torchrun and world_size == 1:
        return None
    if not by_torchrun and world_size == tasks > 1 and rank == _number("SLURM_PROCID"):
        return _slurm_task(tasks)
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in env]:
        raise InputError(f"RANK and WORLD_SIZE are set, but not {missing[0]}. Start with torchrun, or unset them.")
    _check_port()
    return RankEnvironment(rank, world_size, _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE", 1))


def _slurm_task(tasks: int) -> RankEnvironment:
    env = os.environ
    env.setdefault("MASTER_PORT", str(20000 + (_number("SLURM_JOB_ID") + 997 * _number("SLURM_STEP_ID")) % 10000))
    _check_port()
    rank, local_rank, listens = _number("SLURM_PROCID"), _number("SLURM_LOCALID"), None
    first = _first_node(env.get("SLURM_STEP_NODELIST", ""))
    address = _node_address(first) if first else "127.0.0.1"
    if env.get("MASTER_ADDR", first) == first:
        env["MASTER_ADDR"] = address
    if "SLURMD_NODENAME" in env:
        # Any other address may be the first node's or rank 0's, so both listen.
        listens = (env["SLURMD_NODENAME"], local_rank) == (first, 0) or (rank == 0 and env["MASTER_ADDR"] != address)
    return RankEnvironment(rank, tasks, _number("LOCAL_RANK", local_rank), _number("LOCAL_WORLD_SIZE", 1), listens)


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"the environment has {name}={text!r}, which is not a whole number. Correct or unset it.")
    return int(text)


def _check_port() -> None:
    if _number("MASTER_PORT") > 65535:
        raise InputError(f"MASTER_PORT={os.environ['MASTER_PORT']} is not a port. Choose one below 65536.")


def _first_node(node_list: str) -> str:
    """`gpu[03-05,09],cpu1` gives `gpu03`. Parsed here, since a container may lack scontrol."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _node_address(node: str) -> str:
    """A Slurm node name need not resolve; its NodeAddr does."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return node
    found = re.search(r"NodeAddr=(\S+)", shown)
    return found[1] if found else node


def launch_local(argv: Sequence[str], nproc: int) -> int:
    """Run `epautotune ARGV` on `nproc` local ranks, and return the exit code of the first to fail.

    torch's own launcher would bury that code under a traceback, and leave the ranks behind if it were killed.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    if "lo" in dict(socket.if_nameindex()).values():
        shared["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    ranks: list[subprocess.Popen[bytes]] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for rank in map(str, range(nproc)):
            env = child_environment(**shared, RANK=rank, LOCAL_RANK=rank)
            ranks.append(subprocess.Popen([*python_running("epautotune"), *argv], env=env))
        return _watch(ranks)
    except KeyboardInterrupt:
        _let_finish(ranks, 1)  # the terminal told them too, and rank 0 has a progress bar to take down
        raise
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.wait()
        signal.signal(signal.SIGTERM, previous)


def _watch(ranks: Sequence["subprocess.Popen[bytes]"]) -> int:
    while not any(codes := [process.poll() for process in ranks]):
        if None not in codes:
            return 0
        time.sleep(0.05)
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
    if code < 0:
        logger.error("rank %d %s, so the other ranks are stopped.", rank, describe_exit(code))
        return 1
    _let_finish(ranks, _GRACE_S)
    return code


def _let_finish(ranks: Sequence["subprocess.Popen[bytes]"], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
        time.sleep(0.05)
