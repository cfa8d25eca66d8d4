"""`epautotune verify`: compares the loss and every gradient with plainer ways of computing them."""

import argparse
import functools

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import on_ranks
from epautotune.cluster.launch import Job
from epautotune.config.schema import Config
from epautotune.errors import InputError, RunError

_LARGEST_SCALE = 2**64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("--layers", type=positive, default=2, help="the most layers to build (default: 2)")
    parser.add_argument("--loss-scale", type=positive, default=2**16, help="compare at this too (default: 65536)")


def run(args: argparse.Namespace) -> int:
    if args.loss_scale > _LARGEST_SCALE:
        raise InputError(f"--loss-scale {args.loss_scale} would overflow a correct model too. Use at most 2^64.")
    return on_ranks(args, functools.partial(_verify, args))


def _verify(args: argparse.Namespace, config: Config, job: Job) -> int:
    from epautotune.cluster.channel import open_channel
    from epautotune.hook import start
    from epautotune.training.decoder import parameter_dtype
    from epautotune.training.inputs import Text, check_fits, explaining_exhaustion, trainable
    from epautotune.training.verify import verify

    with open_channel() as channel:  # a file that only one rank misses stops them all
        config = trainable(config)
        model = config.model.model_copy(update={"n_layers": min(args.layers, config.model.n_layers)})
        shallow = config.model_copy(update={"model": model})
        # The reference holds every expert and its gradient on every rank.
        check_fits(shallow, job.device, 2 * parameter_dtype(config, job.device).itemsize)
        tokens = Text(config).batch(1, job.rank, job.world_size)
        channel.barrier()
    start(config, compares=True)
    with explaining_exhaustion():
        for check in verify(shallow, tokens.to(job.device), args.loss_scale):
            if job.rank == 0:
                print(f"{'DIFFERS' if check.failure else 'ok':<9}{check}", flush=True)
            if check.failure:
                raise RunError(str(check))
    if job.rank == 0 and not config.compile.enable:
        print("skipped  compiled against eager: [compile] enable is off")
    return 0
