"""`apply` and `enable` on Hybrid-EP's buffer, on the double."""

import copy
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import epautotune
from tests.frameworks import glue
from tests.frameworks.scenes import apply, play, setup
from tests.frameworks.test_watch import in_trainer, switched_on
from tests.frameworks.winners import HYBRID, V1, assert_winners, changed, off_the_optimum
from tests.support.deep_ep_env import CallLog

OWN, WINNERS = [(16, 64)] * 2, [(20, 32), (32, 128)]
SEARCH = {"num_sms": [20, 32], "dispatch_chunk": [32], "combine_chunk": [128]}


def settings_of(calls):
    return [(call["num_sms"], call["chunk"]) for call in calls if call["rank"] == 0]


def reallocations(played):
    return len(played.log.events("realloc", rank=0))


@pytest.fixture
def hybrid(ranks, tmp_path):
    return lambda scene, *args, **settings: play(ranks(2), tmp_path, scene, *args, release="hybrid", **settings)


def applied(options):
    before = dict(os.environ)
    apply(HYBRID)
    glue.Hybrid(**options).step().step()
    assert dict(os.environ) == before


@pytest.mark.parametrize(("options", "ranks_per_host"), [({}, 2), ({"rows": 32}, 2), ({}, 1)])
def test_each_op_gets_its_winner_for_one_reallocation(hybrid, options, ranks_per_host):
    played = hybrid(applied, options, ranks_per_host=ranks_per_host)
    assert_winners(played.calls, HYBRID, 2)
    assert (reallocations(played), played.said("the winners took effect")) == (1, 1)


def test_fused_calls_keep_their_settings(hybrid):
    played = hybrid(applied, {"fused": True})
    assert settings_of(played.calls) == OWN * 4 and all(call["fused"] for call in played.calls)
    assert (reallocations(played), played.said("it fuses the permutation")) == (0, 1)


def fused_in_turns():
    apply(HYBRID)
    framework = glue.Hybrid()
    for framework.fused in (False, True) * 3:
        framework.step()


def test_calls_that_want_different_chunks_end_on_the_frameworks_own(hybrid):
    played = hybrid(fused_in_turns)
    assert settings_of(played.calls) == WINNERS * 2 + OWN * 10
    assert (reallocations(played), played.said("each change would reallocate")) == (2, 1)


def fused_on_a_handle():
    apply(HYBRID)
    framework = glue.Hybrid().forward()
    framework.fused = True
    framework.backward()


def test_a_handle_with_unequal_chunks_is_never_used_fused(hybrid):
    assert [call["fused"] for call in hybrid(fused_on_a_handle).calls] == [False] * 8


def undone_in_flight():
    with apply(HYBRID):
        framework = glue.Hybrid()
        earlier = copy.copy(framework.forward())
    framework.forward()
    earlier.backward()
    with apply(HYBRID):
        framework.forward()


def test_a_handle_finds_the_buffer_laid_out_for_its_chunks(hybrid):
    played = hybrid(undone_in_flight)
    assert settings_of(played.calls) == WINNERS + OWN + WINNERS * 2
    events = [event["event"] for event in played.log.events("realloc", "dispatch", rank=0)]
    assert events == ["realloc", "dispatch"] * 3 + ["dispatch"]


def capturing():
    return mock.patch("epautotune.transports.hybrid_ep.patch.is_capturing", return_value=True)


def captured(warm_up):
    framework = glue.Hybrid()
    with apply(HYBRID):
        if warm_up:
            framework.step()
        with capturing():
            framework.step()
        framework.step()
    framework.step()


def test_a_buffer_that_a_graph_points_to_is_never_reallocated(hybrid):
    played = hybrid(captured, True)
    assert settings_of(played.calls) == WINNERS * 6 + [(16, 32), (16, 128)] * 2 and reallocations(played) == 1
    played = hybrid(captured, False)
    assert settings_of(played.calls) == OWN * 6
    assert (reallocations(played), played.said("captured in a CUDA graph")) == (0, 1)


