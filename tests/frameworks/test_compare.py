"""`compare` around torchtitan's own trainer, with no DeepEP. What is replaced for the CPU is in drivers/."""

import json
import os
import re
import sys

import pytest

from tests.frameworks.environments import environment
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
JOB = """
[model]
name = "deepseek_v3"
flavor = "small"

[training]
local_batch_size = 2
steps = 1000000

[optimizer]
implementation = "for-loop"

[metrics]
log_freq = 1
"""


def test_torchtitans_steps_are_timed_as_its_own_log_times_them(tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    env = {"PYTHONPATH": os.pathsep.join(map(str, [environment("torchtitan-0.2"), ROOT])), "TEST_RANKS": "1"}
    command = sys.executable, "-m", "tests.frameworks.drivers.titan_02", "--job.config_file=job.toml"
    flags = "--training.seq_len={length}", "--job.dump_folder=scratch/{launch}"
    done = epautotune(
        "compare", "--vary=length=128", "--steps=6", "--json", "--", *command, *flags, env=env, cwd=tmp_path
    )
    (launch,) = json.loads(done.stdout)["launches"]
    rates = re.findall(r"tps: ([\d,]+)", (tmp_path / launch["log"]).read_text())  # tokens a second
    logged_s = [2 * 128 / int(rate.replace(",", "")) for rate in rates]
    assert len(logged_s) > 14 and sum(launch["steps_s"]) == pytest.approx(sum(logged_s[-6:]), rel=0.3)
