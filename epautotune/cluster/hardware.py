"""What this rank runs on. Nothing here creates a CUDA context unless it says so."""

import contextlib
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist

from epautotune.space.target import Gpu

_ASSUMED_SMS = 132  # a CPU has none, so the rules are those of a Hopper GPU
# Switches, counts and device names alone. Left out are those that DeepEP overwrites, as they show no choice.
_TRANSPORT_VARIABLES = re.compile(
    r"NCCL_(ALGO|PROTO|BUFFSIZE|NTHREADS|CROSS_NIC|SOCKET_IFNAME|NET|NET_PLUGIN|NET_GDR_(LEVEL|READ|C2C)"
    r"|(MIN|MAX)_(NCHANNELS|CTAS)|(NVLS|MNNVL|CUMEM|COLLNET|GIN|SYM_GIN_KERNELS)_ENABLE|(P2P|SHM|PXN|IB)_DISABLE"
    r"|P2P_(LEVEL|NET_CHUNKSIZE)|GIN_(TYPE|CROSS_NIC)|IB_(HCA|SL|TC|GID_INDEX|TIMEOUT|RETRY_CNT|ADAPTIVE_ROUTING"
    r"|QPS_PER_CONNECTION|SPLIT_DATA_ON_QPS|PCI_RELAXED_ORDERING|MERGE_NICS))"
    r"|NVSHMEM_(HCA_(LIST|PE_MAPPING)|ENABLE_NIC_PE_MAPPING|IB_(SL|GID_INDEX|TRAFFIC_CLASS)|IBGDA_NIC_HANDLER|QP_DEPTH"
    r"|REMOTE_TRANSPORT|LIBFABRIC_PROVIDER|DISABLE_(MNNVL|GDRCOPY|CUDA_VMM))"
    r"|EP_(NIC_NAME|OVERRIDE_RDMA_SL|DISABLE_GIN|REUSE_NCCL_COMM|AVOID_RECORD_STREAM|NUM_TOPK_IDX_BITS)"
    r"|NUM_OF_\w+_(API|UNPERMUTE_BLOCK|NVLINK_DOMAIN)|CUDA_DEVICE_MAX_CONNECTIONS"
)
# No path and no IP address is of this form.
_PLAIN_VALUE = re.compile(r"(?!.*:[\da-f]*:[\da-f]*:|.*::)[\w ,:;^=-]{0,300}", re.ASCII | re.IGNORECASE)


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


def transport_variables() -> dict[str, str]:
    """Return the variables that affect transport and are set. A value that could be a path or an address is hidden."""
    found = sorted(item for item in os.environ.items() if _TRANSPORT_VARIABLES.fullmatch(item[0]))
    return {name: value if _PLAIN_VALUE.fullmatch(value) else "(set)" for name, value in found}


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
