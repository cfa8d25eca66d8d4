import datetime
import json
import os
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import epautotune
from epautotune import hook
from epautotune.config.load import load_config
from epautotune.state import STATE
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.clock import deadlines_by
from tests.support.deep_ep_env import CallLog
from tests.tuning import planted


def step():
    x = torch.randn(32, 256, requires_grad=True)
    weights, topk_idx = torch.rand(32, 8).topk(2)
    rows, _, got_weights, handle = epautotune.dispatch(x, topk_idx, weights.requires_grad_())
    epautotune.combine(rows * got_weights.sum(1, keepdim=True), handle).sum().backward()


def start_and_step(config, env, release="1", **settings):
    """The result as JSON, or the error."""
    with fresh_deep_ep(release, env, **settings):
        try:
            result = epautotune.setup(config, dist.group.WORLD)
        except epautotune.EpautotuneError as error:
            return f"{'input' if isinstance(error, epautotune.InputError) else 'run'}: {error}"
        step()
        epautotune.shutdown()
        return json.loads(result.to_json())


def same_everywhere(results):
    assert all(result == results[0] for result in results)
    assert isinstance(results[0], dict), results[0]
    return results[0]


@pytest.mark.parametrize("release", [pytest.param("1.2.1", marks=pytest.mark.slow), "1"])
def test_children_find_an_optimum_that_one_rank_alone_feels_and_training_uses_it(ranks, tmp_path, release):
    config = planted.config(cache_dir=str(tmp_path / "cache"))
    log = planted.slow_elsewhere(tmp_path, field="tail_ms", rank=1)
    result = same_everywhere(ranks(2).run(start_and_step, config, log.env, release))
    assert (result["source"], planted.winners_of(result)) == ("tuned", planted.WINNERS)
    assert planted.training_calls(log) == planted.in_all_four_calls(planted.WINNERS)
    assert not log.events("violation")
    *children, trainer = log.events("buffer", rank=0)
    assert [child["ppid"] for child in children] == [trainer["pid"]] * len(children)
    assert (children[-1]["nvl_bytes"], children[-1]["num_qps"]) == (trainer["nvl_bytes"], trainer["num_qps"])

    # Only the lead's disk has the entry.
    again = CallLog(tmp_path)
    second = same_everywhere(ranks(2).run(start_with_own_disk, config, again.env, release))
    assert (second["source"], planted.winners_of(second)) == ("cache", planted.WINNERS)
    assert len({event["pid"] for event in again.events()}) == 2
    assert len(again.events("dispatch", "combine", rank=0)) == 4 + 4  # the check, and the step


def start_with_own_disk(config, env, release):
    if dist.get_rank():
        config["deepep"]["cache_dir"] += "-elsewhere"
    with mock.patch("subprocess.Popen", side_effect=AssertionError("a child was started")):
        return start_and_step(config, env, release)


@own_double_only
@pytest.mark.slow
def test_a_late_trap_and_stale_rows_are_blamed_on_the_right_candidates(ranks, tmp_path):
    faults = [
        # Its very last call of a trial, so the trap would surface in the next candidate's.
        {"when": {"event": "dispatch", "nvl_chunk": 16, "rank": 1}, "kind": "late_trap", "after": 3},
        {"when": {"event": "combine", "nvl_chunk": 8, "rank": 1}, "kind": "stale", "after": 1},
    ]
    log = planted.slow_elsewhere(tmp_path, faults=faults)
    config = planted.config(cache=False, autotune_warmup=1, autotune_repeat=1, search={"strategy": "grid"})
    result = same_everywhere(ranks(2).run(start_and_step, config, log.env))
    assert planted.failures_of(result) == {("dispatch", 32, 16): "trap", ("combine", 32, 8): "wrong"}
    assert planted.winners_of(result) == {"dispatch": (32, 8), "combine": (32, 2)}


