import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from epautotune.cli.main import main
from tests.support.command import epautotune, finish, start, start_python
from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import free_port
from tests.tuning import planted

slow, ranks16 = pytest.mark.slow, pytest.mark.ranks16
STATUS = {"hang": "hang", "trap": "trap", "kill": "killed", "raise": "error", "corrupt": "wrong"}


def fault(kind, rank=1):
    return {"when": {"event": "dispatch", "num_sms": 32, "nvl_chunk": 16, "rank": rank}, "kind": kind}


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.num_experts=9"], "cannot be shared evenly"),
        (["deepep.num_tokens=2000000"], "more than the limit of 1,048,576"),
        (["model.num_experts=100000"], "more than the limit of 8,192"),
        (["parallelism.expert_parallel_degree=4"], "does not divide the job's 2 rank"),
    ],
)
def test_a_bad_shape_is_refused_before_any_rank_starts(tmp_path, caplog, monkeypatch, overrides, message):
    monkeypatch.delattr(subprocess, "Popen")
    assert main(["tune", str(planted.config_file(tmp_path)), "--nproc=2", *(f"--set={o}" for o in overrides)]) == 2
    assert message in caplog.text


def test_the_config_is_never_overwritten(tmp_path, caplog):
    config = str(planted.config_file(tmp_path))
    assert main(["tune", config, "-o", config]) == 2
    assert "would overwrite the config" in caplog.text


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set=model.dim=8192"], "hidden size 8192 is too wide"),
        (["--set=parallelism.expert_parallel_degree=12", "--set=model.num_experts=24"], "no kernels for 12 ranks"),
        (["--set=deepep.search.num_sms=[7]"], "num_sms = [7] leaves nothing to try"),
        (["-o", "/"], "is a folder"),
    ],
)
def test_bad_input_is_one_message_and_exit_code_2(tmp_path, arguments, message):
    log = CallLog(tmp_path)
    done = epautotune("tune", planted.config_file(tmp_path), *arguments, env=double_env() | log.env, code=2)
    assert done.stderr.count(message) == 1
    assert "Traceback" not in done.stderr
    assert not log.events()


@slow
@pytest.mark.parametrize("command", ["tune", "train"])
@pytest.mark.parametrize("kind", STATUS)
def test_a_fault_at_the_fastest_candidate_costs_only_that_candidate(tmp_path, kind, command):
    log, output = planted.slow_elsewhere(tmp_path, faults=[fault(kind)]), tmp_path / "tuned.json"
    config = planted.config_file(tmp_path, trial_timeout_s=4 if kind == "hang" else 120, save_to=str(output))
    epautotune(command, config, env=double_env() | log.env, cwd=tmp_path)
    result, healthy = json.loads(output.read_text()), {"dispatch": (32, 8), "combine": (32, 8)}
    assert planted.failures_of(result) == {("dispatch", 32, 16): STATUS[kind]}
    assert planted.winners_of(result) == healthy
    if command == "train":
        assert planted.training_calls(log) == planted.in_all_four_calls(healthy)
    assert not any(alive(event["pid"]) for event in log.events("buffer"))


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_after_a_signal_no_process_is_left_and_the_same_command_goes_on(tmp_path, number):
    stuck = {"when": {"event": "dispatch", "nvl_chunk": 16}, "kind": "hang"}
    first, second = planted.slow_elsewhere(tmp_path, faults=[stuck]), planted.slow_elsewhere(tmp_path)
    config = planted.config_file(tmp_path, search={"strategy": "grid"}, autotune_warmup=1, autotune_repeat=3)
    process = start("tune", config, env=double_env() | first.env, cwd=tmp_path)
    wait_for(lambda: first.events("fault"))
    process.send_signal(number)
    assert finish(process, code=None).returncode != 0
    wait_for(lambda: not any(alive(event[pid]) for event in first.events("buffer") for pid in ("pid", "ppid")))

    assert "resuming" in epautotune("tune", config, env=double_env() | second.env, cwd=tmp_path).stderr
    result = json.loads((tmp_path / "tuned.json").read_text())
    assert (planted.winners_of(result), planted.failures_of(result)) == (planted.WINNERS, {})
    assert len(first.events("dispatch", nvl_chunk=24, rank=0)) > len(second.events("dispatch", nvl_chunk=8, rank=0))
    assert {trial["samples"] for trial in result["trials"]} == {3}


@slow
def test_eight_ranks_find_the_planted_optimum(tmp_path):
    log = planted.slow_elsewhere(tmp_path, ms=100, field="tail_ms", rank=5)
    epautotune("train", planted.config_file(tmp_path, 8), env=double_env("1.2.1") | log.env, timeout_s=280)
    assert planted.training_calls(log) == planted.in_all_four_calls(planted.WINNERS)
    assert not log.events("violation")


@ranks16
@pytest.mark.timeout(900)
def test_sixteen_ranks_under_two_agents_survive_a_trap_and_train_on_32_sms(tmp_path):
    log = planted.slow_elsewhere(tmp_path, ms=250, faults=[fault("trap", rank=11)])
    config = planted.config_file(tmp_path, 16, {"budget_s": 800}, save_to=str(tmp_path / "tuned.json"))
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=8", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    agents = [
        start_python(*torchrun, f"--node-rank={node}", "-m", "epautotune", "train", config, env=double_env() | log.env)
        for node in range(2)
    ]
    try:
        for agent in agents:
            finish(agent, timeout_s=850)
    finally:
        for agent in agents:
            agent.terminate()
    assert planted.failures_of(json.loads((tmp_path / "tuned.json").read_text())) == {("dispatch", 32, 16): "trap"}
    assert planted.training_calls(log) == planted.in_all_four_calls({"dispatch": (32, 8), "combine": (32, 8)})
    assert {violation["kind"] for violation in log.events("violation")} <= {"timeout"}  # the trapped rank's peers
