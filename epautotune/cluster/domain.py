"""Which NVLink domain a GPU is in, where a domain may span hosts. Needs no torch."""

import contextlib
import ctypes
import uuid
from typing import Any

import pynvml


def domain_of(handle: Any) -> str | None:
    """Name the domain of an NVML handle's GPU: "" if its NVLink ends at its host, and None if NVML cannot tell."""
    try:
        info = pynvml.c_nvmlGpuFabricInfo_t()
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.pointer(info))
        cluster = uuid.UUID(bytes=bytes(info)[:16])  # older bindings cut the field at its first zero
        joined = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status and cluster.int
        return f"{cluster}.{info.cliqueId}" if joined else ""
    except AttributeError:  # bindings from before such domains
        return None
    except pynvml.NVMLError as error:
        return "" if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None


def nvlink_domain(gpu_id: str) -> str | None:
    """Do so for the GPU that torch knows by this id. A rank without a GPU has an empty id."""
    if gpu_id:
        with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            return domain_of(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_id}"))
    return None
