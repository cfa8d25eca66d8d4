"""Findings about environment variables."""

from collections.abc import Iterator, Mapping

from epautotune.doctor.devices import Devices
from epautotune.doctor.finding import Finding, ok, warning
from epautotune.reports.report import listed

_SWITCHES = {
    "CUDA_LAUNCH_BLOCKING": "makes every launch wait, which ruins timings",
    "NCCL_P2P_DISABLE": "keeps NCCL off NVLink",
    "NCCL_IB_DISABLE": "keeps NCCL off InfiniBand and RoCE",
    "EP_DISABLE_GIN": "keeps DeepEP V2 off RDMA",
    "EP_SUPPRESS_NCCL_CHECK": "hides a mismatch between torch's NCCL and DeepEP's",
}
_OVERWRITTEN = (
    "NVSHMEM_IBGDA_NUM_RC_PER_PE",
    "NVSHMEM_DISABLE_P2P",
    "NVSHMEM_MAX_TEAMS",
    "NVSHMEM_DISABLE_NVLS",
    "NVSHMEM_CUMEM_GRANULARITY",
)
_ROCE_ONLY = ("NVSHMEM_IB_TRAFFIC_CLASS", "NCCL_IB_TC")
_NICS = ("NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING", "NCCL_IB_HCA", "EP_NIC_NAME")
_INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME")


def _unmatched(value: str, present: list[str]) -> list[str]:
    """Entries are `name[:port]`. A leading `^` excludes them, and without a leading `=` they are prefixes."""
    if value.startswith("^"):
        return []
    exact = value.startswith("=")
    names = [entry.strip().partition(":")[0] for entry in value.removeprefix("=").split(",")]
    return [name for name in names if not any(one == name if exact else one.startswith(name) for one in present)]


def _suspicious(env: Mapping[str, str], devices: Devices) -> Iterator[tuple[str, str, str]]:
    for name, effect in _SWITCHES.items():
        if env.get(name, "0") not in ("", "0") and (name != "EP_DISABLE_GIN" or devices.active_ports):
            yield name, effect, "Unset it, unless you need exactly that."
    for name in _OVERWRITTEN:
        if env.get(name):
            yield name, "has no effect, as DeepEP V1 overwrites it", "Unset it."
    if {port.link_layer for port in devices.active_ports} == {"InfiniBand"}:
        for name in _ROCE_ONLY:
            if env.get(name):
                yield name, "is for RoCE, and has crashed the start-up on InfiniBand", "Unset it."
    nics = [port.device for port in devices.active_ports]
    for names, present, kind in ((_NICS, nics, "active RDMA device"), (_INTERFACES, devices.interfaces, "interface")):
        for name in names:
            missing = _unmatched(env[name], present) if env.get(name) else []
            if missing:
                remedy = f"Choose from {listed(present)}." if present else "Unset it on this machine."
                yield name, f"names {listed(missing)}, and this node has no such {kind}", remedy


def check_variables(env: Mapping[str, str], devices: Devices) -> list[Finding]:
    found = [warning("Variables", f"{name}={env[name]} {text}", fix) for name, text, fix in _suspicious(env, devices)]
    return found or [ok("Variables", "none is suspicious")]
