"""Which ends of a job count against our settings, on real processes that hold marks."""

import faulthandler
import itertools
import os
import signal
import sys
import time

import pytest

from epautotune.config.schema import DeepEP
from epautotune.results.cache import BAN_DAYS, Cache
from epautotune.tuning.deaths import Mark, suspects

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def end(mark, how):
    if how == "fails in a call":
        mark.note(failed=True)
    elif how == "recovers":
        mark.note(failed=True), mark.note()
    elif isinstance(how, type):
        sys.last_value = how()
    elif how == "stops a child":
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
        os.waitpid(child, 0)
        sys.last_value = RuntimeError()
    elif how in ("handles SIGTERM", "is killed while it saves"):
        os.kill(os.getpid(), signal.SIGTERM)
        if how != "handles SIGTERM":
            os.kill(os.getpid(), signal.SIGKILL)
    elif how != "finishes":
        os.kill(os.getpid(), how)
    mark.close()


@pytest.fixture
def job(tmp_path):
    """`job(ends)` runs a start whose ranks end so, in that order, and returns what the next start suspects."""
    cache, numbers = Cache(DeepEP(cache_dir=tmp_path), {"hidden": 8}), itertools.count()
    cache.starts.mkdir(parents=True)

    def run(*ends, setting="32 SMs"):
        start = cache.starts / f"{next(numbers):016x}"
        for rank, how in enumerate(ends):
            if not (pid := os.fork()):
                try:
                    handled = []
                    faulthandler.unregister(signal.SIGTERM)  # an earlier test's
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    if how in ("handles SIGTERM", "is killed while it saves"):
                        signal.signal(signal.SIGTERM, lambda *_, handled=handled: handled.append(1))
                    sys.last_value = None
                    faulthandler.disable()  # pytest's
                    (mark := Mark()).open(start / str(rank))
                    mark.note(setting)
                    end(mark, how)
                    os._exit(how == "handles SIGTERM" and not handled)
                finally:
                    os._exit(2)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) <= 0
            if (path := start / str(rank)).exists():
                os.utime(path, (rank, rank))
        return suspects(cache, cache.starts / "own")

    run.cache = cache
    return run


@pytest.mark.parametrize(
    "ends",
    [
        (RuntimeError, signal.SIGTERM),
        (RuntimeError, RuntimeError),
        ("fails in a call", "finishes"),
        (signal.SIGABRT, signal.SIGABRT),
        (signal.SIGKILL, signal.SIGTERM),
        ("stops a child",),
    ],
)
def test_a_crash_of_any_rank_counts_once(job, ends):
    assert job(*ends) == ["32 SMs"]
    assert job(*ends) == job("finishes") == ["32 SMs"] * 2


@pytest.mark.parametrize(
    "ends",
    [
        ("finishes", "recovers"),
        (signal.SIGTERM, signal.SIGTERM),
        (signal.SIGTERM, RuntimeError),
        (signal.SIGKILL, signal.SIGKILL),
        ("handles SIGTERM", "is killed while it saves"),
        (KeyboardInterrupt, ValueError),
    ],
)
def test_a_stop_or_a_scripts_own_mistake_does_not_count_and_leaves_nothing(job, ends):
    assert job(*ends) == []
    assert [path.name for path in job.cache.starts.iterdir()] == ["lock"]


def test_a_death_on_the_jobs_own_settings_clears_ours(job):
    job(RuntimeError), job(RuntimeError)
    assert job(RuntimeError, setting="") == []


def test_suspicion_expires(job):
    job(RuntimeError)
    os.utime(*job.cache.starts.glob("*.json"), (0, time.time() - (BAN_DAYS + 1) * 86400))
    assert job("finishes") == []


def test_a_launch_of_compare_leaves_no_mark(job, monkeypatch):
    monkeypatch.setenv("EPAUTOTUNE_COMPARE", "1")
    assert job(signal.SIGKILL, signal.SIGTERM) == []
