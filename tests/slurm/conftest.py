import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.deep_ep_env import LOOPBACK

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


class Cluster:
    def __init__(self, conf):
        self._conf = conf

    def run(self, *command, cwd=None, env=None, check=True):
        full = {**os.environ, **LOOPBACK, "PATH": PATH, "SLURM_CONF": self._conf, **(env or {})}
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=full, capture_output=True, text=True, timeout=240)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, script, *args, cwd, per_node=1, options=(), env=None):
        sizes = ["--nodes=2", *[f"--gpus-per-node={per_node}"] * bool(per_node)]
        return self.run("sbatch", "--parsable", *sizes, *options, script, *args, cwd=cwd, env=env).stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-O", f"{name}:500").stdout.strip()

    def wait_for(self, condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, self.run("squeue").stdout
            time.sleep(0.2)

    def finish(self, job):
        """The job's exit code and output."""
        self.wait_for(lambda: self.field(job, "State") in ("COMPLETED", "FAILED", "CANCELLED"))
        (output,) = Path(self.field(job, "WorkDir")).glob(f"epautotune-*-{job}.out")
        return os.waitstatus_to_exitcode(int(self.field(job, "exit_code"))), output.read_text()


@pytest.fixture(scope="session")
def running_slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and the packages slurmctld, slurmd, slurm-client and munge")
    command = [Path(__file__).with_name("two-nodes.sh"), "bash", "-c", 'echo "$SLURM_CONF"; cat']
    env = {**os.environ, "PATH": PATH}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as keeper:
        conf = keeper.stdout.readline().strip()
        assert conf, "Slurm did not start"
        yield Cluster(conf)


@pytest.fixture
def slurm(running_slurm):
    yield running_slurm
    running_slurm.run("scancel", "--partition=test")
