"""Which GPU is current, on which ones this process has a CUDA context, and the log of who made them."""

import ctypes
import json
import os
import sys
import traceback

import torch

_TRAP = "CUDA error: device-side assert triggered"

current = ctypes.c_int(0)  # `install` swaps in the variable that torch's C++ side reads
contexts = set()
initialized = False
trapped = False


def gpu_count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    return int(os.environ["CUDASIM_GPUS"])


def index_of(device=None):
    """The GPU that an argument of torch.cuda names."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = current.value if index is None else index
    if not 0 <= index < gpu_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


def initialize():
    """Start the driver, which makes no context yet."""
    global initialized
    initialized = True


def trap(reason):
    """Fail a kernel's assertion. As on a GPU, this process can never use the device again."""
    global trapped
    trapped = True
    raise RuntimeError(f"{_TRAP} ({reason})")


def make_context(device=None):
    if trapped:
        raise RuntimeError(_TRAP)
    index = index_of(device)
    if index not in contexts:
        initialize()
        contexts.add(index)
        if log := os.environ.get("CUDASIM_CONTEXT_LOG"):
            entry = {"pid": os.getpid(), "argv": sys.orig_argv, "gpu": index, "stack": traceback.format_stack()}
            with open(log, "a") as file:
                file.write(json.dumps(entry) + "\n")
    return index
