"""Reaches the processes that a script under `epautotune run`, or a launch of `compare`, starts, through PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))]
try:
    # This file hides the installation's own, which must still run, and may be what makes epautotune importable.
    if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _spec.loader:
        sys.modules["sitecustomize"] = _hidden = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(_hidden)
finally:
    if importlib.util.find_spec("epautotune"):  # the script may start another Python
        if _folder := os.environ.get("EPAUTOTUNE_COMPARE"):
            from epautotune.compare.clock import start

            start(_folder)
        if os.environ.get("EPAUTOTUNE_SWITCH"):
            from epautotune.frameworks.switch import resume

            resume()
