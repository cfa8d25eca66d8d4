"""Starts Python processes as forks of one that has imported torch, which takes seconds and 200 MB each time.

A fork is its starter's child, with the environment, path, files and session that it asked for, and what it starts is
forked too. EPAUTOTUNE_TEST_NO_FORKS=1 starts every process the real way.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import io
import multiprocessing.util
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
from multiprocessing.connection import Connection
from unittest import mock

_PRELOADED = ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "numpy", "pydantic.main")
_FIXED_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "CXX")
_FREE = ("PYTHONPATH", "PYTHONUNBUFFERED")
_PR_SET_CHILD_SUBREAPER, _FIRST_SPARE_FD = 36, 900
_real_execute, _real_spawn = subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds


def _fixed(env):
    return {name: value for name, value in env.items() if name.startswith(_FIXED_AT_START) and name not in _FREE}


def _program(command):
    """Return the words after Python's own options, or None if a fork cannot stand for this command."""
    words = [] if isinstance(command, str) else list(map(os.fsdecode, command))
    if words[:1] != [sys.executable]:
        return None
    words = words[1:]
    while words[:1] == ["-u"] or words[:2] == ["-X", "faulthandler"]:
        words = words[1 if words[0] == "-u" else 2 :]
    return words if words and (words[0] in ("-m", "-c") or not words[0].startswith("-")) else None


class _Server:
    """A process's end of the connection to its own fork server."""

    def __init__(self, end):
        self._socket, self._connection = end, Connection(os.dup(end.fileno()))
        self._owner, self._fixed, self._lock = os.getpid(), _fixed(os.environ), threading.Lock()

    def can_start(self, command, env):
        return os.getpid() == self._owner and _program(command) and _fixed(env) == self._fixed

    def start(self, command, env, folder, files, new_session):
        """`files` maps the child's descriptors to ours."""
        adopt = ctypes.CDLL(None).prctl
        with self._lock:
            adopt(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
            try:
                socket.send_fds(self._socket, [b"."], list(files.values()))
                request = list(map(os.fsdecode, command)), dict(env), os.path.abspath(folder or "."), list(files)
                self._connection.send((*request, new_session, self._owner))
                return self._connection.recv()
            finally:
                adopt(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)

    def patches(self):
        @functools.wraps(_real_execute)  # a server that is itself a fork reads this one's signature
        def execute(process, *arguments):
            call = types.SimpleNamespace(**inspect.signature(_real_execute).bind(process, *arguments).arguments)
            env = os.environ if call.env is None else call.env
            if call.preexec_fn or not self.can_start(call.args, env):
                return _real_execute(process, *arguments)
            files = {
                fd: fd if ours == -1 else ours for fd, ours in enumerate((call.p2cread, call.c2pwrite, call.errwrite))
            }
            files |= {fd: fd for fd in call.pass_fds}
            process.pid = self.start(call.args, env, call.cwd, files, call.start_new_session)
            process._child_created = True
            return process._close_pipe_fds(
                call.p2cread, call.p2cwrite, call.c2pread, call.c2pwrite, call.errread, call.errwrite
            )

        def spawn(path, command, pass_fds):
            if "--multiprocessing-fork" not in command or not self.can_start(command, os.environ):
                return _real_spawn(path, command, pass_fds)
            return self.start(command, os.environ, None, {fd: fd for fd in (0, 1, 2, *pass_fds)}, False)

        return [
            mock.patch.object(subprocess.Popen, "_execute_child", execute),
            mock.patch.object(multiprocessing.util, "spawnv_passfds", spawn),
        ]


@functools.cache
def _first_server(guard):
    ours, theirs = socket.socketpair()
    env = {name: value for name, value in os.environ.items() if name not in _FREE}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__, str(theirs.fileno()), guard], env=env, pass_fds=[theirs.fileno()]
        )
    return _Server(ours), process


@contextlib.contextmanager
def forking(env):
    """Fork the Python processes that are started in this block, with this environment."""
    guard = env.get("CUDASIM_GUARD", "")
    with contextlib.ExitStack() as stack:
        for patch in () if os.environ.get("EPAUTOTUNE_TEST_NO_FORKS") else _first_server(guard)[0].patches():
            stack.enter_context(patch)
        yield


def _serve(end):
    """Fork for each request. Only a new process returns: with its request, and its end of a server of its own."""
    for fd in range(3):  # or a reader would wait for this process too
        os.dup2(null := os.open(os.devnull, os.O_RDWR), fd)
        os.close(null)
    connection = Connection(os.dup(end.fileno()))
    while fds := socket.recv_fds(end, 1, 64)[1]:
        command, env, folder, targets, new_session, parent = connection.recv()
        if between := os.fork():
            os.waitpid(between, 0)
            for fd in fds:
                os.close(fd)
            continue
        between = os.getpid()
        if os.fork():  # so that the orphan falls to the process that asked
            os._exit(0)
        if new_session:
            os.setsid()
        while os.getppid() == between:
            time.sleep(0.001)
        if os.getppid() != parent:
            os._exit(1)
        connection.send(os.getpid())
        connection.close()
        end.close()
        ours, theirs = socket.socketpair()
        if not os.fork():
            ours.close()
            for fd in fds:
                os.close(fd)
            return _serve(theirs)
        theirs.close()
        return command, env, folder, socket.socket(fileno=_place(fds, targets, ours.detach()))
    os._exit(0)


def _place(fds, targets, own):
    """Give the received descriptors the numbers that they had, and return where `own` went to make way."""
    for spare, fd in enumerate([own, *fds], _FIRST_SPARE_FD):
        os.dup2(fd, spare, inheritable=False)
        os.close(fd)
    for spare, target in enumerate(targets, _FIRST_SPARE_FD + 1):
        os.dup2(spare, target)
        os.close(spare)
    return _FIRST_SPARE_FD


def _run(command, env, folder, end):
    """Do what Python does between its start and the program's first line, and run the program."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for patch in _Server(end).patches():
        patch.start()
    unbuffered = bool(env.get("PYTHONUNBUFFERED")) or command[1] == "-u"
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=unbuffered, line_buffering=unbuffered or stream is sys.stderr)
    first, *rest = _program(command)
    sys.orig_argv, sys.argv = command, [first, *rest[first in ("-m", "-c") :]]
    sys.path[:0] = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    importlib.invalidate_caches()
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.path.insert(0, {"-m": folder, "-c": ""}.get(first, os.path.dirname(os.path.realpath(first))))
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(rest[0], vars(main))
    else:
        main.__file__ = first
        with io.open_code(first) as script:
            code = compile(script.read(), first, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    del sys.path[0]
    sys.modules["forks"] = sys.modules["__main__"]
    if sys.argv[2]:  # torch looks for CUDA's hooks only once
        ctypes.CDLL(sys.argv[2])
    for name in _PRELOADED:
        importlib.import_module(name)
    for name in ("pynvml", "sitecustomize"):  # tests bring their own
        sys.modules.pop(name, None)
    gc.freeze()  # or every full collection would walk, and so copy, all of torch
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
