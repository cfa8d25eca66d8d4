"""The released frameworks on CPU ranks. What is replaced for that is in drivers/."""

import json
import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import tomli_w

from epautotune.results.format import load_result
from tests.frameworks.environments import environment
from tests.frameworks.winners import HYBRID, V1, assert_winners, off_the_optimum, write
from tests.support.command import finish
from tests.support.deep_ep_env import CallLog, double_env
from tests.support.forks import forking

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
DRIVERS = "tests.frameworks.drivers"
MEGATRON = f"{DRIVERS}.fused_a2a", "megatron.core.transformer.moe.fused_a2a"
NEMO = f"{DRIVERS}.fused_a2a", "nemo_automodel.components.moe.megatron.fused_a2a"
RUN = "epautotune", "run", "--config", "switch.json", "-m"


class Planted(NamedTuple):
    search: dict
    slow: list
    optimum: dict


ON_V1 = Planted(
    {"num_sms": [32], "dispatch_nvl_chunk": [12, 14], "combine_nvl_chunk": [3, 5]},
    [{"num_sms": 20}, {"event": "dispatch", "nvl_chunk": 14}, {"event": "combine", "nvl_chunk": 3}],
    {"dispatch": {"num_sms": 32, "nvl_chunk": 12}, "combine": {"num_sms": 32, "nvl_chunk": 5}},
)
ON_V2 = Planted(
    {"num_sms": [24, 32], "num_qps": [5]},
    [{"num_sms": {"max": 31}}],
    {"dispatch": {"num_sms": 32}, "combine": {"num_sms": 32}},
)


class Job(NamedTuple):
    output: str
    log: CallLog
    pid: int

    def events(self, *names):
        """Those of the trainer's ranks. Tuning runs in their children."""
        return self.log.events(*names, ppid=self.pid)

    def tuners(self):
        """The ranks whose children made trials."""
        return {call["ppid"] for call in self.log.events("dispatch", "combine")} - {self.pid}

    def assert_trained_with(self, result, num_ranks):
        assert_winners(self.events("dispatch", "combine"), result, num_ranks)
        assert len(self.events("buffer")) == num_ranks

    def assert_ended_on(self, result, num_ranks):
        """For a start from the cache, which checks the winners first, or a stage that is first sent zeros."""
        calls = self.events("dispatch", "combine")
        last = {(call["pid"], call["event"], call["cached"], call["with_topk"]): call for call in calls}
        assert_winners(list(last.values()), result, num_ranks)
        assert len(self.events("buffer")) == num_ranks

    @property
    def losses(self):
        return [float(text) for text in re.findall(r"loss: +(\d+\.\d+)", self.output)]

    def assert_loss_fell(self):
        assert 0 < self.losses[-1] < self.losses[0]


def launch(folder, framework, release, num_ranks, *args, code=0, slow=(), ms=50, faults=()):
    delays = [{"when": {"event": ["dispatch", "combine"], **when}, "ms": ms} for when in slow]
    log, env = CallLog(folder, delays, faults), double_env(release)
    env["PYTHONPATH"] = os.pathsep.join([str(environment(framework)), env["PYTHONPATH"]])
    with forking(env):
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, args)],
            env={**os.environ, **env, **log.env, "TEST_RANKS": str(num_ranks)},
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    output = finish(process, code, timeout_s=600).stdout
    print(output)  # which pytest shows after a failure
    assert log.events("violation") == []
    return Job(output, log, process.pid)


def write_switch(folder, search, **keys):
    """Write the only config that these jobs get, which has no [model]. Return its [deepep] table."""
    table = {"autotune": True, "autotune_warmup": 1, "autotune_repeat": 3, "on_failure": "raise"}
    table |= {"trial_timeout_s": 120, "cache_dir": "cache", "search": search | {"objective": "transfer"}} | keys
    write(folder, {"deepep": table}, "switch.json")
    return table


@pytest.mark.parametrize(
    ("framework", "release", "script", "planted"),
    [
        ("megatron-0.21", "1", (*MEGATRON, "v1"), ON_V1),
        ("megatron-0.21", "2.1", (*MEGATRON, "v2"), ON_V2),
        ("nemo", "2.1", (*NEMO, "v1"), ON_V1),  # on 2.1 it finds DeepEP only if the import is mended
    ],
    ids=["megatron-0.21-v1", "megatron-0.21-v2", "nemo"],
)
def test_run_ends_on_the_optimum(tmp_path, framework, release, script, planted):
    write_switch(tmp_path, planted.search)
    job = launch(tmp_path, framework, release, 2, *RUN, *script, slow=planted.slow)
    job.assert_trained_with(planted.optimum, 2)


