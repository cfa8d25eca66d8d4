"""Finding the processes that the benchmark started, and starting children without importing torch again."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NoReturn

CHILD = "stress-child"
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def descendants(roots: Iterable[int], name: str = "") -> list[int]:
    """List the live processes below `roots` whose name starts with `name`."""
    table = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            head, _, tail = stat.read_text().rpartition(") ")
            state, parent = tail.split()[:2]
            if state != "Z":
                table.append((int(stat.parent.name), int(parent), head.partition("(")[2]))
    found, parents = [], set(roots)
    while level := [row for row in table if row[1] in parents]:
        found += [pid for pid, _, called in level if called.startswith(name)]
        parents = {pid for pid, _, _ in level}
    return found


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Forked:
    """What the tuner uses of a `subprocess.Popen`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(CHILD, timeout)
            time.sleep(0.005)
        return code


class Spawner:
    """A copy of a rank from before it had threads. It forks the rank's children, which the rank then adopts."""

    def __init__(self) -> None:
        adopt_orphans()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if not os.fork():
                self._socket.close()
                _serve(theirs)

    def start(
        self, command: list[str], env: dict[str, str], pass_fds: list[int], stdout: IO[bytes], **_: Any
    ) -> Forked:
        """Run `python -c CODE FD` as `Popen` would, in a session of its own."""
        socket.send_fds(self._socket, [json.dumps([command[-2], env]).encode()], [*pass_fds, stdout.fileno()])
        return Forked(int(self._socket.recv(32)))


def _serve(rank: socket.socket) -> NoReturn:
    try:
        while (request := socket.recv_fds(rank, 2**18, 2))[0]:
            ours, theirs = socket.socketpair()
            if not (between := os.fork()):
                if not os.fork():
                    rank.close()
                    ours.close()
                    _run_child(theirs, *json.loads(request[0]), *request[1])
                os._exit(0)
            theirs.close()
            for descriptor in request[1]:
                os.close(descriptor)
            os.waitpid(between, 0)
            with ours:  # the child goes on when this closes, by which time the rank is its parent
                rank.send(ours.recv(32))
    finally:
        os._exit(0)


def _run_child(spawner: socket.socket, code: str, env: dict[str, str], pipe: int, output: int) -> NoReturn:
    try:
        os.setsid()
        Path("/proc/self/comm").write_text(CHILD)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        with spawner:
            spawner.send(b"%d" % os.getpid())
            spawner.recv(1)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = ["-c", str(pipe)]
        exec(code, {})
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
