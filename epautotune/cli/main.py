"""Picks the command, and turns errors into messages and exit codes."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from epautotune import __version__
from epautotune.cluster.exit import leave
from epautotune.errors import EpautotuneError
from epautotune.log import ensure_visible, logger

# command: (module, summary). Only the chosen module is imported, which keeps start-up short.
COMMANDS = {
    "init": ("init", "write a commented starter config, or the shipped examples"),
    "plan": ("plan", "show the candidates, exclusions and buffer sizes, with no GPU"),
    "tune": ("tune", "find the best settings and write them to a JSON file"),
    "train": ("train", "run the start-up hook, then train a small decoder"),
    "verify": ("verify", "compare loss and gradients with plain references"),
    "bench": ("bench", "time the winners against the baseline and plain all-to-all"),
    "report": ("report", "show a result or a benchmark, or compare two"),
    "cache": ("cache", "list, remove or prune cached winners and bans"),
    "export": ("export", "print the winners in another tool's form"),
    "run": ("run", "run an unmodified script, and tune DeepEP inside it"),
    "import": ("import_log", "turn the output of DeepEP's own tests into sweep CSVs"),
    "replay": ("replay", "run the search on recorded timings"),
    "doctor": ("doctor", "check the installation and the topology"),
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="epautotune", description="Tunes DeepEP's dispatch and combine.")
    parser.add_argument("--version", action="version", version=f"epautotune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:
            module = importlib.import_module(f"epautotune.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run, argv=list(argv))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    return exit_code_of(args.run_command, args)


def exit_code_of(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    ensure_visible()
    try:
        code = run(args)
        sys.stdout.flush()
    except EpautotuneError as error:
        logger.error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `epautotune plan CONFIG | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return code


def program() -> NoReturn:
    """Run `main` and end the process."""
    leave(main())
