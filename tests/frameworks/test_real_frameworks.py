"""The released frameworks on CPU ranks. What is replaced for that is in drivers/."""

import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from epautotune.results.format import load_result
from tests.frameworks.environments import environment
from tests.frameworks.winners import V1, V2, assert_winners, write
from tests.support.command import finish
from tests.support.deep_ep_env import CallLog, double_env

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
DRIVERS = "tests.frameworks.drivers"


class Job(NamedTuple):
    output: str
    log: CallLog
    pid: int

    def events(self, *names):
        """Those of the trainer's ranks. Tuning runs in their children."""
        return self.log.events(*names, ppid=self.pid)

    def trials(self):
        return [call for call in self.log.events("dispatch", "combine") if call["ppid"] != self.pid]

    def assert_trained_with(self, result, num_ranks):
        assert_winners(self.events("dispatch", "combine"), result, num_ranks)
        assert len(self.events("buffer")) == num_ranks
        first_buffer = self.events("buffer")[0]["time"]
        assert all(trial["time"] < first_buffer for trial in self.trials())

    def assert_loss_fell(self):
        losses = [float(text) for text in re.findall(r"loss: +(\d+\.\d+)", self.output)]
        assert 0 < losses[-1] < losses[0]


def launch(folder, framework, release, num_ranks, *args, code=0, slow=None):
    log, env = CallLog(folder, delays=[{"when": slow, "ms": 200}] if slow else []), double_env(release)
    env["PYTHONPATH"] = os.pathsep.join([str(environment(framework)), env["PYTHONPATH"]])
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, args)],
        env={**os.environ, **env, **log.env, "TEST_RANKS": str(num_ranks)},
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output = finish(process, code, timeout_s=600).stdout
    assert log.events("violation") == []
    return Job(output, log, process.pid)


def saved_winners(path):
    return load_result(path).model_dump(include={"dispatch", "combine"}, exclude_none=True)


@pytest.mark.parametrize(
    ("framework", "module"),
    [
        ("megatron", "megatron.core.transformer.moe.fused_a2a"),
        ("nemo", "nemo_automodel.components.moe.megatron.fused_a2a"),
    ],
)
def test_megatron_and_nemo_through_run(tmp_path, framework, module):
    command = "epautotune", "run", "--result", write(tmp_path, V1), "-m", f"{DRIVERS}.fused_a2a", module
    job = launch(tmp_path, framework, "2.1", 16, *command)  # on 2.1 they find DeepEP only if the import is mended
    job.assert_trained_with(V1, 16)
    assert job.output.count("the winners took effect") == 1


TITAN_TOML = """
[job]
custom_config_module = "epautotune.frameworks.torchtitan"

[model]
name = "deepseek_v3"
flavor = "small"

[training]
local_batch_size = 4
seq_len = 8
steps = 3

[optimizer]
implementation = "for-loop"

[lr_scheduler]
warmup_steps = 1

[metrics]
log_freq = 1

[parallelism]
expert_parallel_degree = 2
expert_parallel_comm_backend = "deepep"

[deepep]
autotune = true
autotune_warmup = 1
autotune_repeat = 3
on_failure = "raise"
save_to = "saved.json"
trial_timeout_s = 120

[deepep.search]
num_sms = [32]
dispatch_nvl_chunk = [12]
combine_nvl_chunk = [5]
"""


def titan_02(folder, num_ranks, *flags, release="1", toml=TITAN_TOML, code=0):
    (folder / "job.toml").write_text(toml)
    command = f"{DRIVERS}.titan_02", "--job.config_file", "job.toml", *flags
    return launch(folder, "torchtitan-0.2", release, num_ranks, *command, code=code, slow={"num_sms": 20})


def assert_tuned_for_the_real_calls(job, path, num_ranks):
    work, winners = load_result(path).workload, saved_winners(path)
    assert winners["dispatch"]["num_sms"] == 32 and job.trials()
    assert (work.hidden, work.num_experts, work.top_k, work.num_ranks) == (256, 16, 2, 2)
    assert {call["tokens"] for call in job.events("dispatch")} == {work.num_tokens}
    job.assert_trained_with(winners, num_ranks)
    job.assert_loss_fell()


