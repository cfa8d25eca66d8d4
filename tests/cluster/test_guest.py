"""Our code in the user's process: beside its files, its signal handlers and its time limits."""

import contextlib
import faulthandler
import signal
import sys
import time
import types
from datetime import timedelta

import pytest
import torch.distributed as dist

import epautotune
from epautotune.cluster.channel import Orders, open_channel
from epautotune.cluster.guest import spare_s


@contextlib.contextmanager
def raising(kind):
    def handler(*_):
        raise kind("stop")

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        yield handler
    finally:
        signal.signal(signal.SIGUSR2, before)


@pytest.mark.parametrize("kind", [Exception, TimeoutError, RuntimeError, SystemExit, KeyboardInterrupt])
def test_a_handlers_error_passes_our_own_handling(kind, monkeypatch):
    with raising(kind) as handler:
        with pytest.raises(kind), open_channel(), open_channel(), contextlib.suppress(Exception):
            signal.raise_signal(signal.SIGUSR2)
        monkeypatch.setattr("epautotune.cluster.channel._wait", lambda *_: signal.raise_signal(signal.SIGUSR2))
        with pytest.raises(kind):
            Orders(dist.HashStore(), True, 2).agree("go")
        assert signal.getsignal(signal.SIGUSR2) is handler


def test_a_handler_that_c_code_put_in_front_stays(tmp_path):
    with raising(ValueError), (tmp_path / "trace").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file, chain=True)
        with open_channel():
            pass
        with pytest.raises(ValueError, match="stop"):
            signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
    assert __file__ in (tmp_path / "trace").read_text()


@pytest.mark.parametrize(("left_s", "budget_s"), [(400, 100), (4000, 300), (-5, 300)])
def test_a_start_leaves_most_of_the_allocation_to_the_job(monkeypatch, left_s, budget_s):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + left_s))
    assert min(spare_s(), 300) == pytest.approx(budget_s, abs=5)


BAG, NVRX = types.SimpleNamespace, "nvidia_resiliency_ext"
CLIENT = f"{NVRX}.fault_tolerance.rank_monitor_client.RankMonitorClient"
STAMP = f"{NVRX}.inprocess.progress_watchdog.Timestamp"
WRAPPER = {f"{NVRX}.inprocess.wrap.Wrapper": {"soft_timeout": timedelta(seconds=60)}}
SECTIONS = BAG(out_of_section=None, section={"setup": None, "step": 180})


@pytest.mark.parametrize(
    ("objects", "budget_s"),
    [
        ({CLIENT: {"hb_timeouts": BAG(initial=3600, subsequent=2700), "section_timeouts": SECTIONS}}, 90),
        ({CLIENT: {"hb_timeouts": BAG(initial=100, subsequent=None), "section_timeouts": SECTIONS}}, 50),
        ({CLIENT: {"hb_timeouts": None, "section_timeouts": None}}, 300),
        (WRAPPER | {STAMP: {"manual": 1.0}}, 30),
        (WRAPPER | {STAMP: {"manual": None}}, 300),
        ({"torchft.manager.Manager": {"_timeout": timedelta(seconds=80), "_quorum_timeout": timedelta(days=1)}}, 40),
    ],
)
def test_a_start_ends_well_before_a_heartbeat_is_missed(monkeypatch, objects, budget_s):
    alive = []
    for path, fields in objects.items():
        module, _, name = path.rpartition(".")
        monkeypatch.setitem(sys.modules, module, BAG(**{name: (kind := type(name, (), fields))}))
        alive.append(kind())
    assert min(spare_s(), 300) == pytest.approx(budget_s, abs=5)


def test_setup_trains_on_the_baseline_when_the_allocation_is_about_to_end(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1001")
    monkeypatch.setattr("epautotune.cluster.guest.time", BAG(time=lambda: 1000.9999))
    config = {"model": {"dim": 256, "num_experts": 2, "top_k": 1}, "deepep": {"backend": "torch", "autotune": True}}
    try:
        assert not [trial for trial in epautotune.setup(config).trials if trial.time_us]
    finally:
        epautotune.shutdown()
