"""What this rank runs on. Nothing here creates a CUDA context unless it says so."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

from epautotune.space.target import Gpu

_ASSUMED_SMS = 132  # a CPU has none, so the rules are those of a Hopper GPU


def group_backend(device: torch.device, share_gpu: bool) -> str:
    """Name the back end for a process group. NCCL refuses two ranks on one GPU."""
    return "nccl" if device.type == "cuda" and not share_gpu else "gloo"


def has_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in dist.get_backend_config(group)


def device_of(group: dist.ProcessGroup | None, share_gpu: bool = False) -> torch.device:
    """A process with no group uses its GPU if it has one."""
    on_gpu = torch.cuda.is_available() and (group is None or share_gpu or has_nccl(group))
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("cpu", _ASSUMED_SMS)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, properties.multi_processor_count, 10 * properties.major + properties.minor)


def gpu_id(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def driver_version(device: torch.device) -> str:
    if device.type == "cuda":
        with contextlib.suppress(OSError):
            return Path("/sys/module/nvidia/version").read_text().strip()
    return ""


def total_bytes(device: torch.device) -> int:
    """A GPU's memory, or this rank's share of the host's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = int(local_ranks) if local_ranks.isdecimal() else 1
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // max(share, 1)


def free_bytes(device: torch.device) -> int | None:
    """Creates a context. What other processes hold, the trainer included, is not free."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