def test_torchtitan_02_tunes_before_step_one_and_then_uses_the_cache(tmp_path):
    first = titan_02(tmp_path, 2, release="2.1")
    assert_tuned_for_the_real_calls(first, tmp_path / "saved.json", 2)
    second = titan_02(tmp_path, 2, release="2.1")
    second.assert_trained_with(saved_winners(tmp_path / "saved.json"), 2)
    assert second.trials() == []
    checked_round = len(second.events("dispatch", "combine")) - len(first.events("dispatch", "combine"))
    assert checked_round >= 2 * 4 and second.events("destroy") == []


def test_torchtitan_02_with_a_dense_pipeline_stage(tmp_path):
    flags = "--parallelism.pipeline_parallel_degree=2", "--parallelism.pipeline_parallel_microbatch_size=2"
    job = titan_02(tmp_path, 4, *flags)
    assert_tuned_for_the_real_calls(job, tmp_path / "saved.json", 2)
    assert len({trial["ppid"] for trial in job.trials()}) == 2


def test_torchtitan_02_with_tensor_parallelism(tmp_path):
    job = titan_02(tmp_path, 4, "--parallelism.tensor_parallel_degree=2")
    assert_tuned_for_the_real_calls(job, tmp_path / "saved.json", 4)


def test_torchtitan_02_on_two_nodes(tmp_path):
    flags = "--parallelism.expert_parallel_degree=16", "--deepep.result", write(tmp_path, V1), "--training.steps=2"
    job = titan_02(tmp_path, 16, *flags)
    job.assert_trained_with(V1, 16)
    job.assert_loss_fell()


@pytest.mark.parametrize(
    ("flag", "warning"),
    [
        ("--model.name=qwen3", "qwen3 builds MoE layers and not DeepEPMoE"),
        ("--parallelism.expert_parallel_comm_backend=standard", "[deepep] is ignored, as the job does not use DeepEP"),
    ],
)
def test_torchtitan_02_says_when_deep_ep_is_not_used(tmp_path, flag, warning):
    job = titan_02(tmp_path, 2, flag, "--deepep.result", write(tmp_path, V1), "--training.steps=0")
    assert job.output.count(warning) == 1 and job.log.events() == []


def test_torchtitan_02_refuses_a_misspelt_key(tmp_path):
    assert "autotuen" in titan_02(tmp_path, 1, toml=TITAN_TOML.replace("autotune =", "autotuen ="), code=1).output


def titan_03(folder, num_ranks, *flags, config="tuned", slow=None):
    command = f"{DRIVERS}.titan_03", "--module", f"{DRIVERS}.titan_03", "--config", config
    return launch(folder, "torchtitan-0.3", "2.1", num_ranks, *command, *flags, slow=slow)


@pytest.mark.parametrize(("kind", "num_ranks"), [("tensor", 2), ("pipeline", 4)])
def test_torchtitan_03_tunes_before_its_buffer_is_built(tmp_path, kind, num_ranks):
    flags = "--parallelism.expert_parallel_degree=2", f"--parallelism.{kind}_parallel_degree=2"
    saving = "--deepep.save_to=saved.json", "--debug.save_config_file=config.json"
    job = titan_03(tmp_path, num_ranks, *flags, *saving, slow={"num_sms": list(range(2, 32))})
    assert_tuned_for_the_real_calls(job, tmp_path / "saved.json", num_ranks)
    assert json.loads((tmp_path / "outputs" / "config.json").read_text())["deepep"]["save_to"] == "saved.json"


def test_torchtitan_03_on_two_nodes(tmp_path):
    flags = "--parallelism.expert_parallel_degree=16", "--deepep.result", write(tmp_path, V2), "--training.steps=2"
    job = titan_03(tmp_path, 16, *flags)
    job.assert_trained_with(V2, 16)
    job.assert_loss_fell()


def test_torchtitan_03_says_when_deep_ep_is_not_used(tmp_path):
    job = titan_03(tmp_path, 2, "--parallelism.expert_parallel_degree=2", config="without_deepep")
    assert job.output.count("no layer uses DeepEP") == 1 and job.log.events() == []
