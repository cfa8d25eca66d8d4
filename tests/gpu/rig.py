"""Jobs of two ranks over NCCL: on a GPU each, on one GPU that they share, or on the simulated device.

NCCL refuses two ranks on a GPU only if they are on one host. So ranks that share one each get a host id of their own,
and meet through sockets on loopback. To epautotune each looks like a task to which srun shows only its own GPU.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tomli_w

from tests.support.deep_ep_env import LOOPBACK, ROOT
from tests.support.forks import forking
from tests.support.ranks import free_port

RANKS, FAST_SMS = 2, 8  # no default has 8 SMs on one node
SHAPE = {"dim": 512, "moe_inter_dim": 64, "num_experts": 4, "top_k": 2}
_SITE = Path(__file__).with_name("site")
_NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


class Call(NamedTuple):
    op: str
    backward: bool
    num_sms: int
    chunk: int


def four_calls(dispatch, combine):
    """The calls of a layer's forward and backward pass, given each op's SM count and chunk."""
    settings = {"dispatch": dispatch, "combine": combine}
    return {Call(op, backward, *settings[op]) for op in settings for backward in (False, True)}


class Job(NamedTuple):
    calls: list  # of each rank
    worker_calls: list
    reports: list  # what each rank gave to `jobs.report`


class Rig:
    """Runs jobs in `folder`, where they share a cache. `simulation` holds the variables of the simulated device."""

    def __init__(self, folder, backend, gpus, simulation=None):
        self.folder, self.backend, self.shares_gpu, self.simulation = folder, backend, gpus < RANKS, simulation
        self.chunk_key = "chunk" if backend == "hybrid-ep" else "nvl_chunk"

    def config(self, dispatch_chunks, combine_chunks, objective="transfer", for_switch=False):
        """Write a config that searches these chunks at FAST_SMS, and return its name."""
        search = {"strategy": "grid", "objective": objective, "max_steps": 40, "num_sms": [FAST_SMS]}
        search |= {f"dispatch_{self.chunk_key}": dispatch_chunks, f"combine_{self.chunk_key}": combine_chunks}
        deepep = {"autotune": True, "autotune_warmup": 1, "autotune_repeat": 3, "on_failure": "raise", "search": search}
        tables = {
            "model": SHAPE | {"n_layers": 1, "num_shared_experts": 1},
            "training": {"local_batch_size": 1, "seq_len": 32, "steps": 3},
            "parallelism": {"expert_parallel_degree": RANKS},
            "deepep": deepep | {"backend": self.backend},
        }
        (self.folder / "job.toml").write_text(tomli_w.dumps({"deepep": deepep} if for_switch else tables))
        return "job.toml"

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def write(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def losses(self, name):
        """Read the file of `train --metrics`."""
        return [json.loads(line)["loss"] for line in (self.folder / name).read_text().splitlines()]

    def run(self, *argv, fast_sms=None, trap=None, path=(), env=None, timeout_s=240):
        """Run `python -m ARGV` on both ranks, and assert that both succeed.

        fast_sms: the device is delayed before every call with another SM count, so that the winner is known.
        trap: the op, SM count and chunk of the calls that fail a device assertion.
        """
        log, port, ranks = Path(tempfile.mkdtemp(prefix="job-", dir=self.folder)), free_port(), []
        shared = {**os.environ, **LOOPBACK, **_NCCL_ON_LOOPBACK, **(self.simulation or {}), **(env or {})}
        folders = [_SITE, ROOT, *path, *filter(None, shared.get("PYTHONPATH", "").split(os.pathsep))]
        shared |= {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)),
            "EPAUTOTUNE_CACHE_DIR": str(self.folder / "cache"),
            "RIG_PLAN": json.dumps({"log": str(log), "fast_sms": fast_sms, "trap": trap}),
            "WORLD_SIZE": str(RANKS),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
        try:
            for rank in range(RANKS):
                ranks.append(self._start(argv, shared | self._place(rank), log / f"rank-{rank}.txt"))
            codes = _wait(ranks, timeout_s)
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output = "\n".join(f"--- {file.stem}\n{file.read_text()}" for file in sorted(log.glob("rank-*.txt")))
        print(output)  # pytest shows it for a test that fails
        assert codes == [0] * RANKS, f"{argv} ended with {codes}, where None is a rank that was still running"
        calls = {int(file.stem): _calls_in(file) for file in log.glob("*.jsonl")}
        own = [calls.pop(process.pid, []) for process in ranks]
        reports = [json.loads(file.read_text()) for file in sorted(log.glob("report-*.json"))]
        return Job(own, [call for worker in calls.values() for call in worker], reports)

    def _place(self, rank):
        if not self.shares_gpu:
            return {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(RANKS)}
        alone = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"rig-{rank}"}
        return {"RANK": str(rank), "RIG_SHARING_RANK": str(rank), **alone}

    def _start(self, argv, env, output):
        """Start a rank. Forks save CI the imports, but on a GPU the real start is part of what is tested."""
        with forking(env) if self.simulation else contextlib.nullcontext(), output.open("w") as file:
            command = [sys.executable, "-m", *map(str, argv)]
            return subprocess.Popen(command, env=env, cwd=self.folder, stdout=file, stderr=file, start_new_session=True)


def _wait(ranks, timeout_s):
    """Return the exit codes once all ranks have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout_s
    while True:
        codes = [process.poll() for process in ranks]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.05)


def _calls_in(file):
    return [Call(*json.loads(line)) for line in file.read_text().split("\n")[:-1]]


def only_on(*apis, devices=("gpu", "cudasim")):
    """Limit a test that takes `rig` to these of "v1" and "hybrid", on these devices."""

    def limit(test):
        test.apis = dict.fromkeys(devices, apis)
        return test

    return limit


simulated_on_v1_only = only_on("v1", devices=["cudasim"])  # to keep CI short