@pytest.mark.slow
def test_without_isolation_the_trainer_tunes_and_survives_an_error_on_all_ranks(ranks, tmp_path):
    log = planted.slow_elsewhere(tmp_path, faults=[{"when": {"event": "combine", "nvl_chunk": 2}, "kind": "raise"}])
    result = same_everywhere(ranks(2).run(start_and_step, planted.config(isolate=False, cache=False), log.env))
    assert planted.winners_of(result) == planted.WINNERS
    assert planted.failures_of(result) == {("combine", 32, 2): "error"}
    assert len(log.events("buffer")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_without_isolation_a_trap_on_any_one_rank_is_an_error_on_all(ranks, tmp_path, rank):
    log = CallLog(tmp_path, faults=[{"when": {"event": "combine", "nvl_chunk": 2, "rank": rank}, "kind": "trap"}])
    errors = ranks(2).run(start_and_step, planted.config(isolate=False, cache=False), log.env, hang_s=2, timeout_s=60)
    ranks(2).stop()  # the timeout broke their process group
    assert all(error.startswith("run: ") and "isolate = true" in error for error in errors)


@pytest.mark.parametrize(
    ("release", "per_host", "isolate"),
    [
        ("2.5", 2, False),
        *(
            pytest.param(release, per_host, True, marks=pytest.mark.slow)
            for release in ("2.1", "2.5")
            for per_host in (2, 8)
        ),
    ],
)
def test_v2_finds_a_planted_optimum(ranks, tmp_path, release, per_host, isolate):
    slow = [{"num_sms": [count for count in range(2, 133) if count != 32]}, {"num_qps": [65, 129]}]
    log = CallLog(tmp_path, [{"when": {"event": ["dispatch", "combine"], **when}, "ms": 25} for when in slow])
    search = {"num_sms": [8, 32], "num_qps": [0, 17]}
    config = planted.config(4, search, backend="deepep-v2", isolate=isolate, cache=False, fp8=True)
    result = same_everywhere(ranks(4).run(start_and_step, config, log.env, release, ranks_per_host=per_host))
    assert result["dispatch"] == result["combine"] == {"num_sms": 32, "num_qps": 17}
    assert result["environment"]["num_nodes"] == (2 if per_host == 2 else 1)
    assert not log.events("violation")
    if isolate:
        assert planted.training_calls(log) == planted.in_all_four_calls({"dispatch": (32, 17), "combine": (32, 17)})


def start_where_only_compiles_take_time(config, log):
    with deadlines_by(lambda: sum(event["seconds"] for event in log.events("compile", rank=dist.get_rank()))):
        return start_and_step(config, log.env, "2.5", compile_s=1.5, formula="fail")


@own_double_only
@pytest.mark.slow
def test_v2_compiles_outside_deadlines_and_timings_and_copes_without_the_formula(ranks, tmp_path):
    config = planted.config(search={"num_sms": [8]}, trial_timeout_s=1, cache=False)
    result = same_everywhere(ranks(2).run(start_where_only_compiles_take_time, config, CallLog(tmp_path)))
    assert result["tuning"]["restarts"] == 0
    assert result["default"]["dispatch"]["num_sms"] == 20
    assert not planted.failures_of(result)
    assert max(trial["time_us"] for trial in result["trials"]) < 1.5e6


def uneven_job(config, env):
    """Return the result, and the collectives of a start and a step in the job's groups, untuned and tuned."""
    rank, groups = dist.get_rank(), [dist.new_group(members) for members in ([1, 2], [3, 4])]
    own, collectives = groups[(rank - 1) // 2] if rank else None, []

    def count():
        return np.array([group._get_sequence_number_for_group() for group in (dist.group.WORLD, own) if group])

    for autotune in (False, True):
        config["deepep"]["autotune"], before = autotune, count()
        with fresh_deep_ep("1", env):
            result = epautotune.setup(config, own)
            if rank:
                step()  # an untuned start builds its buffer only here
            collectives.append((count() - before).tolist())
            epautotune.shutdown()
    return json.loads(result.to_json()), collectives


@pytest.mark.slow
def test_two_groups_and_a_dense_stage_end_with_one_winner(ranks, tmp_path):
    log = planted.slow_elsewhere(tmp_path, ms=60)
    results, counts = zip(*ranks(5).run(uneven_job, planted.config(cache_dir=str(tmp_path)), log.env), strict=True)
    # A rank that waited for the tune in a collective would run into its group's timeout.
    assert all(untuned == tuned and tuned[0] == 0 for untuned, tuned in counts), counts
    assert counts[1][1][1] > 0  # building the buffer does count
    assert planted.winners_of(same_everywhere(results)) == planted.WINNERS
    assert [rank["rank"] for rank in results[0]["ranks"]] == [1, 2, 3, 4]
    assert len(list(tmp_path.glob("entries/*"))) == 1


def start_differently(case, env):
    odd, config = dist.get_rank() == 1, planted.config(autotune=False)
    if odd and case == "setting":
        config["deepep"]["num_sms"] = 24
    if odd and case == "routing":
        config["deepep"]["search"]["routing"] = "skewed"
    if odd and case == "shape":
        config["model"]["dim"] = 512
    if odd and case == "file":
        config = "missing.toml"
    with mock.patch("socket.gethostname", return_value=f"host{odd and case == 'hosts'}"):
        return start_and_step(config, env, "1.2.1" if case == "hosts" or (odd and case == "build") else "1")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("setting", "ranks disagree on [deepep] num_sms"),
        ("routing", "ranks disagree on [deepep.search] routing"),
        ("shape", "ranks disagree on hidden"),
        ("build", "ranks disagree on DeepEP build"),
        ("file", "missing.toml: cannot be read"),
        ("hosts", "spread over the hosts"),
    ],
)
def test_a_problem_on_one_rank_is_an_error_on_all(ranks, tmp_path, case, message):
    log = CallLog(tmp_path)
    for error in ranks(2).run(start_differently, case, log.env):
        assert error.startswith("input: ")
        assert message in error
    assert not log.events()


