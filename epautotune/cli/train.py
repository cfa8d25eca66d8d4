"""`epautotune train`: the start-up hook, then a small decoder."""

import argparse
import contextlib
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING

from epautotune.cli.options import add_config, add_nproc
from epautotune.cli.ranks import on_ranks
from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.files import check_writable
from epautotune.results.steps import describe
from epautotune.training.settings import trainable

if TYPE_CHECKING:
    from epautotune.cluster.job import Job
    from epautotune.steps.stepper import Stepper


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--metrics", type=Path, metavar="FILE", help="write a JSON line for each step")
    parser.add_argument(
        "--record-routing", type=Path, metavar="FILE", help="save the routing, for [deepep.search] routing"
    )


def run(args: argparse.Namespace) -> int:
    return on_ranks(args, functools.partial(_train, args))


def _train(args: argparse.Namespace, config: Config, job: "Job") -> int:
    from epautotune.cluster.channel import open_channel
    from epautotune.hook import setup
    from epautotune.recording import record_routing
    from epautotune.state import STATE
    from epautotune.training.loop import train
    from epautotune.training.memory import check_train_fits, explaining_exhaustion
    from epautotune.training.text import Text
    from epautotune.training.wrapping import check_compile

    leads = job.rank == 0
    with open_channel() as channel:  # a file that only one rank misses stops them all
        config = trainable(config)
        check_train_fits(config, job.device, job.world_size)
        check_compile(config)
        text = Text(config)
        for path in (args.metrics, args.record_routing):
            if path and leads:
                check_writable(path)
        channel.barrier()
    setup(config)
    recording = record_routing(args.record_routing) if args.record_routing else contextlib.nullcontext()
    with explaining_exhaustion(), recording:
        for step in train(config, text, job.device):
            if not leads:
                continue
            line = (
                f"step {step.step:4d}  loss {step.loss:7.4f}  grad_norm {step.grad_norm:7.4f}  {step.step_ms:8.1f} ms"
            )
            print(line, flush=True)
            if args.metrics:
                _log(args.metrics, step._asdict(), first=step.step == 1)
    if leads and STATE.stepper:
        STATE.stepper.close()
        print(_ending(STATE.stepper), flush=True)
    return 0


def _ending(stepper: "Stepper") -> str:
    steps = stepper.result.steps
    found = describe(steps) if steps else "The comparison of steps is not over: train again, or for more steps."
    return f"ended on {stepper.pair}. {found}"


def _log(path: Path, record: dict[str, float], first: bool) -> None:
    """Line by line, so that the file can be followed and outlives a crash."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if first else "a") as file:
            file.write(json.dumps(record) + "\n")
    except OSError as error:
        raise RunError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
