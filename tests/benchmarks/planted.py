"""Runs the stress benchmark on a `setup()` that misbehaves, and prints each run's exit code and table as JSON."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from benchmarks.stress import __main__ as stress
from benchmarks.stress import plot, processes, rank, run

_run_rank = rank.run


class QuietPlot(plot.Plot):
    """Plants nothing of its own, and has no limit that a busy host could reach."""

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.event, self.flaky, self.passing, self.broken, self.winner_breaks = None, None, [], {}, False
        self.ms = dict.fromkeys(self.ms, 0)
        self.config["deepep"].update(trial_timeout_s=60, startup_timeout_s=60)
        self.config["deepep"]["search"].update(dispatch_nvl_chunk=[8], combine_nvl_chunk=[8])


def worker_left_running(result, cache):
    """It outlives `setup()` but not its rank, so only the rank's own count can see it."""
    sleeper = cache.parent / processes.CHILD  # a process is named after the path that it was started by
    sleeper.symlink_to("/bin/sh")
    process = subprocess.Popen([sleeper, "-c", "echo; read line"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def compiler_left_running(result, cache):
    """It outlives the job, and has not the name of a worker."""
    process = subprocess.Popen(["sleep", "100"], start_new_session=True, stdout=subprocess.DEVNULL)
    (cache.parent / "orphan.pid").write_text(str(process.pid))


def other_settings(result, cache):
    result["dispatch"]["num_sms"] += 2


def half_an_entry(result, cache):
    (entry,) = cache.glob("entries/*.json")
    os.truncate(entry, entry.stat().st_size // 2)


def run_rank(faults, start, index):
    """Let the faults strike the last rank, at the end of the first start's `setup()`."""
    setup, cache, kept = rank.setup, Path(start.config["deepep"]["cache_dir"]), []

    def faulty_setup(*arguments):
        result = json.loads(setup(*arguments).to_json())
        dist.barrier()  # the lead has written the cache
        if index == plot.RANKS - 1 and not (struck := cache.parent / "struck").exists():
            struck.touch()
            kept.extend(fault(result, cache) for fault in faults)
        return mock.Mock(to_json=lambda: json.dumps(result))

    rank.setup = faulty_setup
    _run_rank(start, index)


def play(*faults):
    with (
        mock.patch.object(rank, "run", functools.partial(run_rank, faults)),
        mock.patch.multiple(run, Plot=QuietPlot, _ORPHAN_S=3),
        mock.patch.object(sys, "argv", ["stress", "--runs", "1"]),
        contextlib.redirect_stdout(io.StringIO()) as table,
    ):
        code = stress.main()
    rows = (line.split(maxsplit=1) for line in table.getvalue().splitlines())
    return code, {name: int(count) for count, name in rows if name in run.NEVER and int(count)}


if __name__ == "__main__":
    faulty = play(worker_left_running, compiler_left_running, other_settings, half_an_entry)
    print(json.dumps({"sound": play(), "faulty": faulty}))
