"""Importing DeepEP's package, also in a process that has used NCCL already.

At import DeepEP 2.x refuses a second NCCL, and takes every mapped file with `libnccl` in its path for one. That
includes the network and tuner plugins of AWS and HPC-X, which NCCL maps when it makes its first communicator.
"""

import contextlib
import filecmp
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

PACKAGE_VARIABLE = "EPAUTOTUNE_DEEP_EP"
PACKAGES = ("deep_ep", "deep_ep_v25")  # SGLang ships 2.5 under the second name, to stand beside the first
_SUPPRESS = "EP_SUPPRESS_NCCL_CHECK"
_RUNTIME = re.compile(r"libnccl(-[0-9a-f]{8})?\.so(\.\d+)*")  # a wheel may add a hash to its own copy
_MAPS = Path("/proc/self/maps")


def package_name(backend: str = "") -> str:
    """Name the package that serves a back end. Of two that are installed, V2 takes the newer."""
    present = [name for name in PACKAGES if sys.modules.get(name) or importlib.util.find_spec(name)]
    return os.environ.get(PACKAGE_VARIABLE) or (present or PACKAGES[:1])[-1 if backend == "deepep-v2" else 0]


def import_package(name: str) -> ModuleType:
    if name in sys.modules:
        return importlib.import_module(name)
    with sparing_plugins(name):
        return importlib.import_module(name)


@contextlib.contextmanager
def sparing_plugins(name: str) -> Iterator[None]:
    """Surround DeepEP's import. Where a plugin would fail its NCCL check, the same check is made without plugins."""
    mapped = _mapped_nccl_files()
    runtimes = [path for path in mapped if _RUNTIME.fullmatch(path.name)]
    if runtimes == mapped or os.environ.get(_SUPPRESS, "0") != "0":
        yield
        return
    os.environ[_SUPPRESS] = "1"
    try:
        yield
    finally:
        del os.environ[_SUPPRESS]
    module = sys.modules[name]
    if hasattr(module, "check_nccl_so") and (problem := _nccl_problem(runtimes, Path(module.find_nccl_root()))):
        del sys.modules[name]  # as after any failed import, so that the next one is checked too
        raise ImportError(problem)


def _mapped_nccl_files() -> list[Path]:
    lines = _MAPS.read_text(errors="replace").splitlines() if _MAPS.exists() else []
    return sorted({Path(line.split(maxsplit=5)[-1].removesuffix(" (deleted)")) for line in lines if "libnccl" in line})


def _nccl_problem(runtimes: list[Path], root: Path) -> str | None:
    """Say what is wrong with the loaded NCCL, starting with DeepEP's words, which users search for."""
    if len(runtimes) > 1:
        return f"Duplicate NCCL runtime: this process has loaded both {runtimes[0]} and {runtimes[1]}"
    linked = min(root.glob("lib/libnccl.so*"), default=None)
    if linked is None:
        return f"No libnccl.so found in {root / 'lib'}, where DeepEP looks for it"
    if runtimes and not (runtimes[0].samefile(linked) or filecmp.cmp(runtimes[0], linked, shallow=False)):
        return f"Invalid NCCL versions: this process has loaded {runtimes[0]}, and DeepEP uses {linked}"
    return None
