"""`doctor`'s checks of what DeepEP 2.x runs on: NCCL, torch, nvcc and the GPU."""

import os
import shutil
from collections.abc import Iterator
from typing import Any

from epautotune.transports.checks import UNSET, Checks, Devices, Finding, Software, error, ok, older, warning
from epautotune.transports.installed import Installed

MIN_NCCL = "2.30.4"
MIN_TORCH = "2.10"
_IMPORT_REMEDIES = {
    r"NCCL|libnccl": (
        f"Make torch and DeepEP load the same NCCL, {MIN_NCCL} or later: install one nvidia-nccl wheel, and take "
        "other copies out of LD_LIBRARY_PATH and LD_PRELOAD."
    ),
    r"^AssertionError: $": "DeepEP 2.x needs the CUDA toolkit at run time. Set CUDA_HOME, or put nvcc on PATH.",
}


def _inspect(installed: Installed) -> dict[str, Any] | None:
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    compilers = (os.environ.get("EP_JIT_NVCC_COMPILER") or "nvcc", f"{cuda_home}/bin/nvcc")
    return {"nvcc": any(map(shutil.which, compilers))} if installed.v2_class else None


def _findings(software: Software, devices: Devices, nvcc: bool) -> Iterator[Finding]:
    # A release that also has V1 still works without these.
    level = error if software.visible_gpus and len(software.transports) == 1 else warning
    if older(software.nccl, MIN_NCCL):
        remedy = f"Install an nvidia-nccl wheel of {MIN_NCCL} or later and build DeepEP again."
        yield level("NCCL", f"{software.nccl} is too old for V2", remedy)
    elif software.nccl:
        yield ok("NCCL", software.nccl)
    else:
        yield level("NCCL", "not found, and V2 runs on it", "Install a CUDA build of torch.")
    if older(software.torch, MIN_TORCH):
        yield level("torch", f"{software.torch} is too old for V2", f"Install torch {MIN_TORCH} or later.")
    if not nvcc:
        yield level("nvcc", "not found, and V2 compiles kernels at run time", "Set CUDA_HOME, or put nvcc on PATH.")
    if software.capability and software.capability < [9, 0]:
        found = ".".join(map(str, software.capability))
        yield level("GPUs", f"compute capability {found} is too old for V2", "Use Hopper or later, or DeepEP V1.")


def _variables(devices: Devices) -> dict[str, tuple[str, str]]:
    found = {"EP_SUPPRESS_NCCL_CHECK": ("hides a mismatch between torch's NCCL and DeepEP's", UNSET)}
    return found | ({"EP_DISABLE_GIN": ("keeps DeepEP V2 off RDMA", UNSET)} if devices.active_ports else {})


CHECKS = Checks(
    _inspect, _findings, _variables, _IMPORT_REMEDIES, ("EP_NIC_NAME",), without_rdma=" V2 then needs EP_DISABLE_GIN=1."
)
