import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.support.deep_ep_env import LOOPBACK, double_env
from tests.support.ranks import Ranks

# A shell starts background jobs with Ctrl-C ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Or each of some hundred processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.update(LOOPBACK)
# Inductor's trials of vector instructions and its pool of compilers take longer than the tests' small kernels.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_COMPILE_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """Two lanes for the default suite, and one for marked tests, which may start 16 ranks or share a GPU."""
    return 2 if config.option.markexpr.startswith("not (") else 0


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the tests import


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("EPAUTOTUNE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def pools():
    by_settings = {}
    yield by_settings
    for pool in by_settings.values():
        pool.stop()


@pytest.fixture(autouse=True)
def room_for_own_ranks(request, pools):
    """Idle shared ranks hold gigabytes, which would come on top of the many that a heavy test starts itself."""
    heavy = any(map(request.node.get_closest_marker, ("slow", "ranks16", "slurm", "frameworks", "cudasim")))
    if heavy and "ranks" not in request.fixturenames:
        for pool in pools.values():
            pool.stop()


@pytest.fixture(scope="session")
def ranks(pools, tmp_path_factory):
    """`ranks(size, release="1", **double_settings)` gives shared gloo ranks that can import the double."""

    def get(size, release="1", **double_settings):
        key = size, release, *sorted(double_settings.items())
        if key not in pools:
            cache = {"EPAUTOTUNE_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
            pools[key] = Ranks(size, {**double_env(release, **double_settings), **cache})
        pools[key] = pools.pop(key)
        # Idle ranks hold memory, so the pools used longest ago make way.
        running = 0
        for pool in reversed(pools.values()):
            running += pool.size
            if running > max(24, size):
                pool.stop()
        return pools[key]

    return get
