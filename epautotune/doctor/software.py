"""torch, DeepEP and their libraries, looked at in a child process, since a broken build can crash on import."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from epautotune.cluster.processes import python_running

IMPORT_TIMEOUT_S = 180
_MARK = "epautotune-facts "


@dataclass(frozen=True)
class Software:
    torch: str = ""
    cuda: str = ""
    nccl: str = ""
    visible_gpus: int = 0
    capability: list[int] = field(default_factory=list)
    release: str = ""  # of DeepEP; empty when it cannot be used
    build: str = ""
    location: str = ""
    has_v1: bool = False
    has_v2: bool = False
    internode_v1: bool = False  # V1 was built with NVSHMEM
    nvshmem: str = ""
    nvcc: bool = False
    failure: str = ""  # why torch, or else deep_ep, cannot be used


def read_software(backend: str = "") -> Software:
    """Inspect the DeepEP that a job with this [deepep] backend imports."""
    command = [*python_running(__name__), backend]
    try:
        done = subprocess.run(command, capture_output=True, timeout=IMPORT_TIMEOUT_S)
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"the import did not end in {IMPORT_TIMEOUT_S} s"
    else:
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"signal {-done.returncode}" if done.returncode < 0 else f"exit code {done.returncode}"
        failure = f"the import ended the process with {ending}{f': {last_words}' if last_words else ''}"
    facts = {"failure": failure}
    for line in re.findall(f"^{_MARK}(.*)", output.decode(errors="replace"), re.MULTILINE):
        facts |= json.loads(line)
    return Software(**facts)  # type: ignore[arg-type]


def _tell(**facts: Any) -> None:
    """Facts go out as they are learnt, so that a crash loses only the later ones."""
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)


def _tell_torch() -> None:
    import torch

    _tell(torch=torch.__version__, cuda=torch.version.cuda or "")
    if torch.cuda.is_available():
        _tell(visible_gpus=torch.cuda.device_count())
        _tell(nccl=".".join(map(str, torch.cuda.nccl.version()[:3])))
        _tell(capability=list(torch.cuda.get_device_capability(0)))


def _library_version(library: str, distribution: str) -> str:
    """From the name of the loaded file, or else from the wheel."""
    with contextlib.suppress(OSError):
        if loaded := re.search(rf"{library}\.so\.(\d+\.\d+\.\d+)", Path("/proc/self/maps").read_text(errors="replace")):
            return loaded[1]
    for cuda in ("cu13", "cu12"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(f"{distribution}-{cuda}")
    return ""


def _tell_deep_ep() -> None:
    from epautotune.transports.installed import find_deep_ep

    # torch reports the NCCL that it was compiled against, and DeepEP 2.x usually runs on a newer one.
    if nccl := _library_version("libnccl", "nvidia-nccl"):
        _tell(nccl=nccl)
    installed = find_deep_ep(sys.argv[1])
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    compilers = (os.environ.get("EP_JIT_NVCC_COMPILER") or "nvcc", f"{cuda_home}/bin/nvcc")
    _tell(
        release=installed.release,
        build=installed.build,
        location=str(Path(installed.module.__file__ or "").parent),
        has_v1=installed.has_v1,
        has_v2=installed.v2_class is not None,
        nvshmem=_library_version("libnvshmem_host", "nvidia-nvshmem"),
        nvcc=any(map(shutil.which, compilers)),
    )
    if installed.has_v1:
        with contextlib.suppress(RuntimeError):  # what a build without NVSHMEM raises
            installed.module.Config(20, 6, 256, 6, 128).get_rdma_buffer_size_hint(1024, 16)
            _tell(internode_v1=True)


if __name__ == "__main__":
    try:
        _tell_torch()
        _tell_deep_ep()
    except Exception as error:
        cause = error.__cause__ or error
        _tell(failure=f"{type(cause).__name__}: {cause}")
    else:
        _tell(failure="")
