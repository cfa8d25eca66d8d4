"""Prepares every process of a job on the rig, the tuning workers too, as it imports torch and DeepEP's extension."""

import importlib.machinery
import importlib.util
import os
import sys

from tests.gpu import instruments

AFTER_IMPORT = {
    "torch": instruments.give_gpu_a_uuid_by_rank,
    "deep_ep_cpp": instruments.watch_v1,
    "deep_ep._C": instruments.watch_v1,
    "hybrid_ep_cpp": instruments.watch_hybrid_ep,
}


class AfterImport:
    """An import hook, so that the job alone decides what is imported, and when."""

    def find_spec(self, name, path, target=None):
        if name not in AFTER_IMPORT:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec:
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                AFTER_IMPORT[name](module)

            spec.loader.exec_module = exec_module
        return spec


def run_the_hidden_sitecustomize():
    """Run the installation's own, or the simulated device's."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    later = [folder for folder in later if folder != os.path.dirname(__file__)]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


run_the_hidden_sitecustomize()
if "torch" in sys.modules:  # in a fork
    AFTER_IMPORT.pop("torch")(sys.modules["torch"])
sys.meta_path.insert(0, AfterImport())
