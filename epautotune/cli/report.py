"""epautotune report"""

import argparse
import json
import os
from typing import Any

from rich.console import Console

from epautotune.compare.record import Launches, describe_launches, launch_figures
from epautotune.errors import InputError, RunError
from epautotune.files import check_writable, write_atomically, writing
from epautotune.log import logger
from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.comparison import compare, describe_comparison, file_fields
from epautotune.reports.page import Sections, comparison_figures, figures_of, render_page
from epautotune.reports.report import Report
from epautotune.reports.result import describe_result
from epautotune.reports.terminal import print_report
from epautotune.results.benchmark import Benchmark
from epautotune.results.format import Result, parse_record, read_given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file of `tune`, `bench` or `compare`, or SGLang's JSON")
    parser.add_argument("other", metavar="FILE", nargs="?", help="a second one, to compare with the first")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", help="also write one self-contained page with charts")


def run(args: argparse.Namespace) -> int:
    paths = [path for path in (args.file, args.other) if path is not None]
    documents = [read_given(path) for path in paths]
    if args.html is not None:
        check_writable(args.html)
        if os.path.exists(args.html) and any(os.path.samefile(args.html, path) for path in paths):
            raise InputError(f"{args.html}: is the file to report on. Give --html another name.")
    if any(document.get("kind") == "launches" for document in documents):
        if args.other is not None:
            raise InputError("a file of `compare` cannot be set beside another. Report on each alone.")
        launches = parse_record(Launches, documents[0], args.file)
        return _show(args, describe_launches(launches), launch_figures(launches), launches.model_dump())
    kinds = [Benchmark if document.get("kind") == "benchmark" else Result for document in documents]
    records: list[Any] = list(map(parse_record, kinds, documents, paths))
    reports = [
        describe_benchmark(record) if isinstance(record, Benchmark) else describe_result(record, path)
        for record, path in zip(records, paths, strict=True)
    ]
    if args.other is not None:
        summaries = list(map(file_fields, records, paths, reports))
        figures = comparison_figures(*records) if args.html is not None else {}
        return _show(args, describe_comparison(*summaries), figures, args.json and compare(*summaries))
    figures = figures_of(records[0]) if args.html is not None else {}
    return _show(args, reports[0], figures, args.json and file_fields(records[0], args.file, reports[0]))


def _show(args: argparse.Namespace, report: Report, figures: Sections, fields: object) -> int:
    if args.html is not None:
        with writing(args.html, RunError):
            write_atomically(args.html, render_page(report, figures))
        logger.info("wrote %s", args.html)
    if args.json:
        print(json.dumps(fields, indent=1))
    else:
        print_report(report, Console())
    return 0
