"""Findings about environment variables."""

from collections.abc import Iterator, Mapping

from epautotune.doctor.devices import Devices
from epautotune.doctor.software import CHECKS
from epautotune.reports.report import listed
from epautotune.transports.checks import ROCE_ONLY, UNSET, Finding, ok, warning

_SWITCHES = {
    "CUDA_LAUNCH_BLOCKING": "makes every launch wait, which ruins timings",
    "NCCL_P2P_DISABLE": "keeps NCCL off NVLink",
    "NCCL_IB_DISABLE": "keeps NCCL off InfiniBand and RoCE",
}
_NICS = ["NCCL_IB_HCA", *(name for checks in CHECKS.values() for name in checks.nic_variables)]
_INTERFACES = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"]
_INTERFACES += [name for checks in CHECKS.values() for name in checks.interface_variables]


def _unmatched(value: str, present: list[str]) -> list[str]:
    """Return the `name[:port]` entries that match nothing: prefixes, or exact after `=`, or excluded after `^`."""
    if value.startswith("^"):
        return []
    exact = value.startswith("=")
    names = [entry.strip().partition(":")[0] for entry in value.removeprefix("=").split(",")]
    return [name for name in names if not any(one == name if exact else one.startswith(name) for one in present)]


def _suspicious(env: Mapping[str, str], devices: Devices) -> Iterator[tuple[str, str, str]]:
    unwanted = {name: (effect, UNSET) for name, effect in _SWITCHES.items()}
    if devices.only_infiniband:
        unwanted["NCCL_IB_TC"] = ROCE_ONLY
    for checks in CHECKS.values():
        unwanted |= checks.variables(devices)
    for name, (effect, remedy) in unwanted.items():
        if env.get(name) and (env[name], remedy) != ("0", UNSET):  # 0 turns a switch off
            yield name, effect, remedy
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
