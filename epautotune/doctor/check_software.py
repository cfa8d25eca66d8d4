"""Findings about torch, DeepEP and the transport under it."""

import re
from collections.abc import Iterator

from epautotune.doctor.devices import Devices
from epautotune.doctor.finding import Finding, error, ok, warning
from epautotune.doctor.software import Software

MIN_NVSHMEM = "3.3.9"
NEW_NVSHMEM = "3.5.19"  # lays out its queue pairs in a way that only the last V1 commit knows
MIN_V2_NCCL = "2.30.4"
MIN_V2_TORCH = "2.10"

_BUILD = "Build DeepEP from github.com/deepseek-ai/DeepEP with this Python, torch and CUDA"
_IMPORT_REMEDIES = {
    r"No module named 'deep_ep'": f'{_BUILD}. Until then, backend = "torch" works.',
    r"No module named 'deep_ep(_cpp|\._C)'": (
        "Python found DeepEP's source without its compiled part. Leave the source folder, or install it again."
    ),
    r"not DeepSeek's": f"Uninstall that package. {_BUILD}.",
    r"libnvshmem": "Add NVSHMEM's lib folder to LD_LIBRARY_PATH.",
    r"NCCL|libnccl": (
        f"Make torch and DeepEP load the same NCCL, {MIN_V2_NCCL} or later: install one nvidia-nccl wheel, and take "
        "other copies out of LD_LIBRARY_PATH and LD_PRELOAD."
    ),
    r"undefined symbol": "DeepEP was built against another torch or CUDA. Build it again in this environment.",
    r"libcu\w+\.so": "Use a node with the NVIDIA driver, and the CUDA version that DeepEP was built with.",
    r"^AssertionError: $": "DeepEP 2.x needs the CUDA toolkit at run time. Set CUDA_HOME, or put nvcc on PATH.",
}


def _older(version: str, least: str) -> bool:
    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:3]]

    return bool(version) and numbers(version) < numbers(least)


def check_software(software: Software, devices: Devices) -> Iterator[Finding]:
    if not software.torch:
        yield error("torch", f"cannot be imported ({software.failure})", "Install torch again in this environment.")
        return
    cuda = f"for CUDA {software.cuda}" if software.cuda else "without CUDA"
    if devices.gpus and not software.visible_gpus:
        remedy = "Install a torch built for a CUDA that this driver supports, and check CUDA_VISIBLE_DEVICES."
        yield error("torch", f"{software.torch}, {cuda}, sees none of the {len(devices.gpus)} GPUs", remedy)
    else:
        yield ok("torch", f"{software.torch}, {cuda}")
    if not software.release:
        remedies = (remedy for pattern, remedy in _IMPORT_REMEDIES.items() if re.search(pattern, software.failure))
        level = error if software.visible_gpus else warning
        yield level("DeepEP", f"cannot be used ({software.failure})", next(remedies, f"{_BUILD}."))
        return
    generations = " and ".join(name for name, has in (("V1", software.has_v1), ("V2", software.has_v2)) if has)
    yield ok("DeepEP", f"release {software.release} with {generations}, build {software.build}, in {software.location}")
    if software.has_v1:
        yield from _check_v1(software, devices)
    if software.has_v2:
        yield from _check_v2(software)


def _check_v1(software: Software, devices: Devices) -> Iterator[Finding]:
    if not software.internode_v1:
        remedy = f"For more than 8 ranks, install NVSHMEM {MIN_NVSHMEM} or later and build DeepEP again."
        yield warning("NVSHMEM", "DeepEP was built without it, so V1 runs on one node only", remedy)
        return
    if _older(software.nvshmem, MIN_NVSHMEM):
        remedy = f"Install {MIN_NVSHMEM} or later and build DeepEP again, unless this copy has DeepEP's patch."
        yield warning("NVSHMEM", f"{software.nvshmem} is older than DeepEP supports", remedy)
    elif software.nvshmem and not _older(software.nvshmem, NEW_NVSHMEM) and software.release != "1":
        remedy = f'Build with NVSHMEM {MIN_NVSHMEM} to 3.4.5, or DeepEP at 567632d, or set backend = "deepep-v2".'
        yield warning("NVSHMEM", f"with {software.nvshmem}, this release's V1 is reported to hang across nodes", remedy)
    else:
        yield ok("NVSHMEM", software.nvshmem or "DeepEP was built with it; its version cannot be read")
    if devices.peer_mapping or devices.gdrcopy:
        yield ok("IBGDA", "enabled in the driver" if devices.peer_mapping else "assisted by the CPU, through GDRCopy")
    else:
        yield warning(
            "IBGDA",
            "the driver lacks PeerMappingOverride=1 and there is no /dev/gdrdrv, so V1 cannot cross nodes",
            'Have the driver loaded with NVreg_EnableStreamMemOPs=1 NVreg_RegistryDwords="PeerMappingOverride=1;"'
            ", or load GDRCopy's gdrdrv. In a container, mount /dev/gdrdrv.",
        )


def _check_v2(software: Software) -> Iterator[Finding]:
    # A release that also has V1 still works without these.
    level = error if software.visible_gpus and not software.has_v1 else warning
    if _older(software.nccl, MIN_V2_NCCL):
        remedy = f"Install an nvidia-nccl wheel of {MIN_V2_NCCL} or later and build DeepEP again."
        yield level("NCCL", f"{software.nccl} is too old for V2", remedy)
    elif software.nccl:
        yield ok("NCCL", software.nccl)
    else:
        yield level("NCCL", "not found, and V2 runs on it", "Install a CUDA build of torch.")
    if _older(software.torch, MIN_V2_TORCH):
        yield level("torch", f"{software.torch} is too old for V2", f"Install torch {MIN_V2_TORCH} or later.")
    if not software.nvcc:
        yield level("nvcc", "not found, and V2 compiles kernels at run time", "Set CUDA_HOME, or put nvcc on PATH.")
    if software.capability and software.capability < [9, 0]:
        found = ".".join(map(str, software.capability))
        yield level("GPUs", f"compute capability {found} is too old for V2", "Use Hopper or later, or DeepEP V1.")
