"""Ranks that stay up between tests, since starting one costs seconds."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback
from datetime import timedelta

from tests.support.deep_ep_env import LOOPBACK
from tests.support.forks import forking


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, size, port, env, pipe):
    os.environ.update(env, LOCAL_RANK=str(rank))
    import sys

    sys.path[:0] = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    timeout = timedelta(seconds=float(env.get("TEST_GROUP_TIMEOUT_S", 120)))
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, timedelta(seconds=240))
    backend = env.get("TEST_GROUP_BACKEND", "gloo")
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            module, name, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, getattr(importlib.import_module(module), name)(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """`run(function, *args)` calls a test module's function on every rank, and returns the values by rank.

    Return plain Python or numpy values. After a failure the ranks are stopped, and the next call starts new ones.
    """

    def __init__(self, size, env=None):
        self.size, self.env = size, {**LOOPBACK, **(env or {})}
        self._processes, self._pipes = [], []

    def _start(self):
        context, port = multiprocessing.get_context("spawn"), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, self.env, theirs), daemon=True)
            with forking(self.env):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, *args, timeout_s=240, **kwargs):
        if not self._processes:
            self._start()
        values, deadline = {}, time.monotonic() + timeout_s
        try:
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, args, kwargs))
            while waiting := [pipe for pipe in self._pipes if pipe not in values]:
                ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    passed, values[pipe] = pipe.recv()
                    assert passed, f"rank {self._pipes.index(pipe)} failed:\n{values[pipe]}"
        except BaseException:
            self.stop()
            raise
        return [values[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []
