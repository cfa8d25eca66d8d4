"""Picks the command, and turns errors into messages and exit codes."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from epautotune import __version__
from epautotune.cluster.processes import leave
from epautotune.errors import EpautotuneError
from epautotune.log import ensure_visible, logger

# Each command's summary, under its heading in `--help`.
_GROUPS = {
    "tune inside your job": {
        "run": "run an unmodified script, and tune DeepEP inside it",
        "demo": "show that on a simulated GPU, in under two minutes",
        "compare": "launch a job with each combination of flags and variables, and time its steps",
        "report": "show a file of tune, bench or compare, or two side by side",
        "cache": "list, remove or prune cached winners and bans",
    },
    "tune from a config": {
        "init": "write a commented starter config, or the shipped examples",
        "plan": "show the candidates, exclusions and buffer sizes, with no GPU",
        "tune": "find the best settings and write them to a JSON file",
        "export": "print the winners in another tool's form",
    },
    "check a cluster and its winners": {
        "doctor": "check the installation and the topology",
        "bench": "time the winners against the baseline and plain all-to-all",
        "verify": "compare loss and gradients with plain references",
        "train": "run the start-up hook, then train a small decoder",
    },
    "for contributors": {
        "import": "turn the output of DeepEP's own tests into sweep CSVs",
        "replay": "run the search or the step comparison on recorded times",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    lines = ["Tunes DeepEP's dispatch and combine."]
    for heading, group in _GROUPS.items():
        lines += ["", f"{heading}:", *(f"  {name:<8}{summary}" for name, summary in group.items())]
    parser = argparse.ArgumentParser(
        prog="epautotune", description="\n".join(lines), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"epautotune {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of the above. COMMAND --help lists its flags"
    )
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:  # only the chosen module is imported, which keeps start-up short
            module = importlib.import_module(f"epautotune.cli.{'import_log' if name == 'import' else name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run, argv=list(argv))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None, instead: Callable[[argparse.Namespace], int] | None = None) -> int:
    """Run a command, or give its arguments to `instead`, and return the exit code."""
    args = parse(sys.argv[1:] if argv is None else argv)
    ensure_visible()
    try:
        code = (instead or args.run_command)(args)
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
