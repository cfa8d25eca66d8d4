"""Where ranks are: their groups, their hosts, and the NVLink domains and RDMA ports between them. Needs no torch."""

import contextlib
import ctypes
import ipaddress
import os
import re
import socket
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from epautotune.config.schema import Config, target_of
from epautotune.errors import InputError
from epautotune.space.target import Gpu, Transport, check_shape


def node_name() -> str:
    """The name by which an operator knows this host."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def own_address(job_host: str | None) -> str | None:
    """Find this host's address on the way to the job's store, as its name need not resolve. None if it is that host."""
    if job_host is None:
        return socket.gethostname()
    try:
        family, _, _, _, address = socket.getaddrinfo(job_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # picks a route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return socket.gethostname()
    return None if own == address[0] or ipaddress.ip_address(own).is_loopback else str(own)


def group_size(config: Config, world_size: int) -> int:
    size = config.parallelism.expert_parallel_degree or world_size
    if world_size % size:
        raise InputError(
            f"{config.origin}: [parallelism] expert_parallel_degree = {size} does not divide the job's {world_size} "
            f"rank(s). Start a multiple of {size} ranks, or change it."
        )
    return size


def check_group(config: Config, size: int, transport: Transport, release: str = "", gpu: str = "") -> None:
    """Refuse a shape before any rank starts. It counts as on one node: only NCCL knows which hosts share NVLink."""
    check_shape(target_of(config, transport, release, Gpu(gpu, 0), size), config.origin)


def sharing_gpus(gpu_ids: Mapping[int, str]) -> list[int]:
    """List the ranks whose GPU another of them has too. A rank without one has an empty id."""
    users = Counter(gpu_ids.values())
    return [rank for rank, gpu in gpu_ids.items() if gpu and users[gpu] > 1]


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


_BRIDGE_BOARDS = ("MT_0000001121", "NVD0000000079")  # on HGX B200 and B300
_BRIDGE_GBITS = 100


@dataclass(frozen=True)
class Port:
    device: str
    active: bool
    gbits: float
    link_layer: str
    wire: str  # shared by a NIC's virtual functions
    manages_nvswitch: bool  # it looks like an InfiniBand port, but never leaves the node


def read_attribute(path: Path) -> str:
    """Return the text of a file in /sys or /proc, or nothing where it is absent or only root may read it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _is_bridge(device: Path) -> bool:
    """Tell the ConnectX-7 through which a Blackwell host manages its NVSwitches from one that is a NIC.

    NVIDIA's mark is in the product data of some of its functions, which only root can read. Anyone can see its board,
    and that it has two PCIe lanes.
    """
    pci = (device / "device").resolve()
    return (
        read_attribute(device / "board_id") in _BRIDGE_BOARDS
        or read_attribute(pci / "max_link_width") == "2"
        or any("SW_MNG" in read_attribute(vpd) for vpd in pci.parent.glob(f"{pci.stem}*/vpd"))
    )


def _port(folder: Path) -> Port:
    device = folder.parents[1]
    rate = re.match(r"\d+(\.\d+)?", read_attribute(folder / "rate"))
    gbits, layer = float(rate[0]) if rate else 0, read_attribute(folder / "link_layer")
    physical = device / "device/physfn"
    return Port(
        device.name,
        read_attribute(folder / "state").endswith("ACTIVE"),
        gbits,
        "EFA" if (device / "device/driver").resolve().name == "efa" else layer,  # its own word is "Unknown"
        f"{(physical if physical.exists() else physical.parent).resolve()}:{folder.name}",
        layer == "InfiniBand" and gbits <= _BRIDGE_GBITS and _is_bridge(device),
    )


def read_ports(root: Path = Path("/")) -> list[Port]:
    return [_port(folder) for folder in sorted(root.glob("sys/class/infiniband/*/ports/*"))]


def port_kinds(ports: Sequence[Port]) -> Counter[tuple[float, str]]:
    """Count the physical ports of each rate and link layer."""
    return Counter({port.wire: (port.gbits, port.link_layer) for port in ports}.values())


def gpu_fabric(ports: Sequence[Port]) -> tuple[int, float]:
    """Return the number and rate of the ports of the kind that carries most. The others serve storage and the like."""
    kinds = [(count, gbits) for (gbits, _), count in port_kinds(ports).items()]
    return max(kinds, key=lambda kind: (kind[0] * kind[1], kind[1]), default=(0, 0))


def rdma_gbps(root: Path = Path("/")) -> float:
    """The fastest NIC port's rate in gigabits a second, or 0 where none can be read."""
    return max((port.gbits for port in read_ports(root) if not port.manages_nvswitch), default=0.0)
