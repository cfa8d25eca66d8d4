"""A node's GPUs and NICs, read from nvidia-smi and sysfs. What cannot be read is empty."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from epautotune.results.benchmark import Links

SMI_TIMEOUT_S = 20


@dataclass(frozen=True)
class GpuState:
    index: str
    name: str
    compute_mode: str
    mig: bool
    driver: str


@dataclass(frozen=True)
class Port:
    device: str
    active: bool
    gbits: float
    link_layer: str


@dataclass(frozen=True)
class Devices:
    gpus: list[GpuState] = field(default_factory=list)
    smi_failure: str = ""  # what nvidia-smi said, where it exists and fails
    peers: dict[tuple[int, int], str] = field(default_factory=dict)  # "NV18", "PIX", "SYS" and so on
    nvlinks_gbs: list[list[float]] = field(default_factory=list)  # each GPU's active links
    ports: list[Port] = field(default_factory=list)
    interfaces: list[str] = field(default_factory=list)
    verbs: bool = False  # the RDMA device files exist
    peer_mapping: bool = False  # the driver option that IBGDA needs
    gdrcopy: bool = False

    @property
    def active_ports(self) -> list[Port]:
        return [port for port in self.ports if port.active]

    def links(self) -> Links:
        """Slower ports are taken to serve storage or management. Each GPU uses at most one NIC."""
        nvl_gbs = median(map(sum, self.nvlinks_gbs)) if self.nvlinks_gbs else 0
        gbits = max((port.gbits for port in self.active_ports), default=0)
        fastest = sum(port.gbits == gbits for port in self.active_ports)
        rdma_gbs = gbits / 8 * min(fastest / max(len(self.gpus), 1), 1)
        return Links(nvl_gbs=nvl_gbs or None, rdma_gbs=rdma_gbs or None)


def _smi(*arguments: str) -> tuple[str, str]:
    """The output, or else why there is none."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, errors="replace", timeout=SMI_TIMEOUT_S
        )
    except FileNotFoundError:
        return "", ""
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error)
    if done.returncode:
        return "", " ".join((done.stdout + done.stderr).split()) or f"exit code {done.returncode}"
    return done.stdout, ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _gpus(table: str) -> list[GpuState]:
    rows = ([cell.strip() for cell in line.split(",")] for line in table.splitlines())
    return [GpuState(row[0], row[1], row[2], row[3] == "Enabled", row[4]) for row in rows if len(row) == 5]


def _peers(matrix: str) -> dict[tuple[int, int], str]:
    rows = re.findall(r"^GPU(\d+)[ \t]+(.*)", matrix, re.MULTILINE)
    return {
        (int(one), int(other)): link
        for one, cells in rows
        for (other, _), link in zip(rows, cells.split(), strict=False)
        if int(one) < int(other)
    }


def _nvlinks(status: str) -> list[list[float]]:
    blocks = re.split(r"^GPU \d+:", status, flags=re.MULTILINE)[1:]
    return [[float(gbs) for gbs in re.findall(r"Link \d+:\s*(\d+(?:\.\d+)?) GB/s", block)] for block in blocks]


def _port(folder: Path) -> Port:
    rate = re.match(r"\d+(\.\d+)?", _read(folder / "rate"))
    active = _read(folder / "state").endswith("ACTIVE")
    return Port(folder.parents[1].name, active, float(rate[0]) if rate else 0, _read(folder / "link_layer"))


def read_devices(root: Path = Path("/")) -> Devices:
    fields = "index,name,compute_mode,mig.mode.current,driver_version"
    table, failure = _smi(f"--query-gpu={fields}", "--format=csv,noheader")
    gpus = _gpus(table)
    return Devices(
        gpus=gpus,
        smi_failure=failure,
        peers=_peers(_smi("topo", "-m")[0]) if gpus else {},
        nvlinks_gbs=_nvlinks(_smi("nvlink", "-s")[0]) if gpus else [],
        ports=[_port(folder) for folder in sorted(root.glob("sys/class/infiniband/*/ports/*"))],
        interfaces=sorted(path.name for path in root.glob("sys/class/net/*")),
        verbs=any(root.glob("dev/infiniband/uverbs*")),
        peer_mapping="PeerMappingOverride=1" in _read(root / "proc/driver/nvidia/params"),
        gdrcopy=any(root.glob("dev/gdrdrv")),
    )
