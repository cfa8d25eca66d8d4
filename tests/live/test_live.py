"""Finalists in the steps of real ranks, with `setup()` and with `enable()`. Only the steps' clock is faked."""

import shutil

import pytest
import torch
import torch.distributed as dist

import epautotune
from epautotune.results.format import load_result
from tests.live.loops import COSTS_S, train
from tests.support.deep_ep_env import CallLog

FEW = {"num_sms": [8, 32]}
WAYS = [
    ("setup", "1"),
    ("enable", "1"),
    *(pytest.param(how, "2.1", marks=pytest.mark.slow) for how in ("setup", "enable")),
]


def more_sms_are_faster(folder, edges=(24,)):
    return CallLog(folder, [{"when": {"event": "dispatch", "num_sms": {"max": edge}}, "ms": 25} for edge in edges])


@pytest.fixture(scope="module")
def tuned_caches():
    return {}


@pytest.fixture
def start(ranks, tmp_path, tmp_path_factory, tuned_caches):
    """Start a job whose transfers are tuned already, on 32 SMs. The starts of one test share a cache."""

    def run(how, release, cost, **options):
        if how and (how, release) not in tuned_caches:
            folder = tuned_caches[how, release] = tmp_path_factory.mktemp("tuned")
            env = more_sms_are_faster(folder).env
            ranks(2).run(train, how, release, env, cost, 1, search=FEW, cache_dir=str(folder / "cache"))
        if how and not (tmp_path / "cache").exists():
            shutil.copytree(tuned_caches[how, release] / "cache", tmp_path / "cache")
        log, pool = CallLog(tmp_path), ranks(2 * len(options.get("stages", "m")))
        runs = pool.run(train, how, release, log.env, cost, search=FEW, cache_dir=str(tmp_path / "cache"), **options)
        assert log.events("violation") == []
        assert len({event["pid"] for event in log.events()}) <= pool.size, "a child was started"
        return runs

    return run


@pytest.mark.parametrize(("how", "release"), WAYS)
def test_overlap_ends_on_fewer_sms_than_the_transfer_pick_and_a_restart_proves_it_again(start, tmp_path, how, release):
    path = tmp_path / "result.json"
    lead, other = start(how, release, "overlapped", save_to=str(path))
    assert lead.sms == other.sms and (lead.sms[1], lead.sms[-1]) == ({lead.metrics["baseline_num_sms"]}, {8})
    assert all(len(step) == 1 for step in lead.sms[1:])
    assert (lead.first["step_choice"], lead.metrics["step_choice"]) == ("comparing", "final")
    assert lead.metrics == other.metrics
    cost_s, baseline_sms = COSTS_S["overlapped"], lead.metrics["baseline_num_sms"]
    expected = {"num_sms": 8, "step_s": cost_s(8), "baseline_step_s": cost_s(baseline_sms)}
    expected["step_gain"] = 1 - cost_s(8) / cost_s(baseline_sms)
    assert {key: lead.metrics[key] for key in expected} == pytest.approx(expected, rel=0.03)
    assert (lead.said + other.said).count(f"8 SMs. Steps take {lead.metrics['step_gain']:.1%} less time") == 1
    saved = load_result(path)
    assert (saved.pair.num_sms, saved.steps.gain.value) == (8, lead.metrics["step_gain"])

    again, _ = start(how, release, "overlapped", steps=20)
    assert set().union(*again.sms[1:]) == {8, baseline_sms} and again.metrics["state"] == "away"
    assert "step_gain" not in again.first

    changed, _ = start(how, release, "exposed", steps=45)
    assert changed.sms[-1] == {32} and changed.metrics["step_gain"] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "release", "max_sms"),
    [("setup", "1", None), ("enable", "1", None), ("enable", "2.1", None), ("enable", "1", 40)],
)
def test_no_overlap_ends_above_the_default_cap_but_not_above_the_users(ranks, tmp_path, how, release, max_sms):
    log, path = more_sms_are_faster(tmp_path, (24, 74)), tmp_path / "result.json"
    search = {"max_sms": max_sms} if max_sms else {}
    lead, _ = ranks(2).run(
        train, how, release, log.env, "exposed", 60, search=search, cache_dir=str(tmp_path), save_to=str(path)
    )
    result = load_result(path)
    assert result.steps.final and lead.sms[-1] == {result.pair.num_sms} and not log.events("violation")
    if max_sms:
        assert result.pair.num_sms == max(set().union(*lead.sms[1:])) <= max_sms
    else:
        assert result.pair.num_sms > result.tuning.max_sms


