"""The deep_ep that this process would use, and its untuned rivals: importing, telling releases apart, and wrapping."""

import ast
import contextlib
import filecmp
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from epautotune.errors import RunError

PACKAGE_VARIABLE = "EPAUTOTUNE_DEEP_EP"
PACKAGES = ("deep_ep", "deep_ep_v25")  # SGLang ships 2.5 under the second name, to stand beside the first
_SUPPRESS = "EP_SUPPRESS_NCCL_CHECK"
_RUNTIME = re.compile(r"libnccl(-[0-9a-f]{8})?\.so(\.\d+)*")  # a wheel may add a hash to its own copy
_MAPS = Path("/proc/self/maps")
_V2_CLASSES = {"EPBuffer": "2.5", "ElasticBuffer": "2.1"}

Function = Callable[..., Any]
_REMOVED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by wrapper: what it had replaced


def package_name(backend: str = "") -> str:
    """Name the package that serves a back end. Of two that are installed, V2 takes the newer."""
    present = [name for name in PACKAGES if sys.modules.get(name) or importlib.util.find_spec(name)]
    return os.environ.get(PACKAGE_VARIABLE) or (present or PACKAGES[:1])[-1 if backend == "deepep-v2" else 0]


@contextlib.contextmanager
def sparing_plugins(name: str) -> Iterator[None]:
    """Surround DeepEP's import. Where a plugin would fail its NCCL check, the same check is made without plugins.

    DeepEP 2.x refuses a second NCCL, and takes every mapped file with `libnccl` in its path for one. That includes
    the network and tuner plugins of AWS and HPC-X, which NCCL maps when it makes its first communicator.
    """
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

    has_low_latency = has_v1  # it is a mode of that Buffer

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
        name = package_name(backend)
        with contextlib.nullcontext() if name in sys.modules else sparing_plugins(name):
            installed = Installed(importlib.import_module(name))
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


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Function, decorator: Function = lambda same: same) -> Iterator[Function]:
    """Have `around(function, *args, **kwargs)` stand in for a function of a class or module, and yield the wrapper.

    Someone else may wrap it in turn. Then ours stays in place afterwards, and only passes the calls on.
    """
    before, declared, active = vars(owner).get(name), inspect.getattr_static(owner, name), True
    function = declared.__func__ if isinstance(declared, classmethod) else getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs) if active else function(*args, **kwargs)

    # Not its attributes, by which torch.compile would go straight to the function.
    ours = functools.update_wrapper(decorator(wrapper), function, updated=())
    installed = type(declared)(ours) if isinstance(declared, classmethod | staticmethod) else ours
    setattr(owner, name, installed)
    try:
        yield ours
    finally:
        active, _REMOVED[ours] = False, before
        top = vars(owner).get(name)
        while inspect.isfunction(plain := getattr(top, "__func__", top)) and plain in _REMOVED:
            if (top := _REMOVED.pop(plain)) is None:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, top)


class ImportWatcher(ABC):
    """A finder that has `execute` run the modules that it awaits, which the other finders still find."""

    _finding = False
    awaited: Container[str]

    @abstractmethod
    def execute(self, run: Function, module: ModuleType) -> None: ...

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.awaited or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:  # a library may only be asking whether it exists, so nothing happens yet
            execute = functools.partial(self.execute, spec.loader.exec_module)
            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


@functools.cache
def pristine(kind: type) -> Any:
    """Return a copy of one of DeepEP's classes as its source defines it, which nobody can have wrapped.

    A wrapper need not tell what it wraps, so the class statement is run again, on the globals of its module.
    """
    packages = tuple(f"{name}." for name in (*PACKAGES, package_name()))
    for base in (base for base in kind.__mro__ if f"{base.__module__}.".startswith(packages)):
        module, defined = sys.modules[base.__module__], dict[str, Any]()
        tree = ast.parse(inspect.getsource(module))
        tree.body = [node for node in tree.body if _defines(node, base.__name__)]
        exec(compile(tree, inspect.getfile(module), "exec"), vars(module), defined)
        if base.__name__ in defined:
            return defined[base.__name__]
    raise RunError(f"{kind.__module__}.{kind.__name__} is not a class of DeepEP. Install DeepSeek's DeepEP.")


def _defines(node: ast.stmt, name: str) -> bool:
    """Tell whether a statement is that of the class, or one that changes how it is compiled."""
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__"
    return isinstance(node, ast.ClassDef) and node.name == name


# Frameworks import these transports whether they use them or not, so only a call of what builds their buffers counts.
LOW_LATENCY = "DeepEP's low-latency mode"
BUILDERS = {  # by module: the transport, and the function that builds its buffers
    "nccl.ep": ("NCCL EP", "Group.create"),
    "transformer_engine.pytorch.ep": ("Transformer Engine's NCCL EP", "ep_bootstrap"),
}


def installed_untuned() -> list[str]:
    """Name those whose modules are installed, without importing any."""
    return [title for name, (title, _) in BUILDERS.items() if _is_installed(*name.split("."))]


def _is_installed(package: str, *path: str) -> bool:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    return any(any(Path(folder).glob("/".join(path) + end)) for folder in folders for end in ("", ".*"))


def notice_calls(module: ModuleType, path: str, notice: Callable[[], object]) -> Callable[[], object]:
    """Have `notice` called before the function at a dotted path, if this version has it. Return the undo."""
    *parents, name = path.split(".")

    def noticed(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        notice()
        return function(*args, **kwargs)

    undo = contextlib.ExitStack()
    with contextlib.suppress(AttributeError, TypeError):  # a compiled class cannot be changed
        undo.enter_context(wrapped(functools.reduce(getattr, parents, module), name, noticed))
    return undo.close
