"""NVML's answers on the simulated device, behind nvidia-ml-py's own constants and types."""

import importlib.machinery
import importlib.util
import os
import sys

from tests.support.nvml import Nvml

_elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_spec = importlib.machinery.PathFinder.find_spec(__name__, _elsewhere)
pynvml = sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(pynvml)
vars(pynvml).update(Nvml(pynvml, int(os.environ["CUDASIM_GPUS"]), links=18, link_mbs=53125).functions())
