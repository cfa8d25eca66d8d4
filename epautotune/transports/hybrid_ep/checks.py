"""What Hybrid-EP needs of its build and its machine, for `doctor` and before a buffer is built."""

import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from epautotune.transports.checks import Checks, Devices, Finding, Software, error, ok, warning
from epautotune.transports.hybrid_ep.spec import DOMAIN_VARIABLE, age_problem, variable_problems
from epautotune.transports.installed import Installed

REBUILD = "Build it with HYBRID_EP_MULTINODE=1, or keep each expert-parallel group within one NVLink domain."
_EXTENSION = "hybrid_ep_cpp"
_ONE_DOMAIN_MARK = b"Please rebuild with HYBRID_EP_MULTINODE"  # a message that other builds leave out


def is_for_one_domain() -> bool:
    """Tell whether the imported extension was built without its RDMA code."""
    file = getattr(sys.modules.get(_EXTENSION), "__file__", None)
    if not file or not file.endswith(".so"):
        return False
    with open(file, "rb") as binary, mmap.mmap(binary.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_ONE_DOMAIN_MARK) >= 0


def ranks_in_domain(group: Any) -> int:
    """Ask the extension what its constructor will find, which is collective. 0 if there is no extension to ask."""
    if DOMAIN_VARIABLE in os.environ:
        return int(os.environ[DOMAIN_VARIABLE])
    extension = sys.modules.get(_EXTENSION)
    return int(extension.ExtendedMemoryAllocator().detect_accessible_ranks(group)) if extension else 0


def _inspect(installed: Installed) -> dict[str, Any] | None:
    if installed.release != "hybrid":
        return None
    nvcc = f"{os.environ.get('CUDA_HOME', '')}/bin/nvcc"  # it looks nowhere else
    return {"nvcc": bool(shutil.which(nvcc)), "one_domain": is_for_one_domain(), "too_old": age_problem(installed)}


def _findings(
    software: Software, devices: Devices, nvcc: bool, one_domain: bool, too_old: str | None
) -> Iterator[Finding]:
    # Most are warnings, as the same package's V1 works without them.
    if too_old:
        yield warning("Hybrid-EP", too_old, "Build a later commit of the branch.")
    if not nvcc:
        yield warning("nvcc", "not under CUDA_HOME, and Hybrid-EP compiles kernels at run time", "Set CUDA_HOME.")
    if software.capability and software.capability < [9, 0]:
        found = ".".join(map(str, software.capability))
        yield warning("GPUs", f"compute capability {found} is too old for Hybrid-EP", "Use Hopper or later.")
    if one_domain and devices.active_ports:
        yield warning("Hybrid-EP", "built for one NVLink domain, and aborts on a wider group", REBUILD)
    elif one_domain:
        yield ok("Hybrid-EP", "built for one NVLink domain")
    for problem in variable_problems():
        text, _, remedy = problem.rpartition(". ")
        yield error("Hybrid-EP", text, f"{remedy}.")


CHECKS = Checks(_inspect, _findings, lambda devices: {}, {})
