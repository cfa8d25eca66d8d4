"""The rigs. A test that takes `rig` runs on real GPUs under `-m gpu`, and on a simulated one under `-m cudasim`."""

import functools
import importlib.util
import subprocess
import sys

import pytest
import torch

from tests.cudasim.environment import sim_env
from tests.gpu.rig import Rig
from tests.support.ranks import Ranks

BACKENDS = {"v1": ("deepep-v1", "Buffer"), "hybrid": ("hybrid-ep", "HybridEPBuffer")}
_SEVERAL_JOBS = pytest.mark.timeout(800)  # each job has a limit of its own, which gives the better message


def pytest_generate_tests(metafunc):
    """Give `rig` each API, or those of `only_on`, on each device."""
    if "rig" in metafunc.fixturenames:
        rigs = [
            pytest.param((device, api), id=f"{device}-{api}", marks=[getattr(pytest.mark, device), _SEVERAL_JOBS])
            for device in ("gpu", "cudasim")
            for api in getattr(metafunc.function, "apis", {}).get(device, BACKENDS)
        ]
        metafunc.parametrize("rig", rigs, indirect=True)


@pytest.fixture(autouse=True)
def needs_cuda(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@functools.cache
def names_in_deep_ep():
    """Ask another process, so that a DeepEP which crashes at import fails a test and not the run."""
    if not importlib.util.find_spec("deep_ep"):
        return []
    command = [sys.executable, "-c", "import torch, deep_ep; print(*dir(deep_ep))"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout.split()


@pytest.fixture
def rig(request, tmp_path):
    device, api = request.param
    backend, buffer = BACKENDS[api]
    if device == "cudasim":
        gpus = 1 if api == "v1" else 2  # so that CI places the ranks both ways
        return Rig(tmp_path, backend, gpus, sim_env(api, gpus=gpus))
    if buffer not in names_in_deep_ep():
        pytest.skip(f"needs a DeepEP with {buffer}")
    return Rig(tmp_path, backend, torch.cuda.device_count())


@pytest.fixture(scope="module")
def gpu_ranks():
    """Ranks that stay up: one on each GPU over NCCL, or two that share the only GPU over gloo."""
    size = max((count for count in (2, 4, 8) if count <= torch.cuda.device_count()), default=0)
    pool = Ranks(size, {"TEST_GROUP_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}) if size else Ranks(2)
    yield pool
    pool.stop()
