"""`epautotune run`."""

import argparse
from pathlib import Path

from epautotune.cli.options import add_overrides
from epautotune.errors import InputError
from epautotune.frameworks.script import Script
from epautotune.frameworks.switch import load_switch, pass_on, switch_on, switched_off
from epautotune.frameworks.winners import check_winners
from epautotune.results.format import load_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--config FILE] [--set TABLE.KEY=VALUE] [--result RESULT] (SCRIPT | -m MODULE) [ARG ...]"
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML or YAML file with a [deepep] table. It needs no [model]"
    )
    add_overrides(parser)
    parser.add_argument(
        "--result", metavar="RESULT", help="apply this file, written by `epautotune tune`, and do not tune"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, then its arguments")


def run(args: argparse.Namespace) -> int:
    # argparse ends -m's share at a `--`, and leaves the rest to SCRIPT.
    words = [*(args.module or []), *args.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise InputError("nothing to run. Give a SCRIPT or -m MODULE.")
    config = None if switched_off() else load_switch(args.config, args.overrides)
    path = config and (args.result or config.deepep.result)
    if path and (result := load_result(path)).overrides_framework:
        check_winners(result, str(path))
    script = Script(words[0], words[1:], is_module=args.module is not None)
    script.enter()
    if config and path:
        from epautotune.frameworks.apply import apply  # imports torch, which a mistake above should not wait for

        apply(path)
        pass_on(config.with_deepep(result=Path(path).absolute()).model_dump_json(exclude_unset=True))
    elif config:
        switch_on(config)
    return script.run()
