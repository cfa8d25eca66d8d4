"""Running the command line as a user would."""

import os
import subprocess
import sys

from tests.support.deep_ep_env import LOOPBACK, ROOT
from tests.support.forks import forking


def start_python(*args, env=None, cwd=None):
    full = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT), **(env or {})}
    command = [sys.executable, *map(str, args)]
    with forking(full):
        return subprocess.Popen(command, env=full, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start(*args, env=None, cwd=None):
    return start_python("-m", "epautotune", *args, env=env, cwd=cwd)


def finish(process, code=0, timeout_s=240):
    try:
        stdout, stderr = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert code is None or process.returncode == code, f"exit code {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def epautotune(*args, env=None, cwd=None, code=0, timeout_s=240):
    """Run a command to its end and assert its exit code, unless `code` is None."""
    return finish(start(*args, env=env, cwd=cwd), code, timeout_s)
