"""One rank of one start: `setup()` as a trainer calls it, with its outcome left in a file."""

import itertools
import json
import os
import signal
import subprocess
import sys
import traceback
import types
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from benchmarks.stress.plot import RANKS, SILENCE_S, FlakyStart
from benchmarks.stress.processes import CHILD, Forked, Spawner, descendants
from epautotune import RunError, setup, shutdown
from epautotune.cluster import channel
from epautotune.workers import pool


class Start(NamedTuple):
    folder: Path
    config: dict[str, Any]
    port: int  # of the agents' store
    restart_counts: tuple[int, ...]
    env: dict[str, str]
    child_env: dict[str, str]
    flaky: FlakyStart | None


def run(start: Start, rank: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    with (start.folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(start.env, TORCHELASTIC_RESTART_COUNT=str(start.restart_counts[rank]))
    channel.SILENCE_S = SILENCE_S
    _fork_children(start, rank)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", start.port), rank=rank, world_size=RANKS)
    outcome: dict[str, Any]
    try:
        outcome = {"result": json.loads(setup(start.config, dist.group.WORLD).to_json())}
    except RunError as error:
        traceback.print_exc()
        outcome = {"error": str(error)}
    outcome["children"] = len(descendants([os.getpid()], CHILD))
    shutdown()
    (start.folder / f"{rank}.json").write_text(json.dumps(outcome))


def _fork_children(start: Start, rank: int) -> None:
    spawner, numbers = Spawner(), itertools.count()

    def popen(command: list[str], env: dict[str, str], **options: Any) -> Forked:
        if start.flaky and (rank, next(numbers)) == (start.flaky.rank, start.flaky.number):
            (start.folder / "flaked").touch()
            if start.flaky.refused:
                raise BlockingIOError("Resource temporarily unavailable")
            command = [*command[:-2], "raise ImportError('a stale file handle')", command[-1]]
        return spawner.start(command, env | start.child_env, **options)

    pool.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": popen})  # type: ignore[assignment]
