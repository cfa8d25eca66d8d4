"""Ranks forked from a process that has imported the framework, which would take each of them many seconds."""

import multiprocessing
import multiprocessing.connection
import os
import sys

from tests.support.ranks import free_port


def _as_rank(function, rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank % 8))
    os.environ.update(LOCAL_WORLD_SIZE=str(min(size, 8)), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    function()


def fork_ranks(function):
    """Runs `function` on TEST_RANKS ranks, with torchrun's variables, and exits as the first to fail does."""
    size, port, context = int(os.environ["TEST_RANKS"]), free_port(), multiprocessing.get_context("fork")
    running = [context.Process(target=_as_rank, args=(function, rank, size, port)) for rank in range(size)]
    for process in running:
        process.start()
    try:
        while running:
            multiprocessing.connection.wait([process.sentinel for process in running])
            for process in [process for process in running if not process.is_alive()]:
                running.remove(process)
                if process.exitcode:
                    sys.exit(process.exitcode)
    finally:
        for process in running:
            process.kill()