def set_up_twice(env, recording):
    config = planted.config(autotune=False)
    with fresh_deep_ep("1", env):
        first = epautotune.setup(config)
        with pytest.raises(epautotune.InputError, match="is a folder"):
            epautotune.record_routing(recording if dist.get_rank() else "/").__enter__()
        with epautotune.record_routing(recording):
            step()
        backend = STATE.backend
        assert epautotune.setup(config) is first
        with pytest.raises(epautotune.InputError, match="shutdown"):
            epautotune.setup(planted.config())
        assert STATE.backend is backend
        epautotune.shutdown()
        tuned = epautotune.setup(planted.config(backend="torch", cache=False, search={"routing": recording}))
        epautotune.shutdown()
    return first.source, tuned.source


def test_a_second_setup_keeps_the_buffer_and_recorded_routing_can_be_tuned_on(ranks, tmp_path):
    log = CallLog(tmp_path)
    assert ranks(2).run(set_up_twice, log.env, str(tmp_path / "r.npz")) == [("default", "tuned")] * 2
    assert len(log.events("buffer")) == len(log.events("destroy")) == 2
    assert planted.training_calls(log) == planted.in_all_four_calls({"dispatch": (20, 24), "combine": (20, 10)})
    assert np.load(tmp_path / "r.npz")["topk_idx"].shape == (1, 2, 32, 2)


def test_one_process_needs_no_group_and_the_hook_saves_and_logs_its_result(caplog):
    try:
        result = epautotune.setup({"model": {"dim": 64, "num_experts": 4, "top_k": 2}})
    finally:
        epautotune.shutdown()
    sizes, line = caplog.messages
    assert "assumed" in sizes
    assert "source=default" in line
    assert epautotune.load_result(line[line.index("(") + 1 : -1]) == result


def test_a_workload_that_cannot_fit_in_memory_is_refused_before_tuning():
    config = {"model": {"dim": 2**22, "num_experts": 4, "top_k": 2}, "deepep": {"autotune": True, "num_tokens": 2**20}}
    with pytest.raises(epautotune.InputError, match="timing this workload needs"):
        epautotune.setup(config)


def test_importing_the_package_loads_nothing_heavy():
    code = "import epautotune, sys; print(*(name in sys.modules for name in ('torch', 'deep_ep', 'logging')))"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ, check=True)
    assert shown.stdout.split() == ["False"] * 3