@pytest.mark.ranks16
def test_run_on_two_nodes_picks_more_sms_than_megatron_has_queue_pairs_for(tmp_path):
    chunks = {"dispatch_nvl_chunk": [12], "combine_nvl_chunk": [5]}
    write_switch(tmp_path, {"num_sms": [32], "dispatch_rdma_chunk": [16], "combine_rdma_chunk": [16], **chunks})
    job = launch(tmp_path, "megatron-0.16", "2.1", 16, *RUN, *MEGATRON, "v1", slow=[{"num_sms": 20}], ms=300)
    job.assert_trained_with(ON_V1.optimum, 16)
    assert all(buffer["num_qps"] >= 32 for buffer in job.events("buffer"))  # Megatron leaves DeepEP's 24


def test_run_with_a_result_makes_no_trial(tmp_path):
    command = "epautotune", "run", "--result", write(tmp_path, V1), "-m", *NEMO, "v1"
    job = launch(tmp_path, "nemo", "2.1", 2, *command)
    job.assert_trained_with(V1, 2)
    assert (job.output.count("the winners took effect"), job.tuners()) == (1, set())


TITAN_TOML = """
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
"""


def titan_02(folder, table=None):
    """Return the command, for a job with this [deepep] table or with none."""
    ours = {"job": {"custom_config_module": "epautotune.frameworks.torchtitan"}, "deepep": table} if table else {}
    (folder / "job.toml").write_text(TITAN_TOML + tomli_w.dumps(ours))
    return f"{DRIVERS}.titan_02", "--job.config_file", "job.toml"


def titan(framework, config):
    driver = f"{DRIVERS}.titan_0{framework[-1]}"
    return driver, "--module", driver, "--config", config


def assert_tuned_once(job, planted, num_ranks):
    job.assert_ended_on(planted.optimum, num_ranks)
    job.assert_loss_fell()
    assert len(job.tuners()) == 2


def assert_took_the_cache_and_reported(job, planted, num_ranks, path):
    job.assert_ended_on(planted.optimum, num_ranks)
    job.assert_loss_fell()
    assert job.tuners() == set()
    result = load_result(path)
    work = result.workload
    assert (work.hidden, work.num_experts, work.top_k, work.num_ranks) == (256, 16, 2, 2)
    assert {call["tokens"] for call in job.events("dispatch")} == {work.num_tokens}
    assert result.pair.num_sms == 32 and result.gain.value > 0
    assert re.search(rf"^\[titan\].*source=cache.* less time .*{path.name}", job.output, re.MULTILINE)


def test_torchtitan_02_with_a_dense_pipeline_stage_under_run_and_then_with_its_table(tmp_path):
    table = write_switch(tmp_path, ON_V1.search)
    flags = "--parallelism.pipeline_parallel_degree=2", "--parallelism.pipeline_parallel_microbatch_size=2"
    job = launch(tmp_path, "torchtitan-0.2", "2.1", 4, *RUN, *titan_02(tmp_path), *flags, slow=ON_V1.slow)
    assert_tuned_once(job, ON_V1, 2)
    job = launch(tmp_path, "torchtitan-0.2", "2.1", 4, *titan_02(tmp_path, table), *flags, "--job.dump_folder=dump")
    assert_took_the_cache_and_reported(job, ON_V1, 2, tmp_path / "dump" / "epautotune.json")


def test_torchtitan_02_with_its_table_under_run_compares_finalists_in_its_own_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FAST_SMS", "32")
    table = write_switch(tmp_path, ON_V1.search)
    table["search"] = ON_V1.search | {"max_steps": 40}
    command = "epautotune", "run", "-m", *titan_02(tmp_path, table), "--training.steps=44", "--job.dump_folder=dump"
    job = launch(tmp_path, "torchtitan-0.2", "2.1", 2, *command, slow=[{"num_sms": 20}])
    job.assert_loss_fell()
    result = load_result(tmp_path / "dump" / "epautotune.json")
    assert (result.steps.final, result.steps.stopped, result.steps.gain.value) == (True, None, pytest.approx(0.5))
    assert result.pair.num_sms == job.events("dispatch")[-1]["num_sms"] == 32
    assert len(re.findall(r"^\[titan\].*32 SMs. Steps take .* less time", job.output, re.MULTILINE)) == 1


