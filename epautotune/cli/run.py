"""`epautotune run`."""

import argparse
import importlib.util
from pathlib import Path

from epautotune.cli.options import add_overrides
from epautotune.errors import InputError, RunError
from epautotune.frameworks.process import switched_off
from epautotune.frameworks.script import Script
from epautotune.frameworks.switch import load_switch, switch_on
from epautotune.frameworks.winners import load_given
from epautotune.transports.installed import package_name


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
    result = load_given(path) if path else None
    script = Script(words[0], words[1:], is_module=args.module is not None)
    script.enter()
    if result and result.overrides_framework and not importlib.util.find_spec(package_name(result.backend)):
        raise RunError(f"deep_ep cannot be imported, so {path} cannot be applied. Build DeepEP for this Python.")
    if config:
        switch_on(config.with_deepep(result=Path(path).absolute()) if path else config)
    return script.run()