def test_no_gain_is_said_and_the_framework_gets_its_own_setting_back(start, tmp_path):
    lead, _ = start("enable", "1", "flat", steps=45, save_to=str(tmp_path / "result.json"))
    assert lead.sms[-1] == {20} and lead.said.count("20 SMs. No gain") == 1
    assert (lead.metrics["step_gain"], lead.metrics["step_choice"]) == (0, "final")
    assert load_result(tmp_path / "result.json").kept_baseline


@pytest.mark.slow
@pytest.mark.parametrize("how", ["setup", "enable"])
@pytest.mark.parametrize("stages", ["mm", "dm"])
def test_a_pipeline_switches_in_one_step(start, how, stages):
    runs = start(how, "1", "overlapped", stages=stages, passes=2)
    with_experts = [run for rank, run in enumerate(runs) if stages[rank // 2] == "m"]
    assert [run.sms[1:] for run in with_experts] == [with_experts[0].sms[1:]] * len(with_experts)
    assert {frozenset(step) for step in with_experts[0].sms[1:]} == {frozenset({n}) for n in (8, 20, 32)}
    for run in runs if how == "setup" else with_experts:
        assert (run.metrics["num_sms"], run.metrics["step_choice"]) == (8, "final")
    assert sum(run.said.count("Steps take") for run in runs) == 1


def test_v1_trains_to_the_same_bits_under_recomputation(start):
    ours, plain = (start(how, "1", "overlapped", steps=20, passes=2) for how in ("enable", None))
    assert set().union(*ours[0].sms) == {8, 20, 32} and set().union(*plain[0].sms) == {20}
    assert [run.weights for run in ours] == [run.weights for run in plain]


def test_a_loop_with_no_torch_optimizer_marks_its_steps(start):
    assert start("enable", "1", "overlapped", by_hand=True)[0].sms[-1] == {8}


@pytest.mark.slow
def test_a_comparison_that_began_on_short_steps_makes_way_for_one_on_the_real_ones(ranks, tmp_path):
    log, path = more_sms_are_faster(tmp_path), tmp_path / "result.json"
    options = {"stages": "mm", "passes": 3, "short": 3, "cache_dir": str(tmp_path), "save_to": str(path)}
    runs = ranks(4).run(train, "enable", "1", log.env, "overlapped", 35, search=FEW, **options)
    assert all(run.sms[7:] == runs[0].sms[7:] for run in runs) and not log.events("violation")
    result = load_result(path)
    assert (result.workload.num_tokens, result.pair.num_sms, runs[0].sms[-1]) == (8, 8, {8})


def refusing(step, moe):
    """One rank passes a bad input first in some steps, by turns to the layer, to `dispatch` and to the op."""
    if step in range(3, 9):
        bad, x, ids, weights = dist.get_rank() == step % 2, torch.zeros(8, 256), torch.arange(2).repeat(8, 1), 1.0
        with pytest.raises(epautotune.EpautotuneError):
            if step % 3 == 0:
                moe(x[:, : 256 - bad])
            else:
                shape = 8 - (bad and step % 3 == 1), 2
                epautotune.dispatch(x, ids + 9 * (bad and step % 3 == 2), torch.full(shape, weights))


@pytest.mark.slow
def test_a_rank_that_refuses_a_dispatch_stays_in_step(start):
    lead, other = start("setup", "1", "overlapped", steps=35, each_step=refusing)
    assert lead.sms == other.sms and lead.metrics["num_sms"] == 8


@pytest.mark.parametrize("how", ["setup", "enable"])
def test_after_two_deaths_on_our_settings_a_job_runs_on_its_own(start, how):
    for _ in range(2):
        assert 32 in set().union(*start(how, "1", "exposed", steps=20, dies=True)[0].sms)
    lead, other = start(how, "1", "exposed", steps=8)
    assert lead.sms == other.sms == [{20}] * 8 and "num_sms=32" in lead.said
    assert 32 in set().union(*start(how, "1", "exposed", steps=12, name="another")[0].sms[1:])
