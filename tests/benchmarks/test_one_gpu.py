"""The one-GPU benchmark without a GPU: its rehearsal, and its sums and guards on planted times and a mock driver."""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import layer, one_gpu
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.frameworks.environments import environment
from tests.support.command import finish, start_python
from tests.support.deep_ep_env import ROOT

pytestmark = pytest.mark.timeout(240)
CPU = torch.device("cpu")


def benchmark(*arguments, code=0):
    process = start_python("-m", "benchmarks.one_gpu", *arguments, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT)
    return finish(process, code, timeout_s=200)


@pytest.mark.slow
def test_the_rehearsal_says_what_it_is_and_names_what_it_skips():
    text = benchmark().stdout
    assert text.startswith("# REHEARSAL without a GPU")
    assert "measured" not in text
    outcomes = dict(re.findall(r"^(\w+): (.*)", text, re.MULTILINE))
    skipped = re.findall(r"^Skipped (\w+): ", text, re.MULTILINE)
    assert skipped == ["gemm", "layers", "compiles"]
    assert outcomes == {"worker": "rehearsed", "switch": "rehearsed"} | dict.fromkeys(skipped, "skipped")
    start_s, host_mb = re.search(r"\| 1 \| ([\d.]+) \| (\d+) \| skipped", text).groups()
    assert float(start_s) >= 0 and int(host_mb) > 20
    assert len(re.findall(r"^\| V[12] ", text, re.MULTILINE)) == 8


def test_a_part_that_overruns_fails_the_command_and_the_next_still_starts(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["one_gpu", "worker", "switch", "--timeout-s", "0.001"])
    assert one_gpu.main() == 1
    assert re.findall(r"^(\w+): FAILED, as it took", capsys.readouterr().out, re.MULTILINE) == ["worker", "switch"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gem"], "no part named gem"), (["--torchtitan", "docs"], "holds no torchtitan"), (["--timeout-s=0"], "above 0")],
)
def test_bad_arguments_are_refused(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(sys, "argv", ["one_gpu", *arguments])
    with pytest.raises(SystemExit, match="2"):
        one_gpu.main()
    assert message in capsys.readouterr().err


def test_our_layer_still_runs_on_the_benchmarks_wire():
    wire = layer.Wire(64, 16, 2, 8, CPU)
    with layer.STATE.using(wire, wire.target.default()):
        layer.step(layer.our_layer(64, num_experts=16, top_k=2, moe_inter_dim=8), wire)
    assert [rows.shape for rows, _ in wire.sent] == [wire.rows.shape] * 2


@pytest.mark.frameworks
def test_our_layer_agrees_with_torchtitans_and_both_are_timed_in_every_shape():
    text = benchmark("layers", "--torchtitan", environment("torchtitan-0.2")).stdout
    rows = re.findall(r"^\| (.+?) \| (?:before|after) \| [\d.]+ \| [\d.]+ \|", text, re.MULTILINE)
    assert rows == 2 * list(layer.SHAPES)


def planted_compiles():
    """On a clock that only the double's compiles and a fixed cost for each call move."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    def read():
        sleep(1)
        return now[0]

    alone, _ = dist.new_subgroups(1)
    with (
        fresh_deep_ep("hybrid", compile_s=7),
        mock.patch.object(time, "sleep", sleep),
        mock.patch.object(one_gpu, "time", types.SimpleNamespace(perf_counter=read)),
    ):
        import deep_ep

        return one_gpu.compile_times_s(deep_ep, alone, 8, CPU)


@own_double_only
def test_compile_times_are_those_planted_in_the_double(ranks):
    assert list(ranks(2).run(planted_compiles)[0].values()) == pytest.approx([14, 7, 7, 7], abs=0.5)


def test_slowdowns_are_against_the_same_round_so_that_a_drift_cancels(monkeypatch):
    gpu = types.SimpleNamespace(held=0, free_ms=0)

    @contextlib.contextmanager
    def holding(num_sms):
        gpu.held, gpu.free_ms = num_sms, gpu.free_ms + (not num_sms)
        yield

    monkeypatch.setattr(layer, "time_ms", lambda *_, calls: gpu.free_ms * 100 / (100 - gpu.held))
    alone_ms, ratios = one_gpu.gemm_slowdowns(None, types.SimpleNamespace(holding=holding), [20, 50], CPU)
    assert (alone_ms, ratios) == (4, pytest.approx([1.25, 2]))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit")
def test_the_kernel_that_holds_sms_assembles_for_hopper(tmp_path):
    (tmp_path / "hold.ptx").write_text(one_gpu.HOLD_PTX)
    subprocess.run(["ptxas", "-arch=sm_90", "hold.ptx", "-o", "hold.cubin"], cwd=tmp_path, check=True)
    assert b".text.hold" in (tmp_path / "hold.cubin").read_bytes()


class Driver:
    """Takes the launch through C's calling convention, and plays the kernel in a thread. It is its own stream."""

    cuda_stream = 2**40 + 8  # would not survive as a C int

    def __init__(self, sm_of_block=lambda block: block):
        self.sm_of_block, self.expired = sm_of_block, threading.Event()
        self.cuCtxGetDevice = self.cuModuleLoadData = self.cuModuleGetFunction = self.cuFuncSetAttribute = lambda *_: 0
        pointer = ctypes.c_void_p
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int, pointer, *[ctypes.c_uint] * 7, *[pointer] * 3)(self._launched)
        self.cuLaunchKernel = ctypes.cast(self._launch, ctypes.CFUNCTYPE(ctypes.c_int))
        self.cuLaunchKernel.argtypes = None  # as in a library that ctypes has loaded

    def cuDeviceGetAttribute(self, value, attribute, gpu):
        value._obj.value = 232448
        return 0

    def _launched(self, kernel, blocks, *rest):
        *self.launch, parameters, _ = rest
        address = ctypes.c_void_p.from_address(ctypes.c_void_p.from_address(parameters).value).value
        self.thread = threading.Thread(target=self._hold, args=[(ctypes.c_int * (1 + blocks)).from_address(address)])
        self.thread.start()
        return 0

    def _hold(self, words):
        words[1:] = [self.sm_of_block(block) + 1 for block in range(len(words) - 1)]
        while not words[0] and not self.expired.wait(0.001):
            pass

    def query(self):
        return not self.thread.is_alive()

    def synchronize(self):
        self.thread.join()

    def holder(self):
        with (
            mock.patch.multiple(torch.cuda, Stream=lambda _: self, synchronize=lambda _: None),
            mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
            mock.patch.object(ctypes, "CDLL", lambda _: self),
        ):
            return one_gpu.Holder(CPU)


def test_sms_are_held_for_the_block_and_no_longer():
    driver = Driver()
    holder = driver.holder()
    for num_sms in (64, 4):
        with holder.holding(num_sms):
            assert not driver.query()
        assert driver.query()
    assert driver.launch == [1, 1, 1, 1, 1, 232448, Driver.cuda_stream]


def test_blocks_that_share_an_sm_give_no_figure():
    driver = Driver(lambda block: block // 2)
    with pytest.raises(RuntimeError, match="8 blocks held 4 SMs"), driver.holder().holding(8):
        pytest.fail("the work ran")
    assert driver.query()


def test_a_hold_that_ends_before_the_work_gives_no_figure():
    driver = Driver()
    with pytest.raises(RuntimeError, match="let go"), driver.holder().holding(8):
        driver.expired.set()
        driver.synchronize()
