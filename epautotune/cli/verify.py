"""`epautotune verify`: compares the loss and every gradient with plainer ways of computing them."""

import argparse
import functools
from typing import TYPE_CHECKING

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import on_ranks
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError
from epautotune.training.settings import trainable

if TYPE_CHECKING:
    from epautotune.cluster.job import Job
    from epautotune.training.verify import Check

_LARGEST_SCALE = 2**64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--layers", type=positive, default=2, help="the most layers to build (default: 2)")
    parser.add_argument(
        "--loss-scale", type=positive, default=2**16, help="the second scale to compare at (default: 65536)"
    )


def run(args: argparse.Namespace) -> int:
    if args.loss_scale > _LARGEST_SCALE:
        raise InputError(f"--loss-scale {args.loss_scale} would overflow a correct model too. Use at most 2^64.")
    return on_ranks(args, functools.partial(_verify, args))


def _verify(args: argparse.Namespace, config: Config, job: "Job") -> int:
    from epautotune.cluster.channel import open_channel
    from epautotune.hook import start
    from epautotune.training.memory import check_verify_fits, explaining_exhaustion
    from epautotune.training.text import Text
    from epautotune.training.verify import verify
    from epautotune.training.wrapping import check_compile

    with open_channel() as channel:  # a file that only one rank misses stops them all
        config = trainable(config)
        check_compile(config)
        model = config.model.model_copy(update={"n_layers": min(args.layers, config.model.n_layers)})
        shallow = config.model_copy(update={"model": model})
        check_verify_fits(shallow, job.device)
        tokens = Text(config).batch(1, job.rank, job.world_size)
        channel.barrier()
    start(config, compares=True)
    with explaining_exhaustion():
        for check in verify(shallow, tokens.to(job.device), args.loss_scale):
            if job.rank == 0:
                print(_line(check), flush=True)
            if check.failure:
                raise RunError(_finding(check))
    if job.rank == 0 and not config.compile.enable:
        print("skipped  compiled against eager: [compile] enable is off")
    return 0


def _line(check: "Check") -> str:
    if check.failure:
        return f"DIFFERS  {_finding(check)}"
    worst = max(check.differences, key=lambda difference: difference.error / difference.bound)
    found = f"largest error {worst.error:.2g} in {worst.name} (the bound is {worst.bound:g})"
    return f"ok       {check.switch}, loss scale {check.loss_scale:g}: {found if worst.error else 'identical'}"


def _finding(check: "Check") -> str:
    forward = " The loss differs too, so the cause lies in the forward pass." if check.differences[-1].too_large else ""
    return f"{check.switch}, loss scale {check.loss_scale:g}: {check.failure}.{forward} {check.advice}"
