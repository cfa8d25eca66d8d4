"""Runs a command, and kills all that it started: when it ends, on SIGTERM, or when this process's parent dies.

Only SIGKILL reaches the job, so that no handler saves a checkpoint. The exit code is the command's.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PATIENCE_S = 120  # for a driver to free a GPU's memory, or for Slurm to end a step


def processes() -> dict[int, tuple[str, list[str]]]:
    """Return each living process's name, and the fields of /proc/PID/stat that follow it."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            head, _, tail = Path("/proc", pid, "stat").read_text(errors="replace").rpartition(")")
            # A process whose first thread has ended reads Z, while its other threads still hold the GPU.
            if (fields := tail.split()) and (fields[0] != "Z" or fields[17] != "1"):
                found[int(pid)] = head.partition("(")[2], fields
    return found


def _tree() -> tuple[set[int], set[int]]:
    """Return the descendants that are srun, and the others that do not run under one."""
    table, parents, sruns, others = processes(), {os.getpid()}, set(), set()
    while children := {pid for pid, (_, fields) in table.items() if int(fields[1]) in parents}:
        sruns |= {pid for pid in children if table[pid][0] == "srun"}
        others |= (parents := children - sruns)
    return sruns, others


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _kill_all() -> None:
    # All are frozen first, or one that saw a peer die would save its state, or pass a SIGTERM on.
    frozen, deadline = set[int](), time.monotonic() + _PATIENCE_S
    while (running := _tree()[1] - frozen) and time.monotonic() < deadline:
        _send(running, signal.SIGSTOP)
        frozen |= running
    # On SIGTERM srun has its tasks killed with SIGKILL, and waits until they are gone from every node.
    _send(_tree()[0], signal.SIGTERM)
    while any(tree := _tree()) and time.monotonic() < deadline + _PATIENCE_S:
        _send(tree[1] if time.monotonic() < deadline else tree[0] | tree[1], signal.SIGKILL)
        time.sleep(0.02)


def _keep(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)  # so that no daemon leaves the tree
    try:
        code = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True).wait()
        return code if code >= 0 else 128 - code
    except OSError as error:
        sys.exit(f"error: {command[0]}: {error.strerror}")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_all()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
