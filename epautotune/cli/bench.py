"""`epautotune bench`: the winners against the baseline, the default and plain all-to-all, over token counts."""

import argparse
import functools
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import check_outputs, on_ranks
from epautotune.config.schema import Config
from epautotune.errors import EpautotuneError, InputError, RunError
from epautotune.files import write_atomically
from epautotune.log import logger
from epautotune.space.target import MAX_TOKENS

if TYPE_CHECKING:
    from epautotune.cluster.job import Job
    from epautotune.results.benchmark import Benchmark

MIN_ROUNDS = 5  # with fewer, the interval of a gain says next to nothing
_REMEDY = "Run `epautotune doctor CONFIG` on the same nodes. If memory ran out, try --no-layer or smaller --tokens."


def _token_list(text: str) -> list[int]:
    counts = [positive(part.strip()) for part in text.split(",")]
    if max(counts) > MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"{max(counts)} is more than the limit of {MAX_TOKENS} tokens a rank")
    return counts


def _gain(text: str) -> float:
    number = text.strip().removesuffix("%")
    percent = number != text.strip()
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        share = math.nan
    if not percent and 1 <= abs(share) < 100:
        raise argparse.ArgumentTypeError(f"{share:g} is ambiguous. Write {share:g}% or {share / 100:g}")
    if not -1 < share < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a gain below 100%. Write it as 0.05 or 5%")
    return share


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_nproc(parser)
    parser.add_argument("-o", "--output", default="bench.json", metavar="BENCH.json", help="default: %(default)s")
    parser.add_argument("--html", metavar="OUT", help="also write the report as one self-contained page")
    parser.add_argument("--result", type=Path, metavar="RESULT.json", help="time these winners, and do not tune")
    parser.add_argument(
        "--tokens",
        type=_token_list,
        default=[],
        metavar="N,N,...",
        help="token counts beside the config's (default: from a sixteenth of it to twice it)",
    )
    parser.add_argument(
        "--rounds", type=positive, help=f"timed rounds (default: autotune_repeat, and at least {MIN_ROUNDS})"
    )
    parser.add_argument("--no-layer", dest="layer", action="store_false", help="time the calls, not the whole layer")
    parser.add_argument(
        "--fail-below", type=_gain, metavar="GAIN", help="exit with 1 below this gain over the baseline, as 0.05 or 5%%"
    )


def run(args: argparse.Namespace) -> int:
    files = [os.path.realpath(path) for path in (args.output, args.html, args.result, args.config) if path is not None]
    if len(set(files)) < len(files):
        raise InputError("CONFIG, -o, --html and --result must be different files, or one would be overwritten.")
    return on_ranks(args, functools.partial(bench_on_rank, args))


def bench_on_rank(args: argparse.Namespace, config: Config, job: "Job") -> int:
    from epautotune.bench import runner
    from epautotune.doctor.devices import read_devices
    from epautotune.workers.worker import failure_of

    check_outputs(args.output, args.html)
    rounds = args.rounds or max(config.deepep.autotune_repeat, MIN_ROUNDS)
    config = config.with_deepep(autotune=True, result=args.result or config.deepep.result)
    try:
        benchmark = runner.benchmark(config, args.tokens, rounds, args.layer)
    except EpautotuneError:
        raise
    except (RuntimeError, MemoryError, AssertionError) as error:  # a trap, a timeout or a lost peer is no bug to trace
        raise RunError(f"the benchmark failed on rank {job.rank} ({failure_of(error).cause}). {_REMEDY}") from None
    if benchmark is None:
        return 0
    links = read_devices().links() if job.device.type == "cuda" else None
    _deliver(benchmark.model_copy(update={"links": links}), args.output, args.html)
    assert benchmark.gain is not None
    if args.fail_below is not None and benchmark.gain.value < args.fail_below:
        gain, least = 100 * benchmark.gain.value, 100 * args.fail_below
        logger.error("the gain over the baseline is %.2f%%, and --fail-below asks for %g%%", gain, least)
        return 1
    return 0


def _deliver(benchmark: "Benchmark", path: str, page_path: str | None) -> None:
    from rich.console import Console

    from epautotune.reports.benchmark import describe_benchmark
    from epautotune.reports.figures import figures_of
    from epautotune.reports.page import render_page
    from epautotune.reports.terminal import print_report

    report = describe_benchmark(benchmark)
    contents = {path: benchmark.to_json()}
    if page_path is not None:
        contents[page_path] = render_page(report, figures_of(benchmark))
    for file, content in contents.items():
        try:
            write_atomically(file, content)
        except OSError as error:
            print(contents[path])
            raise RunError(f"{file}: cannot be written ({error.strerror}), so the figures are on stdout.") from None
        logger.info("wrote %s", file)
    print_report(report, Console())
