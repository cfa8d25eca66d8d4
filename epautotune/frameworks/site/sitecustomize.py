"""Switches epautotune on in a process that a script under `epautotune run` has started, through PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

# This file hides the installation's own, which must still run.
_others = [path for path in sys.path if os.path.abspath(path) != _HERE]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))

if importlib.util.find_spec("epautotune"):  # the script may start another Python
    from epautotune.frameworks.switch import resume

    resume()
