"""`epautotune bench`: the winners against the baseline, the default and plain all-to-all, over token counts."""

import argparse
import functools
import math
import os
import tempfile
from pathlib import Path

from rich.console import Console

from epautotune.cli.options import add_config, add_nproc, positive
from epautotune.cli.ranks import check_outputs, on_ranks
from epautotune.cluster.launch import Job, find_rank_environment
from epautotune.config.load import load_config
from epautotune.config.schema import Config
from epautotune.errors import EpautotuneError, InputError, RunError
from epautotune.files import write_atomically
from epautotune.log import logger
from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.page import figures_of, render_page
from epautotune.reports.terminal import print_report
from epautotune.results.benchmark import DRIFT, Benchmark
from epautotune.results.format import FORMAT, Result, load_result
from epautotune.space.target import MAX_TOKENS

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
    add_config(parser, optional=True)
    add_nproc(parser)
    parser.add_argument("-o", "--output", default="bench.json", metavar="BENCH.json", help="default: %(default)s")
    parser.add_argument("--html", metavar="OUT", help="also write the report as one self-contained page")
    parser.add_argument("--result", type=Path, metavar="RESULT.json", help="time these winners, and do not tune")
    tokens = "token counts beside the config's (default: from a sixteenth of it to twice it)"
    parser.add_argument("--tokens", type=_token_list, default=[], metavar="N,N,...", help=tokens)
    rounds = f"timed rounds (default: autotune_repeat, and at least {MIN_ROUNDS})"
    parser.add_argument("--rounds", type=positive, help=rounds)
    parser.add_argument("--no-layer", dest="layer", action="store_false", help="time the calls, not the whole layer")
    parser.add_argument(
        "--fail-below",
        type=_gain,
        metavar="GAIN",
        help="exit with 1 below this gain over the baseline, as 0.05 or 5%%. A winner of the steps fails only if its "
        f"transfers exceed its own recorded time by this much, and by at least {DRIFT:.0%}%",
    )
    parser.set_defaults(knows_model=True)


def run(args: argparse.Namespace) -> int:
    files = [os.path.realpath(path) for path in (args.output, args.html, args.result, args.config) if path is not None]
    if len(set(files)) < len(files):
        raise InputError("CONFIG, -o, --html and --result must be different files, or one would be overwritten.")
    if args.config is None and args.result is None:
        raise InputError("bench needs a CONFIG, or a --result that states its shape.")
    args.config = {} if args.config is None else args.config
    with tempfile.TemporaryDirectory() as scratch:
        try:
            args.overrides = [*_from_result(args, Path(scratch, "baseline.json")), *args.overrides]
        except InputError as error:
            if find_rank_environment() is None:
                raise
            logger.warning("%s", error)  # the ranks must meet all the same, so that a failure stops them all
        return on_ranks(args, functools.partial(bench_on_rank, args))


def _from_result(args: argparse.Namespace, baseline_path: Path) -> list[str]:
    """Return overrides that repeat the result's job, if CONFIG has no shape or the job's steps chose the winner."""
    try:
        config = load_config(args.config, args.overrides)
    except InputError:
        any_shape = ["model.dim=1", "model.num_experts=1048576", "model.top_k=1"]
        config, args.knows_model = load_config(args.config, [*any_shape, *args.overrides]), False
    path = args.result or config.deepep.result
    if not path or (args.knows_model and not os.path.isfile(path)):  # only the lead needs the file then
        return []
    result = load_result(path)
    if not (work := result.workload) or (args.knows_model and not result.chosen_in_steps):
        return []
    keys: dict[str, object] = {"num_tokens": work.num_tokens, "fp8": work.fp8, "mode": work.mode}
    if (own := result.reference) and not (config.deepep.baseline or config.deepep.num_sms):
        Result(format=FORMAT, backend=result.backend, dispatch=own.dispatch, combine=own.combine).save(baseline_path)
        keys["baseline"] = baseline_path
    tables = {"deepep": keys}
    if not args.knows_model:
        model = ("num_experts", "top_k", "num_expert_groups", "num_limited_groups")
        tables = {
            "deepep": keys | result.tuned_options | {"backend": result.backend},
            "model": {key: getattr(work, key) for key in model} | {"dim": work.hidden},
            "training": {"mixed_precision_param": work.dtype},
            "parallelism": {"expert_parallel_degree": work.num_ranks},
        }
    return [f"{table}.{key}={value}" for table, values in tables.items() for key, value in values.items()]


def bench_on_rank(args: argparse.Namespace, config: Config, job: Job) -> int:
    from epautotune.bench import runner
    from epautotune.doctor.node import read_devices
    from epautotune.workers.worker import failure_of

    check_outputs(args.output, args.html)
    rounds = args.rounds or max(config.deepep.autotune_repeat, MIN_ROUNDS)
    config = config.with_deepep(autotune=True, result=args.result or config.deepep.result)
    try:
        benchmark = runner.benchmark(config, args.tokens, rounds, args.layer and args.knows_model)
    except EpautotuneError:
        raise
    except (RuntimeError, MemoryError, AssertionError) as error:  # a trap, a timeout or a lost peer is no bug to trace
        raise RunError(f"the benchmark failed on rank {job.rank} ({failure_of(error).cause}). {_REMEDY}") from None
    if benchmark is None:
        return 0
    links = read_devices().links() if job.device.type == "cuda" else None
    estimate = benchmark.estimate if args.knows_model else None  # a result does not know the layers
    _deliver(benchmark.model_copy(update={"links": links, "estimate": estimate}), args.output, args.html)
    if args.fail_below is not None and (shortfall := benchmark.shortfall(args.fail_below)):
        logger.error("--fail-below %g%%: %s", 100 * args.fail_below, shortfall)
        return 1
    return 0


def _deliver(benchmark: Benchmark, path: str, page_path: str | None) -> None:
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
