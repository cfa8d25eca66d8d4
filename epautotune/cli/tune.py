"""`epautotune tune`."""

import argparse
import functools
import os

from epautotune.cli.options import add_config, add_nproc
from epautotune.cli.ranks import check_outputs, on_ranks
from epautotune.cluster.launch import Job
from epautotune.config.schema import Config, is_disabled
from epautotune.errors import InputError, RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("-o", "--output", default="tuned.json", metavar="RESULT.json", help="default: %(default)s")
    parser.add_argument("--force", action="store_true", help="measure again, whatever the cache holds")


def run(args: argparse.Namespace) -> int:
    if os.path.realpath(args.output) == os.path.realpath(args.config):
        raise InputError(f"-o {args.output} would overwrite the config. Name another file.")
    if is_disabled():
        raise InputError("EPAUTOTUNE_DISABLE is set, which forbids tuning. Unset it for this command.")
    return on_ranks(args, functools.partial(_tune, args), use_gpu=False)


def _tune(args: argparse.Namespace, config: Config, job: Job) -> int:
    from rich.console import Console

    from epautotune.hook import tune
    from epautotune.reports.result import describe_result
    from epautotune.reports.terminal import print_report

    check_outputs(path := args.output)
    result = tune(config.with_deepep(autotune=True, result=None), job.device, args.force)
    if job.rank == 0:
        try:
            result.save(path)
        except OSError as error:
            print(result.to_json())
            raise RunError(f"{path}: cannot be written ({error.strerror}), so the result is on stdout.") from None
        print_report(describe_result(result, path), Console())
    return 0
