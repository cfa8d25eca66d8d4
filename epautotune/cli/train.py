"""`epautotune train`: the start-up hook, then a small decoder."""

import argparse
import contextlib
import functools
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import on_ranks
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.files import check_writable
from epautotune.results.summary import step_verdict
from epautotune.training.settings import trainable

if TYPE_CHECKING:
    from epautotune.cluster.job import Job
    from epautotune.training.saves import Saves
    from epautotune.training.text import Text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--metrics", type=Path, metavar="FILE", help="write a JSON line for each step")
    parser.add_argument(
        "--record-routing", type=Path, metavar="FILE", help="save the routing, for [deepep.search] routing"
    )
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="resume from this folder, and save to it")
    parser.add_argument("--checkpoint-every", type=positive, metavar="N", help="save every N steps, not only the last")


def run(args: argparse.Namespace) -> int:
    if args.checkpoint_every and not args.checkpoint:
        raise InputError("--checkpoint-every has no folder to save to. Add --checkpoint DIR.")
    return on_ranks(args, functools.partial(_train, args))


def _train(args: argparse.Namespace, config: Config, job: "Job") -> int:
    from epautotune.cluster.channel import open_channel
    from epautotune.training.memory import check_train_fits
    from epautotune.training.text import Text
    from epautotune.training.wrapping import check_compile

    with open_channel() as channel:  # a file that only one rank misses stops them all
        config = trainable(config)
        check_train_fits(config, job.device, job.world_size)
        check_compile(config)
        text = Text(config)
        for path in (args.metrics, args.record_routing):
            if path and job.rank == 0:
                check_writable(path)
        channel.barrier()
    if not args.checkpoint:
        return _take_steps(args, config, job, text, None)
    from epautotune.training.saves import open_saves  # slow to import

    with open_saves(args.checkpoint, args.checkpoint_every, config, text) as saves:
        done = saves.last >= config.training.steps
        if saves.last and job.rank == 0:
            found = f"{args.checkpoint} is at step {saves.last}"
            print(f"{found}. To go on, raise [training] steps." if done else f"resuming: {found}", flush=True)
        return 0 if done else _take_steps(args, config, job, text, saves)


def _take_steps(args: argparse.Namespace, config: Config, job: "Job", text: "Text", saves: "Saves | None") -> int:
    from epautotune.hook import setup
    from epautotune.recording import record_routing
    from epautotune.state import STATE
    from epautotune.training.loop import train
    from epautotune.training.memory import explaining_exhaustion

    leads, first_step = job.rank == 0, (saves.last if saves else 0) + 1
    setup(config)
    recording = record_routing(args.record_routing) if args.record_routing else contextlib.nullcontext()
    with explaining_exhaustion(), recording:
        for step in train(config, text, job.device, saves):
            if not leads:
                continue
            line = (
                f"step {step.step:4d}  loss {step.loss:7.4f}  grad_norm {step.grad_norm:7.4f}  {step.step_ms:8.1f} ms"
            )
            print(line, flush=True)
            if args.metrics:
                _log(args.metrics, step._asdict(), first=step.step == first_step)
    STATE.end_steps()
    if leads and STATE.layer and (result := STATE.layer.result) and result.steps:
        found = step_verdict(result) or "The comparison of steps is not over: train for more steps."
        print(f"ended on {result.pair}. {found}", flush=True)
    return 0


def _log(path: Path, record: dict[str, float], first: bool) -> None:
    """Line by line, so that the file can be followed and outlives a crash."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if first and path.is_file():  # a resumed run keeps the steps that it does not take again
            lines = re.finditer(rb'^\{"step": (\d+),.*\n', path.read_bytes(), re.MULTILINE)
            path.write_bytes(b"".join(line[0] for line in lines if int(line[1]) < record["step"]))
        with path.open("a") as file:
            file.write(json.dumps(record) + "\n")
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
