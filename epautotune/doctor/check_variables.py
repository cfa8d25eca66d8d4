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


def _entries(value: str) -> list[str]:
    return [entry.strip().partition(":")[0] for entry in value.lstrip("^=").split(",")]


def _matches(value: str, entry: str, device: str) -> bool:
    return device == entry if value.removeprefix("^").startswith("=") else device.startswith(entry)


def selects(value: str, device: str) -> bool:
    """Apply a list of `name[:port]` entries: prefixes, or exact after `=`, and excluded after `^`."""
    return any(_matches(value, entry, device) for entry in _entries(value) if entry) != value.startswith("^")


def _unmatched(value: str, present: list[str]) -> list[str]:
    wanted = [] if value.startswith("^") else _entries(value)
    return [entry for entry in wanted if not any(_matches(value, entry, device) for device in present)]


def _suspicious(env: Mapping[str, str], devices: Devices) -> Iterator[tuple[str, str, str]]:
    unwanted = {name: (effect, UNSET) for name, effect in _SWITCHES.items()}
    if devices.only_infiniband:
        unwanted["NCCL_IB_TC"] = ROCE_ONLY
    if env.get("NCCL_GIN_TYPE") == "5" and env.get("NCCL_SYM_GIN_KERNELS_ENABLE") != "0":
        effect = "alone is reported to fail on EFA with `GIN strong signals are required`"
        unwanted["NCCL_GIN_TYPE"] = effect, "Set NCCL_SYM_GIN_KERNELS_ENABLE=0 too."
    for checks in CHECKS.values():
        unwanted |= checks.variables(devices)
    for name, (effect, remedy) in unwanted.items():
        if env.get(name) and (env[name], remedy) != ("0", UNSET):  # 0 turns a switch off
            yield name, effect, remedy
    nics = [port.device for port in devices.active_ports]
    for names, present, kind in ((_NICS, nics, "active RDMA device"), (_INTERFACES, devices.interfaces, "interface")):
        for name in names:
            missing = _unmatched(env[name], present) if env.get(name) else []
            switches = [port.device for port in devices.switch_ports if port.device in missing]
            if missing:
                remedy = f"Choose from {listed(present)}." if present else "Unset it on this machine."
                why = "which only manage the NVSwitches" if switches else f"and this node has no such {kind}"
                yield name, f"names {listed(switches or missing)}, {why}", remedy


def check_variables(env: Mapping[str, str], devices: Devices) -> list[Finding]:
    found = [warning("Variables", f"{name}={env[name]} {text}", fix) for name, text, fix in _suspicious(env, devices)]
    return found or [ok("Variables", "none is suspicious")]
