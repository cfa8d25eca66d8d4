"""The demo of the README."""

import re
import subprocess
import sys

import pytest

from epautotune.results.format import load_result
from tests.support.deep_ep_env import ROOT


def test_the_loop_knows_nothing_of_the_tuner():
    assert not any(
        "epautotune" in (ROOT / "examples" / name).read_text() for name in ("train_loop.py", "simulated_gpu.py")
    )


@pytest.mark.slow
def test_the_demo_ends_on_fewer_sms_and_faster_steps(tmp_path):
    command = [sys.executable, "-m", "epautotune", "demo", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    result = load_result(tmp_path / "demo.json")
    assert result.pair.num_sms < result.baseline.pair.num_sms == 32 and result.steps.gain.low > 0
    before_ms, after_ms = map(int, re.findall(r"took (\d+) ms each", done.stdout))
    assert after_ms < before_ms
    assert done.stdout.startswith("SIMULATED") and f"Steps take {result.steps.gain.value:.1%} less" in done.stdout
    assert f"{result.breakdown.transfer_share:.0%} transfer" in done.stdout + done.stderr
    assert "Step time against SMs" in (tmp_path / "demo.html").read_text()