def test_torchtitan_03_with_two_pipeline_stages_under_run_and_then_with_its_section(tmp_path):
    write_switch(tmp_path, ON_V2.search)
    name, stages = "torchtitan-0.3", "--parallelism.pipeline_parallel_degree=2"
    assert_tuned_once(launch(tmp_path, name, "2.1", 4, *RUN, *titan(name, "plain"), stages, slow=ON_V2.slow), ON_V2, 4)
    saving = "--deepep.save_to=saved.json", "--debug.save_config_file=config.json"
    job = launch(tmp_path, name, "2.1", 2, *titan(name, "tuned"), *saving, "--training.local_batch_size=1")
    assert_took_the_cache_and_reported(job, ON_V2, 2, tmp_path / "saved.json")
    assert json.loads((tmp_path / "outputs" / "config.json").read_text())["deepep"]["save_to"] == "saved.json"


@pytest.mark.parametrize("name", ["torchtitan-0.4"])  # by which newest.py selects it
def test_torchtitan_04_under_run_and_then_with_its_section(tmp_path, name):
    write_switch(tmp_path, ON_V2.search)
    assert_tuned_once(launch(tmp_path, name, "2.1", 2, *RUN, *titan(name, "plain"), slow=ON_V2.slow), ON_V2, 2)
    job = launch(tmp_path, name, "2.1", 2, *titan(name, "tuned"), "--output-dir=dump")
    assert_took_the_cache_and_reported(job, ON_V2, 2, tmp_path / "dump" / "epautotune.json")


@pytest.mark.parametrize(
    ("name", "tuned", "untouched"),
    [
        ("megatron-0.21", (*RUN, *MEGATRON, "hybrid"), (*MEGATRON, "hybrid")),
        ("torchtitan-0.4", (*RUN, *titan("0.4", "hybrid")), titan("0.4", "hybrid")),
        ("torchtitan-0.4", titan("0.4", "hybrid_tuned"), titan("0.4", "hybrid")),
    ],
    ids=["megatron-0.21", "torchtitan-0.4-under-run", "torchtitan-0.4-with-its-section"],
)
def test_hybrid_ep_survives_an_abort_and_a_hang_at_the_fastest_candidates(tmp_path, name, tuned, untouched):
    search = {"num_sms": [20, 32], "dispatch_chunk": [32, 128], "combine_chunk": [128, 256]}
    write_switch(tmp_path, search, trial_timeout_s=3, compile_timeout_s=0.1)
    fastest = {
        "abort": {"event": "dispatch", "num_sms": 20, "chunk": 128},
        "hang": {"event": "combine", "num_sms": 32, "chunk": 256},
    }
    slow = 2 * [when for when in off_the_optimum(HYBRID) if "num_sms" in when] + 2 * [{"chunk": 64}]
    slow += [{"event": op, "chunk": HYBRID[op]["chunk"]} for op in ("dispatch", "combine")]
    faults = [{"when": when, "kind": kind} for kind, when in fastest.items()]
    job = launch(tmp_path, name, "hybrid", 2, *tuned, slow=slow, ms=10, faults=faults)
    assert {fault["kind"] for fault in job.log.events("fault")} == set(fastest)
    job.assert_trained_with(HYBRID, 2)
    job.assert_loss_fell()
    assert len(job.events("realloc")) == 2 and "no layer uses DeepEP" not in job.output

    alone = launch(tmp_path, name, "hybrid", 2, *untouched)
    assert {(call["num_sms"], call["chunk"]) for call in alone.events("dispatch", "combine")} == {(16, 64)}
    assert sorted(job.losses) == sorted(alone.losses)


@pytest.mark.parametrize(
    ("flag", "warning"),
    [
        ("--model.name=qwen3", "qwen3 builds MoE layers and not DeepEPMoE"),
        ("--parallelism.expert_parallel_comm_backend=standard", "[deepep] is ignored, as the job does not use DeepEP"),
    ],
)
def test_torchtitan_02_says_when_deep_ep_is_not_used(tmp_path, flag, warning):
    job = launch(
        tmp_path, "torchtitan-0.2", "1", 2, *titan_02(tmp_path, {"autotune": True}), flag, "--training.steps=0"
    )
    assert job.output.count(warning) == 1 and job.log.events() == []


@pytest.mark.parametrize("name", ["torchtitan-0.3", "torchtitan-0.4"])
def test_later_torchtitan_says_when_deep_ep_is_not_used(tmp_path, name):
    job = launch(tmp_path, name, "2.1", 2, *titan(name, "without_deepep"))
    assert job.output.count("no layer uses DeepEP") == 1 and job.log.events() == []


def test_torchtitan_02_refuses_a_misspelt_key(tmp_path):
    assert "autotuen" in launch(tmp_path, "torchtitan-0.2", "1", 1, *titan_02(tmp_path, {"autotuen": 1}), code=1).output
