"""What a node has: GPUs and NICs, read from NVML and sysfs, and its software. What cannot be read is empty."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import pynvml

from epautotune.cluster.placement import Port, domain_of, gpu_fabric, read_attribute, read_ports
from epautotune.cluster.processes import describe_exit, python_running
from epautotune.results.benchmark import Links
from epautotune.transports.checks import Software, library_version
from epautotune.transports.installed import find_deep_ep, installed_untuned
from epautotune.transports.registry import TRANSPORTS

NVML_TIMEOUT_S = 20
_RESTRICTIONS = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "Exclusive_Process",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "Prohibited",
}


@dataclass(frozen=True)
class GpuState:
    index: int
    name: str
    restriction: str  # its compute mode, if that keeps a second process out
    mig: bool
    driver: str
    nvlinks_gbs: list[float]  # its active links
    domain: str | None = None  # NVLink's, if that reaches other hosts


@dataclass(frozen=True)
class Devices:
    gpus: list[GpuState] = field(default_factory=list)
    nvml_failure: str = ""  # what NVML said, where it exists and fails
    peers: dict[tuple[int, int], bool] = field(default_factory=dict)  # whether NVLink joins them
    installed_gpus: int = 0  # with those that a job's cgroup hides from NVML
    ports: list[Port] = field(default_factory=list)
    switch_ports: list[Port] = field(default_factory=list)  # they manage the NVSwitches, and are no NICs
    interfaces: list[str] = field(default_factory=list)
    verbs: bool = False  # the RDMA device files exist
    peer_mapping: bool = False  # the driver option that IBGDA needs
    gdrcopy: bool = False
    imex: bool = False  # a channel exists, through which hosts share fabric memory

    @property
    def active_ports(self) -> list[Port]:
        return [port for port in self.ports if port.active]

    @property
    def only_infiniband(self) -> bool:
        return {port.link_layer for port in self.active_ports} == {"InfiniBand"}

    def links(self) -> Links:
        """Return one GPU's link rates. It has a whole number of the fabric's ports, or a share of one."""
        nvl_gbs = median(sum(gpu.nvlinks_gbs) for gpu in self.gpus) if self.gpus else 0
        (ports, gbits), gpus = gpu_fabric(self.active_ports), max(self.installed_gpus, len(self.gpus))
        rdma_gbs = gbits / 8 * (ports // gpus or ports / gpus) if gpus else gbits / 8
        return Links(nvl_gbs=nvl_gbs or None, rdma_gbs=rdma_gbs or None)


def _gpu(index: int, handle: Any) -> GpuState:
    mig, links = False, []
    with contextlib.suppress(pynvml.NVMLError):  # a GPU without MIG
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):  # a link that this GPU lacks
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                # Which of the two a GPU answers depends on its generation.
                fields = [(pynvml.NVML_FI_DEV_NVLINK_GET_SPEED, link), pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON]
                speeds = pynvml.nvmlDeviceGetFieldValues(handle, fields)
                links.append(next((mbs.value.uiVal / 1e3 for mbs in speeds if not mbs.nvmlReturn), 0.0))
    restriction = _RESTRICTIONS.get(pynvml.nvmlDeviceGetComputeMode(handle), "")
    name, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
    return GpuState(index, name, restriction, mig, driver, links, domain_of(handle))


def _ask_nvml(answers: dict[str, Any]) -> None:
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        answers["gpus"] = [_gpu(index, handle) for index, handle in enumerate(handles)]
        with contextlib.suppress(pynvml.NVMLError):
            pairs, link = itertools.combinations(enumerate(handles), 2), pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = {(a, b): pynvml.nvmlDeviceGetP2PStatus(one, other, link) for (a, one), (b, other) in pairs}
            answers["peers"] = {pair: found == pynvml.NVML_P2P_STATUS_OK for pair, found in status.items()}
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        answers["nvml_failure"] = "" if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)


def read_devices(root: Path = Path("/")) -> Devices:
    answers: dict[str, Any] = {}
    asking = threading.Thread(target=_ask_nvml, args=[answers], daemon=True)  # a wedged driver never answers
    asking.start()
    asking.join(NVML_TIMEOUT_S)
    ports, on_bus = read_ports(root), root.glob("sys/bus/pci/devices/*")
    kinds = [(read_attribute(pci / "vendor"), read_attribute(pci / "class")) for pci in on_bus]
    return Devices(
        **({"nvml_failure": f"no answer in {NVML_TIMEOUT_S} s"} if asking.is_alive() else answers),
        installed_gpus=kinds.count(("0x10de", "0x030200")),  # NVIDIA's 3D controllers
        ports=[port for port in ports if not port.manages_nvswitch],
        switch_ports=[port for port in ports if port.manages_nvswitch],
        interfaces=sorted(path.name for path in root.glob("sys/class/net/*")),
        verbs=any(root.glob("dev/infiniband/uverbs*")),
        peer_mapping="PeerMappingOverride=1" in read_attribute(root / "proc/driver/nvidia/params"),
        gdrcopy=any(root.glob("dev/gdrdrv")),
        imex=any(root.glob("dev/nvidia-caps-imex-channels/channel*")),
    )


# torch, DeepEP and their libraries are looked at in a child process, since a broken build can crash on import.
IMPORT_TIMEOUT_S = 180
CHECKS = {name: transport.checks for name, transport in TRANSPORTS.items() if transport.checks}
_MARK = "epautotune-facts "


def read_software(backend: str = "") -> Software:
    """Inspect the DeepEP that a job with this [deepep] backend imports."""
    command = [*python_running(__name__), backend]
    try:
        done = subprocess.run(command, capture_output=True, timeout=IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"the import did not end in {IMPORT_TIMEOUT_S} s"
    else:
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        failure = f"the importing process {describe_exit(done.returncode)}{f': {last_words}' if last_words else ''}"
    facts: dict[str, Any] = {"failure": failure}
    for line in re.findall(f"^{_MARK}(.*)", output.decode(errors="replace"), re.MULTILINE):
        facts |= json.loads(line)
    return Software(**facts)


def _tell(**facts: Any) -> None:
    """Print facts as they are learnt, so that a crash loses only the later ones."""
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)


def _inspect(backend: str) -> None:
    import torch

    _tell(torch=torch.__version__, cuda=torch.version.cuda or "")
    if torch.cuda.is_available():
        _tell(visible_gpus=torch.cuda.device_count())
        _tell(nccl=".".join(map(str, torch.cuda.nccl.version()[:3])))
        _tell(capability=list(torch.cuda.get_device_capability(0)))
    _tell(untuned=installed_untuned())
    # torch reports the NCCL that it was compiled against, and DeepEP often runs on a newer one.
    if nccl := library_version("libnccl", "nvidia-nccl"):
        _tell(nccl=nccl)
    installed = find_deep_ep(backend)
    facts = {name: checks.inspect(installed) for name, checks in CHECKS.items()}
    _tell(release=installed.release, build=installed.build, location=str(Path(installed.module.__file__ or "").parent))
    _tell(low_latency=installed.has_low_latency)
    _tell(transports={name: own for name, own in facts.items() if own is not None})


if __name__ == "__main__":
    try:
        _inspect(sys.argv[1])
        _tell(failure="")
    except Exception as error:
        cause = error.__cause__ or error
        _tell(failure=f"{type(cause).__name__}: {cause}")
