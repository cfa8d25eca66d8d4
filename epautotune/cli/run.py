"""`epautotune run`: switches on, and runs a script or a module in this process as `python` would."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from epautotune.cli.options import add_overrides
from epautotune.cluster.guest import own_imports
from epautotune.errors import EpautotuneError, InputError, RunError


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
    script = Script(words[0], words[1:], is_module=args.module is not None)
    with own_imports():
        _prepare(script, args)
    return script.run()


def _prepare(script: "Script", args: argparse.Namespace) -> None:
    from epautotune.cluster.processes import switched_off
    from epautotune.frameworks.switch import load_switch, switch_on
    from epautotune.results.fit import load_given
    from epautotune.transports.installed import package_name

    config = None if switched_off() else load_switch(args.config, args.overrides)
    path = config and (args.result or config.deepep.result)
    result = load_given(path) if path else None
    script.enter()
    if result and result.overrides_framework and not importlib.util.find_spec(package_name(result.backend)):
        raise RunError(f"deep_ep cannot be imported, so {path} cannot be applied. Build DeepEP for this Python.")
    if config:
        switch_on(config.with_deepep(result=Path(path).absolute()) if path else config)


class Script(NamedTuple):
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def _is_archive(self) -> bool:
        """Tell whether it is a folder or zip file, whose `__main__.py` is run."""
        return pkgutil.get_importer(os.path.abspath(self.name)) is not None

    def enter(self) -> None:
        """Set `sys.argv` and `sys.path`, and refuse what cannot be found."""
        sys.argv = ["-m" if self.is_module else self.name, *self.arguments]
        if not self.is_module and not os.access(self.name, os.R_OK):
            raise InputError(f"{self.name}: cannot be read. Check the path, or name a module with -m.")
        safe_path = getattr(sys.flags, "safe_path", sys.flags.isolated)
        if not safe_path:
            del sys.path[0]  # what Python added for this command
        if not self.is_module and self._is_archive:
            sys.path.insert(0, os.path.abspath(self.name))
        elif not safe_path:
            sys.path.insert(0, os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name)))
        # Only the top package: finding a submodule would run its parents before the winners are applied.
        if self.is_module and not ((top := self.name.partition(".")[0]) and importlib.util.find_spec(top)):
            raise InputError(f"-m {self.name}: no such module. Check the name and PYTHONPATH.")

    def run(self) -> int:
        """Run it and return the exit code. SystemExit passes through, and so does a refusal of the winners."""
        # Not runpy's public functions: they put the old __main__ back, which breaks pickling in threads and at exit.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        try:
            if self.is_module:
                runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]
            elif self._is_archive:
                runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
            else:
                path = os.path.join(os.getcwd(), self.name)
                loader = importlib.machinery.SourceFileLoader("__main__", path)
                vars(main).update(__file__=path, __cached__=None, __loader__=loader)
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        except (SystemExit, EpautotuneError):
            raise
        except BaseException as error:
            own_frame = error.__traceback__
            error.__traceback__ = own_frame and own_frame.tb_next
            sys.excepthook(type(error), error, error.__traceback__)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0