@pytest.mark.slow
def test_a_shared_gpu_gives_a_marked_result_that_is_never_stored_or_applied(ranks, tmp_path):
    config = planted.config(share_gpu=True, isolate=False, cache_dir=str(tmp_path / "cache"))
    result = same_everywhere(ranks(2).run(start_and_step, config, {}))
    assert (result["source"], result["environment"]["shared_gpu"]) == ("tuned", True)
    assert not (tmp_path / "cache").exists()

    path = tmp_path / "tuned.json"
    path.write_text(json.dumps(result))
    assert "shared one GPU" in ranks(2).run(start_and_step, planted.config(result=str(path)), {})[1]
    with fresh_deep_ep(), pytest.raises(epautotune.InputError, match="shared one GPU"):
        epautotune.apply(path)


def test_only_v1_can_share_a_gpu(ranks):
    errors = ranks(2).run(start_and_step, planted.config(share_gpu=True), {}, "2.5")
    assert all(error.startswith("input") and "share_gpu is for two ranks of DeepEP V1" in error for error in errors)


def start_with_metrics(config, env):
    with fresh_deep_ep("1", env), mock.patch("epautotune.tuning.session.logger") as logger:
        before = epautotune.metrics()
        epautotune.setup(config, dist.group.WORLD)
        step()
        metrics = epautotune.metrics()
        epautotune.shutdown()
    return before, metrics, [call.args[0] % call.args[1:] for call in logger.info.call_args_list]


def test_the_gain_is_in_the_log_and_the_metrics_until_tuning_is_disabled(ranks, tmp_path):
    config = planted.config(isolate=False, cache_dir=str(tmp_path / "cache"))
    (before, metrics, (line,)), (_, theirs, _) = ranks(2).run(
        start_with_metrics, config, planted.slow_elsewhere(tmp_path).env
    )
    assert (before, metrics) == ({}, theirs)
    assert (metrics["epautotune/num_sms"], metrics["epautotune/baseline_num_sms"]) == (32, 20)
    assert f"take {metrics['epautotune/gain']:.1%} less time" in line

    wrong = CallLog(tmp_path, faults=[{"when": {"event": "combine", "num_sms": 32, "rank": 1}, "kind": "corrupt"}])
    _, metrics, (line,) = ranks(2).run(start_with_metrics, config, wrong.env | {"EPAUTOTUNE_DISABLE": "1"})[0]
    assert "EPAUTOTUNE_DISABLE" in line
    assert {call["num_sms"] for call in wrong.events("dispatch", "combine")} == {20}

    _, metrics, _ = ranks(2).run(start_with_metrics, config, wrong.env)[0]
    assert (metrics["epautotune/source"], metrics["epautotune/num_sms"]) == ("default", 20)
    assert len(wrong.events("buffer", rank=0)) == 2  # one for each start
    assert not list((tmp_path / "cache").glob("entries/*"))


def groups_left_behind(config):
    before = len(dist.distributed_c10d._world.pg_map)
    hook.tune(load_config(config), torch.device("cpu"), force=False)
    epautotune.setup(config)
    during = len(dist.distributed_c10d._world.pg_map)
    epautotune.shutdown()
    return during - before, len(dist.distributed_c10d._world.pg_map) - before


def test_the_groups_that_a_start_makes_end_with_it(ranks):
    assert ranks(4).run(groups_left_behind, planted.config(autotune=False, backend="torch")) == [(1, 0)] * 4


def shut_down_while_gloo_is_busy(config):
    epautotune.setup(config)
    dist.barrier()
    group = weakref.ref(STATE.backend.group)
    group().allreduce([torch.ones(10_000_000), torch.ones(10_000_000)])  # whose thread needs the GIL to free them
    epautotune.shutdown()
    return group() is None


def test_shutdown_frees_a_group_whose_last_collective_is_still_ending(ranks):
    config = planted.config(autotune=False, backend="torch")
    assert all(ranks(4).run(shut_down_while_gloo_is_busy, config, timeout_s=60))


def set_up_on_own_clock(config):
    now = datetime.datetime(2030, 1, 1 + dist.get_rank(), tzinfo=datetime.timezone.utc)
    with mock.patch("epautotune.tuning.session.datetime") as clock:
        clock.datetime.now.return_value = now
        result = epautotune.setup(config)
    epautotune.shutdown()
    return result.to_json()


def test_an_untuned_result_is_the_same_on_ranks_whose_clocks_differ(ranks):
    first, second = ranks(2).run(set_up_on_own_clock, planted.config(autotune=False, backend="torch"))
    assert first == second and "2030-01-01" in first
