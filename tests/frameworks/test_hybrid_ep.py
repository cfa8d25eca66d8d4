"""`apply` and `enable` on Hybrid-EP's buffer, on the double."""

import copy
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import epautotune
from tests.double.fresh import fresh_deep_ep, own_double_only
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


def test_fused_calls_keep_their_settings_where_the_winners_chunks_differ(hybrid):
    played = hybrid(applied, {"fused": True})
    assert settings_of(played.calls) == OWN * 4 and all(call["fused"] for call in played.calls)
    assert (reallocations(played), played.said("fuse_permute = true")) == (0, 1)


def applied_fused(result):
    apply(result)
    glue.Hybrid(fused=True).step()


def test_fused_calls_get_winners_with_one_chunk_and_permute_on_the_sms_that_are_left(hybrid):
    played = hybrid(applied_fused, changed(HYBRID, num_sms=48, chunk=128))
    assert settings_of(played.calls) == [(48, 128)] * 4 and all(call["fused"] for call in played.calls)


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
def test_enable_learns_from_the_calls_and_a_restart_needs_no_child(ranks, tmp_path):
    def start(log):
        env = log.env | {"NUM_OF_TOKENS_PER_CHUNK_COMBINE_API": "96"}
        search = SEARCH | {"objective": "transfer"}
        keys = {"release": "hybrid", "search": search, "autotune_warmup": 1, "autotune_repeat": 3}
        return ranks(2).run(switched_on, two_steps, tmp_path / "cache", env, **keys)[0][0]

    said = start(log := slow_but_for(tmp_path, HYBRID))
    assert "Hybrid-EP, 2 ranks x 8 tokens, hidden 256, top-2 of 8. The job's own setting is 16 SMs" in said
    assert (16, 96) in settings_of(log.events("combine"))
    assert settings_of(in_trainer(log, "dispatch", "combine")) == WINNERS * 4
    assert (len(in_trainer(log, "realloc")), log.events("violation")) == (1, [])

    said = start(again := CallLog(tmp_path))
    assert "source=cache" in said and settings_of(again.events("dispatch", "combine"))[-8:] == WINNERS * 4
    assert len({event["pid"] for event in again.events()}) == len(again.events("buffer")) == 2
    assert not again.events("violation", "destroy")
    capacities = [{event["max_tokens"] for event in in_trainer(each, "realloc")} for each in (log, again)]
    assert max(capacities[0]) == max(capacities[1])


def fused_with_ids_and_unequal_rows():
    import deep_ep

    buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, 256, 8, 4, enable_custom_allgather=True)
    x, chosen, weights, _ = glue.routing(256, tokens=(528, 200)[dist.get_rank()])
    buffer.dispatch_with_permute(
        hidden=x, topk_idx=2 * chosen, topk_weights=weights, num_of_experts=8, pad_multiple=32,
        fuse_permute_dispatch=True, num_of_tokens_per_rank=528,
    )  # fmt: skip


def on_a_ragged_build(scene, cache, env, search):
    """Later builds pad each rank's rows to a count that the call names. The double does not, so a wrapper does."""
    with fresh_deep_ep("hybrid", env):
        import deep_ep

        plain = deep_ep.HybridEPBuffer.dispatch_with_permute

        def padding(buffer, *, num_of_tokens_per_rank, **call):
            places = torch.arange(num_of_tokens_per_rank) % len(call["hidden"])
            return plain(buffer, **{k: v[places] if torch.is_tensor(v) else v for k, v in call.items()})

        deep_ep.HybridEPBuffer.dispatch_with_permute = padding
        epautotune.enable(
            {"deepep": {"cache_dir": str(cache), "search": search, "autotune_warmup": 1, "autotune_repeat": 2}}
        )
        try:
            scene()
        finally:
            epautotune.shutdown()


@pytest.mark.slow
@own_double_only
def test_trials_repeat_the_jobs_calls_and_fused_ones_end_on_one_chunk(ranks, tmp_path):
    slow = [{"event": "dispatch", "chunk": 128, "ms": 40}, {"event": "combine", "chunk": 64, "ms": 200}]
    slow.append({"event": ["dispatch", "combine"], "num_sms": 24, "ms": 100})
    log = CallLog(tmp_path, [{"ms": when.pop("ms"), "when": when} for when in slow])
    search = {"num_sms": [24, 48], "dispatch_chunk": [64, 128], "combine_chunk": [64, 128], "objective": "transfer"}
    ranks(2).run(on_a_ragged_build, fused_with_ids_and_unequal_rows, tmp_path / "cache", log.env, search)
    assert settings_of(in_trainer(log, "dispatch")) == [(48, 128)] and not log.events("violation")
    assert {(call["fused"], call["pad"], call["tokens"]) for call in log.events("dispatch")} == {(True, 32, 528)}
    assert [event["custom_allgather"] for event in log.events("buffer")] == [True] * 4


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
