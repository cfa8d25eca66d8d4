"""epautotune report"""

import argparse
import os

from rich.console import Console

from epautotune.errors import InputError, RunError
from epautotune.files import check_writable, write_atomically
from epautotune.log import logger
from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.figures import benchmark_figures, result_figures
from epautotune.reports.page import render_page
from epautotune.reports.result import describe_result
from epautotune.reports.terminal import print_report
from epautotune.results.benchmark import Benchmark
from epautotune.results.format import Result, parse_record, read_document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file written by `tune` or `bench`")
    parser.add_argument("--html", metavar="OUT", help="also write one self-contained page with charts")


def run(args: argparse.Namespace) -> int:
    document = read_document(args.file)
    if args.html is not None:
        check_writable(args.html)
        if os.path.exists(args.html) and os.path.samefile(args.html, args.file):
            raise InputError(f"{args.html}: is the file to report on. Give --html another name.")
    if document.get("kind") == "benchmark":
        benchmark = parse_record(Benchmark, document, args.file)
        report, figures = describe_benchmark(benchmark), benchmark_figures(benchmark)
    else:
        result = parse_record(Result, document, args.file)
        report, figures = describe_result(result, args.file), result_figures(result)
    if args.html is not None:
        try:
            write_atomically(args.html, render_page(report, figures))
        except OSError as error:
            raise RunError(f"{args.html}: cannot be written ({error.strerror}). Choose another path.") from None
        logger.info("wrote %s", args.html)
    print_report(report, Console())
    return 0
