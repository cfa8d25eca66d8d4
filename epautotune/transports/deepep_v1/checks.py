"""`doctor`'s checks of what DeepEP V1 crosses nodes with: NVSHMEM and IBGDA."""

from collections.abc import Iterator
from typing import Any

from epautotune.transports.checks import Checks, Devices, Finding, Software, library_version, ok, older, warning
from epautotune.transports.installed import Installed

MIN_NVSHMEM = "3.3.9"
NEW_NVSHMEM = "3.5.19"  # lays out its queue pairs in a way that only the last V1 commit knows
_OVERWRITTEN = ("IBGDA_NUM_RC_PER_PE", "DISABLE_P2P", "MAX_TEAMS", "DISABLE_NVLS", "CUMEM_GRANULARITY")


def _inspect(installed: Installed) -> dict[str, Any] | None:
    if not installed.has_v1:
        return None
    try:
        installed.module.Config(20, 6, 256, 6, 128).get_rdma_buffer_size_hint(1024, 16)
    except RuntimeError:  # what a build without NVSHMEM raises
        return {"internode": False, "nvshmem": ""}
    return {"internode": True, "nvshmem": library_version("libnvshmem_host", "nvidia-nvshmem")}


def _findings(software: Software, devices: Devices, internode: bool, nvshmem: str) -> Iterator[Finding]:
    if not internode:
        remedy = f"For more than 8 ranks, install NVSHMEM {MIN_NVSHMEM} or later and build DeepEP again."
        yield warning("NVSHMEM", "DeepEP was built without it, so V1 runs on one node only", remedy)
        return
    if older(nvshmem, MIN_NVSHMEM):
        remedy = f"Install {MIN_NVSHMEM} or later and build DeepEP again, unless this copy has DeepEP's patch."
        yield warning("NVSHMEM", f"{nvshmem} is older than DeepEP supports", remedy)
    elif nvshmem and not older(nvshmem, NEW_NVSHMEM) and software.release != "1":
        remedy = f'Build with NVSHMEM {MIN_NVSHMEM} to 3.4.5, or DeepEP at 567632d, or set backend = "deepep-v2".'
        yield warning("NVSHMEM", f"with {nvshmem}, this release's V1 is reported to hang across nodes", remedy)
    else:
        yield ok("NVSHMEM", nvshmem or "DeepEP was built with it; its version cannot be read")
    if devices.peer_mapping or devices.gdrcopy:
        yield ok("IBGDA", "enabled in the driver" if devices.peer_mapping else "assisted by the CPU, through GDRCopy")
    else:
        yield warning(
            "IBGDA",
            "the driver lacks PeerMappingOverride=1 and there is no /dev/gdrdrv, so V1 cannot cross nodes",
            'Have the driver loaded with NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords="PeerMappingOverride=1;"'
            ", or load GDRCopy's gdrdrv. In a container, mount /dev/gdrdrv.",
        )


def _variables(devices: Devices) -> dict[str, tuple[str, str]]:
    return {f"NVSHMEM_{name}": ("has no effect, as DeepEP V1 overwrites it", "Unset it.") for name in _OVERWRITTEN}


CHECKS = Checks(
    _inspect,
    _findings,
    _variables,
    import_remedies={"libnvshmem": "Add NVSHMEM's lib folder to LD_LIBRARY_PATH."},
    nic_variables=("NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING"),
    roce_variables=("NVSHMEM_IB_TRAFFIC_CLASS",),
    nic_list="NVSHMEM_HCA_LIST",
    interface_variables=("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",),
)
