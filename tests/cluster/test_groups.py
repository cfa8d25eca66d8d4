"""Which ranks measure, and what one expert-parallel group's trouble means for the others."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import epautotune
from benchmarks.scale import Job
from epautotune.cluster.channel import open_channel
from epautotune.cluster.job import destroy_groups, expert_group, temporary_groups
from epautotune.config.load import load_config
from epautotune.tuning.group import FROM_CONFIG, RankInfo, _plan, join_group
from epautotune.workers.pool import InChild
from epautotune.workers.worker import Reply, Start
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.deep_ep_env import CallLog
from tests.tuning import planted


def plan_of(groups, per_node, everyone=False):
    infos = {
        rank: RankInfo(ranks, {}, {"back end": "torch"}, ("cpu", 1), "", *[f"n{rank // per_node}"] * 2)
        for ranks in groups
        for rank in ranks
    }
    return _plan(dict(sorted(infos.items())), everyone)


@pytest.mark.parametrize(
    ("groups", "everyone", "measuring"),
    [
        ([[0, 1]], False, [0, 1]),
        ([[0, 2], [1, 3]], False, [0, 2, 1, 3]),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], False, [0, 1, 4, 5]),
        ([[0, 1], [2, 3], [4, 5]], True, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_two_whole_groups_measure_on_different_nodes(groups, everyone, measuring):
    plans = plan_of(groups, 4, everyone)
    assert [rank for rank, _ in plans[0].nodes] == measuring
    assert [rank for rank, plan in plans.items() if plan.measures] == measuring
    assert all((plan.members, plan.nodes) == ([0], []) for rank, plan in plans.items() if rank)


@pytest.mark.slow
def test_a_larger_job_asks_no_more_of_the_store():
    small, large = (Job(size, trials=40).measure() for size in (136, 272))
    assert small["ranks that measure"] == large["ranks that measure"] == 16
    assert small["their operations a trial"] == pytest.approx(large["their operations a trial"], rel=0.02)
    assert large["bytes of a start, a rank"] <= small["bytes of a start, a rank"]
    assert 0 < large["an idle rank's operations a second, at most"] <= 1


def set_up_differently(case):
    config, odd = planted.config(autotune=False, backend="torch"), dist.get_rank() == 3
    if odd and case == "degree":
        config["parallelism"]["expert_parallel_degree"] = 4
    with pytest.raises(epautotune.InputError) as caught:
        epautotune.setup(config, None if odd and case == "group" else FROM_CONFIG)
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "said"),
    [("degree", "expert_parallel_degree: rank 0 has 2, and rank 3 has 4"), ("group", "only one of ranks 0 and 3")],
)
def test_ranks_that_would_make_different_groups_say_so(ranks, case, said):
    assert all(said in error for error in ranks(4).run(set_up_differently, case, timeout_s=60))


def count_groups():
    config, counts = load_config(planted.config()), []
    destroy_groups()
    before = len(dist.distributed_c10d._world.pg_map)
    kept = expert_group(config)
    with temporary_groups():
        dist.barrier(expert_group(config))  # gloo fails a peer that is still connecting to a destroyed group
        counts.append(len(dist.distributed_c10d._world.pg_map) - before)
    counts.append(len(dist.distributed_c10d._world.pg_map) - before)
    dist.barrier(kept)
    destroy_groups()
    return [*counts, len(dist.distributed_c10d._world.pg_map) - before]


def test_subgroups_are_destroyed(ranks):
    assert ranks(4).run(count_groups) == [[2, 1, 0]] * 4


def tune_in_groups_of_one(config):
    results = []
    with mock.patch("epautotune.tuning.group.node_name", return_value=f"n{dist.get_rank() // 2}"), temporary_groups():
        for _ in range(2):
            results.append(epautotune.setup(config))
            epautotune.shutdown()
    return [(result.source, str(result.pair), [times.rank for times in result.ranks]) for result in results]


@pytest.mark.slow
def test_ranks_that_do_not_measure_get_the_winner(ranks, tmp_path):
    config = planted.config(1)
    config["deepep"] = {"autotune": True, "backend": "torch", "cache_dir": str(tmp_path)}
    first, *others = ranks(4).run(tune_in_groups_of_one, config)
    assert others == [first] * 3
    (source, pair, measured), again = first
    assert (source, measured, again[:2]) == ("tuned", [0, 2], ("cache", pair))


def troubles_of_the_second_group(envs):
    config, rank = load_config(planted.config()), dist.get_rank()
    with fresh_deep_ep("1", envs[rank // 2]), temporary_groups(), open_channel() as channel:
        group = join_group(channel, config, FROM_CONFIG, torch.device("cpu"))
        with group.open_pool(config) as pool:
            spawn = pool._runner._spawn

            def flaky(generation):
                if generation == 0 and rank == 3:
                    raise OSError("no memory")
                spawn(generation)

            pool._runner._spawn = flaky
            if rank:
                return pool.follow()
            start = pool._ask(Start(0, patience_s=200))
            pair = pool.target.untuned(config.deepep)
            pool.open(pool.target.size(pair))
            trial = pool.trial(pair[0], 1, 2)
            pool.stop()
            pool.dismiss()
            return start, trial


@own_double_only
def test_a_failed_trial_stops_one_group_and_a_failed_start_stops_all(ranks, tmp_path):
    slow = CallLog(tmp_path, delays=[{"when": {"event": "dispatch"}, "ms": 400}])
    bad = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "rank": 1}, "kind": "trap"}])
    start, trial = ranks(4).run(troubles_of_the_second_group, [slow.env, bad.env])[0]
    assert "on rank 3, no child process could start" in start.cause
    assert not start.passed_elsewhere
    assert (trial.kind, trial.passed_elsewhere) == ("trap", True)
    assert trial.cause.startswith("on rank 3")


def test_a_pause_counts_against_no_child(monkeypatch):
    now = SimpleNamespace(s=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: now.s)

    def ask(polls):
        def poll(_):
            seconds, ready = polls.pop(0)
            now.s += seconds
            return ready

        runner, pipe = InChild(None, None), mock.Mock(poll=poll, recv=Reply)
        runner._child = mock.Mock(poll=lambda: None), pipe, None
        return runner._ask(Start(1, patience_s=5, limit_s=20), mock.Mock(alarms=lambda scope: 0), "")

    assert ask([(0.2, False), (3600, False), (0.2, False), (0.1, True)]) == Reply()
    assert ask([(0.2, False)] * 30).kind == "hang"
