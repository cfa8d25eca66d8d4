"""epautotune import: turns the output of DeepEP's own tests into sweep CSVs."""

import argparse
from pathlib import Path

from epautotune.cli.options import positive
from epautotune.files import check_writable, write_atomically, writing
from epautotune.log import logger
from epautotune.reports.report import counted
from epautotune.sweeps.log import log_name, read_log
from epautotune.sweeps.sweep import format_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+", help="output of DeepEP's test of V1, V2 or Hybrid-EP")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="gets one CSV for each phase")
    parser.add_argument("--num-sms", type=positive, help="for timings whose SM count the log does not give")


def run(args: argparse.Namespace) -> int:
    check_writable(args.output / "combine.csv")
    imported = read_log(*args.logs, num_sms=args.num_sms)
    for note in imported.notes:
        logger.warning("%s: %s", log_name(args.logs), note)
    for stem, rows in imported.sweeps.items():
        path = args.output / f"{stem}.csv"
        with writing(path):
            write_atomically(path, format_sweep(rows))
        alone = f", {rows[0].time_us:g} us at {rows[0].num_sms} SMs" if len(rows) == 1 and rows[0].time_us else ""
        print(f"{path}: {counted(len(rows), 'setting')}{alone}")
    return 0
