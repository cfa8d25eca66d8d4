"""Running a script or a module in this process, as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from types import ModuleType

from epautotune.errors import EpautotuneError, InputError


@dataclass(frozen=True)
class Script:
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
