"""Installs the simulated device right after `import torch`, in every process that has this folder on its path."""

import ctypes
import importlib.util
import os
import sys


def add_device():
    # A CUDA build of torch maps its CUDA back end and NCCL as it loads.
    guard = ctypes.CDLL(os.environ["CUDASIM_GUARD"])
    ctypes.CDLL(os.environ["CUDASIM_NCCL"])
    if second_nccl := os.environ.get("CUDASIM_SECOND_NCCL"):
        ctypes.CDLL(second_nccl)
    from tests.cudasim.device.install import install

    install(guard)


class AfterTorch:
    """An import hook, so that a process which never needs torch does not pay for it."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        sys.meta_path.insert(0, self)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            ctypes.CDLL(os.environ["CUDASIM_GUARD"])  # torch looks for CUDA's hooks only once
            import_torch(module)
            add_device()

        spec.loader.exec_module = exec_module
        return spec


if "torch" in sys.modules:  # in a fork
    add_device()
else:
    sys.meta_path.insert(0, AfterTorch())
