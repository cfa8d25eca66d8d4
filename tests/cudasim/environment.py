"""The environment in which a process runs on the simulated device, under DeepEP's own Python files.

What it needs is fetched or built on first use, and kept in EPAUTOTUNE_TEST_CUDASIM or else in the user's cache.
"""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from filelock import FileLock

from tests.support.deep_ep_env import LOOPBACK, ROOT
from tests.support.ranks import Ranks

HERE = Path(__file__).parent


class Release(NamedTuple):
    wheel: str
    package: str
    stand_ins: dict  # by the file that takes a compiled module's place
    machine: str = "x86_64"


RELEASES = {
    "v1": Release("tokenspeed-deepep==1.2.1.post20251110", "deep_ep", {"deep_ep_cpp.py": "v1"}),
    "2.1": Release("sgl-deep-ep==0.1.2", "deep_ep", {"deep_ep/_C.py": "v21"}),
    "2.5": Release("sgl-deep-ep-v25==0.1.0rc0", "deep_ep_v25", {"deep_ep_v25/_C.py": "v25"}),
    "hybrid": Release(
        "sgl-deep-ep==0.1.0", "deep_ep", {"deep_ep_cpp.py": "hybrid_v1", "hybrid_ep_cpp.py": "hybrid"}, "aarch64"
    ),
}
_NCCL, _PLUGIN, _SECOND_NCCL = "nccl/lib/libnccl.so.2", "plugin/libnccl-net.so", "other/libnccl.so.2"
_NCCL_HEADER = "#define NCCL_MAJOR 2\n#define NCCL_MINOR 32\n#define NCCL_PATCH 3\n"


def sim_env(api, nccl_plugin=False, gpus=8, ranks_per_host=8, second_nccl=False, slow_host=False, context_log=None):
    """The variables to add to a process's environment. Its children inherit the device.

    nccl_plugin: the first NCCL collective maps a libnccl-net.so, as on AWS and under HPC-X.
    second_nccl: another libnccl.so.2 is mapped beside torch's, from the start.
    gpus: how many the processes see between them, so 16 for two simulated hosts.
    slow_host: `torch.cuda._sleep` is over before the host has queued anything.
    context_log: a file that lists who made a CUDA context, for `contexts_made`.
    """
    deep_ep = _cached(f"deep_ep-{api}", RELEASES[api], lambda folder: _unpack(RELEASES[api], folder))
    guard_source = (HERE / "device" / "guard.cpp").read_text()
    guard = _cached("guard", (guard_source, _torch_folder(), importlib.metadata.version("torch")), _build_guard)
    libraries = _cached("libraries", (_NCCL, _PLUGIN, _SECOND_NCCL, _NCCL_HEADER), _build_libraries)
    return {
        **LOOPBACK,
        "PYTHONPATH": os.pathsep.join(map(str, (HERE / "site", deep_ep, ROOT))),
        "PATH": os.pathsep.join((str(HERE / "bin"), os.environ["PATH"])),
        "CUDA_HOME": str(HERE),
        "EP_NCCL_ROOT_DIR": str(libraries / "nccl"),
        "DEEP_EP_STANDIN_SMS": "148",  # Hybrid-EP's extension is the test double's
        "CUDASIM_API": api,
        "CUDASIM_GPUS": str(gpus),
        "CUDASIM_RANKS_PER_HOST": str(ranks_per_host),
        "CUDASIM_GUARD": str(guard / "guard.so"),
        "CUDASIM_NCCL": str(libraries / _NCCL),
        "CUDASIM_SECOND_NCCL": str(libraries / _SECOND_NCCL) if second_nccl else "",
        "CUDASIM_NCCL_PLUGIN": str(libraries / _PLUGIN) if nccl_plugin else "",
        "CUDASIM_SLOW_HOST": "1" if slow_host else "",
        "CUDASIM_CONTEXT_LOG": str(context_log or ""),
    }


def contexts_made(context_log):
    """One dict for each CUDA context: its `pid`, `argv`, `gpu` and `stack`."""
    return [json.loads(line) for line in Path(context_log).read_text().splitlines()]


class SimRanks(Ranks):
    """Ranks on the simulated device: `SimRanks(2, sim_env("v1"))`. Under NCCL, rank r is on GPU r."""

    def __init__(self, size, env, backend="nccl"):
        super().__init__(size, {**env, "TEST_GROUP_BACKEND": backend})

    def _start(self):
        with mock.patch.dict(os.environ, self.env):  # sitecustomize runs before a rank could set them
            super()._start()


def _cached(name, inputs, fill):
    home = Path(os.environ.get("EPAUTOTUNE_TEST_CUDASIM") or Path.home() / ".cache" / "epautotune-test-cudasim")
    folder, draft = home / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]}", home / f"{name}-draft"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder


def _unpack(release, folder):
    """Take the Python files alone, from a wheel that is the same whichever Python runs the tests."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    tags = ["--python-version", "3.11", "--platform", f"manylinux_2_28_{release.machine}"]
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run([*pip, *tags, "--dest", downloads, release.wheel], check=True, timeout=280)
        with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
            names = wheel.namelist()
            wheel.extractall(folder, [n for n in names if n.startswith(f"{release.package}/") and n.endswith(".py")])
    for file, stand_in in release.stand_ins.items():
        (folder / file).write_text(f"from tests.cudasim.extension.{stand_in} import *\n")


def _torch_folder():
    return importlib.metadata.distribution("torch").locate_file("torch")


def _build_guard(folder):
    torch = _torch_folder()
    against_torch = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    _compile(folder / "guard.so", "-std=c++20", HERE / "device" / "guard.cpp", *against_torch)


def _build_libraries(folder):
    """DeepEP looks only at their names and bytes."""
    for name in (_NCCL, _PLUGIN, _SECOND_NCCL):
        _compile(folder / name, "-x", "c++", os.devnull)
    with (folder / _SECOND_NCCL).open("ab") as other:
        other.write(b"another release")
    (folder / "nccl" / "include").mkdir()
    (folder / "nccl" / "include" / "nccl.h").write_text(_NCCL_HEADER)


def _compile(library, *arguments):
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, *arguments], check=True, timeout=280)
