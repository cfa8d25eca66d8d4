"""`epautotune train`: the start-up hook, then a small decoder."""

import argparse
import contextlib
import functools
import json
import math
import re
from pathlib import Path

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import on_ranks
from epautotune.cluster.launch import Job
from epautotune.cluster.placement import group_size
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import check_writable, writing
from epautotune.results.summary import step_verdict

_TRAINED_BYTES = 16  # FP32 weight, gradient and Adam's two moments
_LINE = "step {:4d}  loss {:7.4f}  grad_norm {:7.4f}  {:8.1f} ms"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--metrics", type=Path, metavar="FILE", help="write a JSON line for each step")
    parser.add_argument("--record-routing", type=Path, metavar="FILE", help="save the routing, to tune on it")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="resume from this folder, and save to it")
    parser.add_argument("--checkpoint-every", type=positive, metavar="N", help="save every N steps, not only the last")


def run(args: argparse.Namespace) -> int:
    if args.checkpoint_every and not args.checkpoint:
        raise InputError("--checkpoint-every has no folder to save to. Add --checkpoint DIR.")
    return on_ranks(args, functools.partial(_train, args))


def _train(args: argparse.Namespace, config: Config, job: Job) -> int:
    from epautotune.cluster.channel import open_channel
    from epautotune.hook import setup
    from epautotune.recording import record_routing
    from epautotune.state import STATE
    from epautotune.training import inputs, loop

    leads, folder = job.rank == 0, args.checkpoint
    with open_channel() as channel:  # a file that only one rank misses stops them all
        config = inputs.trainable(config)
        # Experts are split by both kinds of parallelism.
        shards = math.lcm(group_size(config, job.world_size), inputs.shard_degree(config, job.world_size))
        inputs.check_fits(config, job.device, _TRAINED_BYTES / shards)
        text = inputs.Text(config)
        for path in filter(None, (args.metrics, args.record_routing) if leads else ()):
            check_writable(path)
        channel.barrier()
    with contextlib.ExitStack() as stack:
        saved = folder and stack.enter_context(loop.open_saves(folder, args.checkpoint_every, config, text))
        last = saved.last if saved else 0
        done, found = last >= config.training.steps, f"{folder} is at step {last}"
        if last and leads:
            print(f"{found}. To go on, raise [training] steps." if done else f"resuming: {found}", flush=True)
        if done:
            return 0
        setup(config)
        stack.enter_context(inputs.explaining_exhaustion())
        if args.record_routing:
            stack.enter_context(record_routing(args.record_routing))
        for step in loop.train(config, text, job.device, saved):
            if leads:
                print(_LINE.format(*step), flush=True)
            if leads and args.metrics:
                _log(args.metrics, step._asdict(), first=step.step == last + 1)
    STATE.end_steps()
    if leads and STATE.layer and (result := STATE.layer.result) and result.steps:
        found = step_verdict(result) or "The comparison of steps is not over: train for more steps."
        print(f"ended on {result.pair}. {found}", flush=True)
    return 0


def _log(path: Path, record: dict[str, float], first: bool) -> None:
    """Line by line, so that the file can be followed and outlives a crash."""
    with writing(path, RunError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if first and path.is_file():  # a resumed run keeps the steps that it does not take again
            lines = re.finditer(rb'^\{"step": (\d+),.*\n', path.read_bytes(), re.MULTILINE)
            path.write_bytes(b"".join(line[0] for line in lines if int(line[1]) < record["step"]))
        with path.open("a") as file:
            file.write(json.dumps(record) + "\n")
