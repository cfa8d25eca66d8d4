"""`epautotune tune`."""

import argparse
import os
from typing import TYPE_CHECKING

from epautotune.cli.options import add_config, add_nproc
from epautotune.cli.ranks import check_outputs, on_ranks
from epautotune.config.schema import Config, is_disabled
from epautotune.errors import InputError, RunError

if TYPE_CHECKING:
    from epautotune.cluster.job import Job
    from epautotune.results.format import Result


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

    def body(config: Config, job: "Job") -> int:
        from epautotune.hook import tune

        check_outputs(args.output)
        config = config.with_deepep(autotune=True, result=None)
        result = tune(config, job.device, args.force)
        if job.rank == 0:
            _deliver(result, args.output)
        return 0

    return on_ranks(args, body, use_gpu=False)


def _deliver(result: "Result", path: str) -> None:
    from rich.console import Console

    from epautotune.reports.result import describe_result
    from epautotune.reports.terminal import print_report

    try:
        result.save(path)
    except OSError as error:
        print(result.to_json())
        raise RunError(f"{path}: cannot be written ({error.strerror}), so the result is on stdout.") from None
    print_report(describe_result(result, path), Console())
