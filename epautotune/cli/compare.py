"""`epautotune compare`."""

import argparse
import itertools
import math
import os
import re
import signal
import sys
from collections import deque
from pathlib import Path
from statistics import fmean

from rich.console import Console

from epautotune.cli.options import positive
from epautotune.compare.launch import VARIABLE, launch
from epautotune.compare.race import LEAST_STEPS, STEPS, Steps, race, step_time
from epautotune.compare.record import PLACEHOLDER, Launch, Launches, Leader, describe_launches, failure, label
from epautotune.config.values import nearest
from epautotune.errors import InputError, RunError
from epautotune.files import check_writable, try_lock
from epautotune.log import logger
from epautotune.reports.report import printable
from epautotune.reports.terminal import print_report
from epautotune.results.format import parse_record, read_document
from epautotune.results.summary import step_duration

MAX_COMBINATIONS, MAX_STEPS = 64, 10_000
_REPEATS = 8  # launches, in a usual comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--vary NAME=V1,V2]... [--steps N] [--timeout S] [-o FILE] [--json] -- COMMAND"
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="NAME=V1,V2",
        help="values for {NAME} in COMMAND, and for the variable NAME (repeatable). The first are the baseline",
    )
    parser.add_argument("--steps", type=positive, default=STEPS, metavar="N", help="to time in a launch (%(default)s)")
    parser.add_argument(
        "--timeout",
        type=positive,
        metavar="S",
        help="seconds without a step after which a launch has hung (default: learnt from the launches)",
    )
    parser.add_argument("-o", "--output", default="compare.json", metavar="FILE", help="to write (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("words", metavar="COMMAND", nargs=argparse.REMAINDER, help="{launch} is a launch's number")


def _asked(args: argparse.Namespace) -> Launches:
    command, vary = args.words[args.words[:1] == ["--"] :], dict[str, list[str]]()
    if not any(command):
        raise InputError("nothing to launch. Give the job's command after --.")
    if any(re.search("[\ud800-\udfff]", word) for word in (*command, *args.vary, os.path.abspath(args.output))):
        raise InputError("an argument, or the path of the folder, is not UTF-8. Retype or rename it.")
    for text in args.vary:
        name, equals, listed = text.partition("=")
        if not (equals and name.isascii() and name.isidentifier()) or name in ("launch", VARIABLE):
            raise InputError(
                f"--vary {text}: write NAME=V1,V2, with letters, digits and _ in a NAME other than launch."
            )
        values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
        if name in vary or len(set(values)) < len(values):
            raise InputError(f"--vary {text}: repeats a name or a value. Give each once.")
        vary[name] = values
    used = {name for word in command for name in PLACEHOLDER.findall(word)}
    for name in sorted(used - {*vary, "launch"}):
        if meant := nearest(name, {*vary, "launch"} - used, 0.8):
            raise InputError(f"the command has {{{name}}}, which no --vary names. Did you mean {{{meant}}}?")
    if (count := math.prod(map(len, vary.values()))) > MAX_COMBINATIONS:
        raise InputError(
            f"{count:,} combinations are more than the limit of {MAX_COMBINATIONS}, as each needs a launch. "
            "Settle the names that matter most first, and then the others."
        )
    if not LEAST_STEPS <= args.steps <= MAX_STEPS:
        raise InputError(f"--steps {args.steps}: give between {LEAST_STEPS} and {MAX_STEPS:,}.")
    return Launches(command=command, vary=vary, steps=args.steps, baseline={name: vary[name][0] for name in vary})


def _earlier(path: Path, folder: Path, asked: Launches) -> list[Launch]:
    """Return the launches to resume from. Any other comparison in the file is moved to its logs."""
    if not path.is_file() or not path.stat().st_size:
        return []
    try:
        found = parse_record(Launches, read_document(path), path)
    except InputError:
        raise InputError(f"{path}: exists, and is no file of `compare`. Give -o another name.") from None
    same = (found.command, [*found.vary.items()], found.steps) == (asked.command, [*asked.vary.items()], asked.steps)
    if found.winner is not None or not same:
        kept = folder / f"until-{_next_number(folder) - 1}.json"
        found.save(kept)
        logger.info("%s held an earlier comparison, which is now in %s", path, kept)
        return []
    while found.launches and found.launches[-1].cause:  # what ended the comparison may have ended these too
        found.launches.pop()
    logger.info("resuming after launch %d of %s", len(found.launches), path)
    return found.launches


def _next_number(folder: Path) -> int:
    """Return a number that no launch has had, so that its scratch folder holds no checkpoint."""
    return 1 + max(map(int, filter(str.isdecimal, os.listdir(folder))), default=0)


def _compare(record: Launches, path: Path, folder: Path, timeout_s: int | None) -> Launches:
    combinations = [dict(zip(record.vary, one, strict=True)) for one in itertools.product(*record.vary.values())]
    earlier, console = deque(_earlier(path, folder, record)), Console(stderr=True)

    def run_one(index: int, rival_s: Steps) -> Steps:
        values = combinations[index]
        if earlier and (done := earlier.popleft()).values == values:
            record.launches.append(done)
            return done.steps_s
        earlier.clear()
        (own := folder / str(_next_number(folder))).mkdir()
        logger.info("launch %s: %s%s", own.name, printable(label(values)), _forecast(record, len(combinations)))
        with console.status("") as status:

            def show(steps: int, seconds: float) -> None:
                status.update(f"{steps} of {record.steps} steps after {seconds:.0f} s")

            record.launches.append(done := launch(record, values, own, rival_s, timeout_s, show))
        record.save(path)
        if done.cause and index == 0:
            raise RunError(f"the baseline failed, so nothing can be compared. {printable(failure(done))}")
        if done.cause:
            logger.warning("%s", printable(failure(done)))
        else:
            time = step_duration(step_time(done.steps_s))
            logger.info("launch %s: %s a step, in %d steps (%s)", own.name, time, len(done.steps_s), done.status)
        return done.steps_s

    winner, gains = race(len(combinations), run_one)
    names = "step_gain", "step_gain_low", "step_gain_high"
    leaders = [
        Leader(values=combinations[one], gain=gain, low=low, high=high) for one, (gain, low, high) in gains.items()
    ]
    verdict = dict(zip(names, gains.get(winner, (0.0, 0.0, 0.0)), strict=True))
    return record.model_copy(update={"winner": combinations[winner], "leaders": leaders, **verdict})


def _forecast(record: Launches, count: int) -> str:
    if not (good := [one.wall_s for one in record.launches if not one.cause]):
        return f" (the baseline, first of {count})"
    left = max(count + min(_REPEATS, 3 * count) - len(record.launches), 2)
    return f" (about {left} launches to go: {record.cost(left * fmean(good))})"


def run(args: argparse.Namespace) -> int:
    record, path = _asked(args), Path(args.output)
    check_writable(path)
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is no plain file, so a comparison cannot resume from it. To print it, use --json.")
    folder = path.with_name(f"{path.name.removesuffix('.json')}-launches")
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            if not try_lock(lock):
                raise InputError(f"{path}: another comparison is writing it. Give -o another name.")
            record = _compare(record, path, folder, args.timeout)
            record.save(path)
    except OSError as error:
        raise RunError(f"{error.filename or path}: {error.strerror}. Correct that, and run this again.") from None
    except (KeyboardInterrupt, SystemExit):
        logger.info("stopped. The same command resumes from %s", path)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    logger.info("wrote %s", path)
    if args.json:
        print(record.to_json(), end="")
    else:
        print_report(describe_launches(record), Console())
    return 0