def both_buffers(result):
    apply(result)
    glue.V1().step()
    glue.Hybrid().step()


@pytest.mark.parametrize(("result", "sms"), [(HYBRID, [20] * 4 + [20, 32] * 2), (V1, [32] * 4 + [16] * 4)])
def test_a_result_goes_only_to_its_own_kind_of_buffer(hybrid, result, sms):
    played = hybrid(both_buffers, result)
    assert (played.sms(), played.said("the framework keeps its own settings")) == (sms, 1)


def stated_for_both_buffers():
    import deep_ep

    epautotune.enable({"deepep": {"autotune": False, "num_sms": 32}})
    glue.V1().step()
    glue.Hybrid(buffer=deep_ep.HybridEPBuffer(dist.group.WORLD, 256, 8, 4)).step()
    glue.Hybrid().step()


def test_the_switch_serves_whichever_buffer_is_built_and_replaces_only_defaults(hybrid):
    assert hybrid(stated_for_both_buffers).sms() == [32] * 8 + [16] * 4


def after_setup():
    epautotune.apply(setup(backend="hybrid-ep", num_sms=32))
    glue.Hybrid().step()


def test_the_framework_builds_its_own_buffer_after_setup(hybrid):
    played = hybrid(after_setup)
    assert (played.sms(), len(played.log.events("buffer", rank=0))) == ([32] * 4, 2)


def slow_but_for(folder, optimum):
    return CallLog(folder, [{"when": when, "ms": 15} for when in off_the_optimum(optimum)])


def two_steps():
    glue.Hybrid(rows=32).step().step()


@pytest.mark.slow
def test_enable_learns_from_the_calls_and_compares_no_steps_across_chunks(ranks, tmp_path):
    def start(log):
        env = log.env | {"NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": "96"}
        keys = {"release": "hybrid", "search": SEARCH, "autotune_warmup": 1, "autotune_repeat": 3}
        return ranks(2).run(switched_on, two_steps, tmp_path / "cache", env, **keys)[0][0]

    said = start(log := slow_but_for(tmp_path, HYBRID))
    assert "Hybrid-EP, 2 ranks x 8 tokens, hidden 256, top-2 of 8. The job's own setting is 16 SMs" in said
    assert "steps are not compared: the winners' chunk differs" in said and "trying" not in said
    assert (16, 96) in settings_of(log.events("combine"))
    assert settings_of(in_trainer(log, "dispatch", "combine")) == WINNERS * 4
    assert (len(in_trainer(log, "realloc")), log.events("violation")) == (1, [])

    said = start(again := CallLog(tmp_path))
    assert "source=cache" in said and settings_of(again.events("dispatch", "combine"))[-8:] == WINNERS * 4
    assert len({event["pid"] for event in again.events()}) == len(again.events("buffer")) == 2
    assert not again.events("violation", "destroy")
    capacities = [{event["max_tokens"] for event in in_trainer(each, "realloc")} for each in (log, again)]
    assert max(capacities[0]) == max(capacities[1])


def training():
    framework, optimizer = glue.Hybrid(), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for _ in range(16):
        framework.step()
        optimizer.step()


@pytest.mark.slow
def test_no_turn_in_the_steps_reallocates_even_across_domains(ranks, tmp_path):
    log = slow_but_for(tmp_path, changed(HYBRID, num_sms=32, chunk=64))
    search = {"num_sms": [32], "dispatch_chunk": [64], "combine_chunk": [64], "max_steps": 12}
    env = log.env | {"DEEP_EP_STANDIN_RANKS_PER_HOST": "1"}
    (said, _), _ = ranks(2).run(switched_on, training, tmp_path / "cache", env, release="hybrid", search=search)
    assert re.search(r"step \d+: \d+ SMs", said)
    events = in_trainer(log, "realloc", "dispatch")
    assert [event["event"] for event in events].count("realloc") == 1 and events[0]["event"] == "realloc"
    assert {event["num_sms"] for event in events[1:]} >= {16, 32} and not log.events("violation")
