"""The deep_ep that this process would use, and which back end to run on it."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from epautotune.errors import InputError, RunError
from epautotune.space.target import NVLINK_DOMAIN, BackendName
from epautotune.transports.importing import import_package, package_name
from epautotune.transports.unpatched import unpatched

_V2_CLASSES = {"EPBuffer": "2.5", "ElasticBuffer": "2.1"}


@dataclass(frozen=True)
class Installed:
    """Told apart by their classes: V1 releases have no version, and forks keep whatever number they started from."""

    module: ModuleType

    @property
    def v2_class(self) -> type | None:
        return next((getattr(self.module, name) for name in _V2_CLASSES if hasattr(self.module, name)), None)

    @property
    def has_v1(self) -> bool:
        return hasattr(self.module, "Buffer") and hasattr(self.module, "Config")

    @property
    def release(self) -> str:
        for name, release in _V2_CLASSES.items():
            if hasattr(self.module, name):
                return release
        return "1" if hasattr(self.module, "topk_idx_t") else "1.2.1"

    @property
    def compiled(self) -> Path | None:
        """The CUDA extension behind it."""
        extensions = (sys.modules.get(name) for name in (f"{self.module.__name__}._C", "deep_ep_cpp"))
        return next((Path(file) for module in extensions if (file := getattr(module, "__file__", None))), None)

    @property
    def build(self) -> str:
        """A fingerprint that is the same on every node with this build, wherever it is installed."""
        digest = hashlib.sha256(self.release.encode())
        if source := getattr(self.module, "__file__", None):
            # V2 compiles its kernels from these headers at run time.
            for file in sorted(f for f in Path(source).parent.rglob("*") if f.suffix in (".py", ".cuh")):
                digest.update(file.read_bytes())
        if self.compiled:
            digest.update(_head(self.compiled))
        return digest.hexdigest()[:12]

    def default_nvl_buffer(self, num_ranks: int) -> int | None:
        """The queue depth in the installed table. `Config` hides it, but its size hint grows with it."""
        buffer = unpatched(self.module.Buffer)
        try:
            config = buffer.get_dispatch_config(num_ranks)
        except AssertionError:
            raise InputError(
                f"the installed deep_ep has no default settings for {num_ranks} ranks. "
                "Upgrade it, or change [parallelism] expert_parallel_degree."
            ) from None
        growth = config.get_nvl_buffer_size_hint(2048, num_ranks) - config.get_nvl_buffer_size_hint(1024, num_ranks)
        slots, rest = divmod(growth, 1024 * max(buffer.num_sms // 2, 1) * min(num_ranks, NVLINK_DOMAIN))
        return None if rest else slots


def _head(binary: Path) -> bytes:
    """A library's size and first megabyte, which holds the linker's build id. Reading all of it would be slow."""
    with binary.open("rb") as file:
        return str(binary.stat().st_size).encode() + file.read(2**20)


def find_deep_ep(backend: str = "") -> Installed:
    """Import the DeepEP that serves a back end."""
    try:
        installed = Installed(import_package(package_name(for_v2=backend == "deepep-v2")))
    except Exception as error:  # 2.x raises AssertionError and more for a mismatched NCCL
        raise RunError(
            f"deep_ep cannot be imported ({type(error).__name__}: {error}). Build DeepEP for this torch and CUDA "
            '(`epautotune doctor` checks what it needs), or set [deepep] backend = "torch".'
        ) from error
    if not installed.has_v1 and installed.v2_class is None:
        where = getattr(installed.module, "__file__", None) or list(getattr(installed.module, "__path__", []))
        raise RunError(
            f"the deep_ep at {where} has none of Buffer, ElasticBuffer and EPBuffer, so it is not DeepSeek's DeepEP. "
            'Build that from its repository, or set [deepep] backend = "torch".'
        )
    return installed


def choose_backend(asked: str, on_gpu: bool, num_ranks: int) -> tuple[BackendName, Installed | None]:
    """The back end for a [deepep] backend value. One rank has nobody to send to, so `auto` needs no DeepEP there."""
    if asked == "torch" or (asked == "auto" and (not on_gpu or num_ranks == 1)):
        return "torch", None
    installed = find_deep_ep(asked)
    if asked == "deepep-v1" and not installed.has_v1:
        raise InputError(
            f'[deepep] backend = "deepep-v1", but the installed DeepEP ({installed.release}) has no V1 Buffer. '
            'Set backend = "deepep-v2".'
        )
    if asked == "deepep-v2" and installed.v2_class is None:
        raise InputError(
            '[deepep] backend = "deepep-v2", but the installed DeepEP has neither ElasticBuffer nor EPBuffer. '
            'Install DeepEP 2.x, or set backend = "deepep-v1".'
        )
    return ("deepep-v1" if installed.has_v1 and asked != "deepep-v2" else "deepep-v2"), installed
