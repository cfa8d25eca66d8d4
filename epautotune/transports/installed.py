"""The deep_ep that this process would use, told apart by its classes."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from epautotune.errors import RunError
from epautotune.transports.importing import import_package, package_name

_V2_CLASSES = {"EPBuffer": "2.5", "ElasticBuffer": "2.1"}


@dataclass(frozen=True)
class Installed:
    """An imported DeepEP. V1 releases have no version, and forks keep whatever number they started from."""

    module: ModuleType

    @property
    def v2_class(self) -> type | None:
        return next((getattr(self.module, name) for name in _V2_CLASSES if hasattr(self.module, name)), None)

    @property
    def has_v1(self) -> bool:
        return hasattr(self.module, "Buffer") and hasattr(self.module, "Config")

    @property
    def has_low_latency(self) -> bool:
        return self.has_v1  # it is a mode of that Buffer

    @property
    def imitation(self) -> str:
        """Name the other library, if this is its stand-in for DeepEP. It has V1's calls, and rules of its own."""
        origin = getattr(getattr(self.module, "Config", None), "__module__", "")
        return "UCCL-EP" if origin.startswith("uccl") or hasattr(self.module, "initialize_uccl") else ""

    @property
    def release(self) -> str:
        for name, release in _V2_CLASSES.items():
            if hasattr(self.module, name):
                return release
        if hasattr(self.module, "HybridEPBuffer"):
            return "hybrid"
        return "1" if hasattr(self.module, "topk_idx_t") else "1.2.1"

    @property
    def compiled(self) -> Path | None:
        """Find the CUDA extension behind it."""
        return _extension(f"{self.module.__name__}._C") or _extension("deep_ep_cpp")

    @property
    def build(self) -> str:
        """Make a fingerprint that is the same on every node with this build, wherever it is installed."""
        digest = hashlib.sha256(self.release.encode())
        if source := getattr(self.module, "__file__", None):
            # V2 and Hybrid-EP compile their kernels from these headers at run time.
            for file in sorted(f for f in Path(source).parent.rglob("*") if f.suffix in (".py", ".cuh")):
                digest.update(file.read_bytes())
        second = _extension("hybrid_ep_cpp") if self.release == "hybrid" else None
        for extension in filter(None, (self.compiled, second)):
            # The first megabyte holds the linker's build id, and reading it all would be slow.
            with extension.open("rb") as binary:
                digest.update(str(extension.stat().st_size).encode() + binary.read(2**20))
        return digest.hexdigest()[:12]


def _extension(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file) if file else None


def find_deep_ep(backend: str = "") -> Installed:
    """Import the DeepEP that serves a back end."""
    try:
        installed = Installed(import_package(package_name(backend)))
    except Exception as error:  # 2.x raises AssertionError and more for a mismatched NCCL
        raise RunError(
            f"deep_ep cannot be imported ({type(error).__name__}: {error}). Build DeepEP for this torch and CUDA "
            '(`epautotune doctor` checks what it needs), or set [deepep] backend = "torch".'
        ) from error
    if installed.imitation:
        raise RunError(
            f"the deep_ep at {installed.module.__file__} is {installed.imitation}'s stand-in for DeepEP, which "
            "epautotune does not tune: settings that are safe on DeepEP may hang on it. Install DeepSeek's DeepEP, or "
            'set [deepep] backend = "torch". With EPAUTOTUNE_DISABLE=1 a framework runs on its own settings.'
        )
    if not installed.has_v1 and installed.v2_class is None:
        where = getattr(installed.module, "__file__", None) or list(getattr(installed.module, "__path__", []))
        raise RunError(
            f"the deep_ep at {where} has none of Buffer, ElasticBuffer and EPBuffer, so it is not DeepSeek's DeepEP. "
            'Build that from its repository, or set [deepep] backend = "torch".'
        )
    return installed
