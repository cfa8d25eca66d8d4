"""`epautotune run`."""

import argparse

from epautotune.errors import InputError
from epautotune.frameworks.script import Script
from epautotune.frameworks.switch import switched_off
from epautotune.frameworks.winners import check_winners
from epautotune.results.format import load_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] --result RESULT (SCRIPT | -m MODULE) [ARG ...]"
    parser.add_argument("--result", required=True, metavar="RESULT", help="a file written by `epautotune tune`")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, then its arguments")


def run(args: argparse.Namespace) -> int:
    # argparse ends -m's share at a `--`, and leaves the rest to SCRIPT.
    words = [*(args.module or []), *args.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise InputError("nothing to run. Give a SCRIPT or -m MODULE after --result RESULT.")
    is_on = not switched_off()
    if is_on and (result := load_result(args.result)).overrides_framework:
        check_winners(result, args.result)
    script = Script(words[0], words[1:], is_module=args.module is not None)
    script.enter()
    if is_on:
        from epautotune.frameworks.apply import apply  # imports torch, which a mistake above should not wait for

        apply(args.result)
    return script.run()
