import copy
import gc
import inspect
import re
import sys
import types
import weakref
from unittest import mock

import pytest
import torch.distributed as dist

import epautotune
from epautotune.errors import InputError
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.frameworks import glue
from tests.frameworks.scenes import apply, play
from tests.frameworks.winners import V1, V2, assert_winners, changed, tuned_for, write

OWN_CONFIG = (8, 6, 256, 12, 128)


def v1_trainer(result, style):
    import deep_ep

    apply(result)
    framework = {
        "getters": glue.V1,
        "own config": lambda: glue.V1(deep_ep.Config(*OWN_CONFIG), hidden=256 if "workload" in result else 512),
        "fixed bytes": lambda: glue.V1(buffer=deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes=128, num_qps_per_rank=1)),
    }[style]()
    for num_sms in (20, 24, 2):
        deep_ep.Buffer.set_num_sms(num_sms)
        framework.step()


@pytest.mark.parametrize("result", [V1, tuned_for(V1, 2)], ids=["minimal", "full"])
@pytest.mark.parametrize("style", ["getters", "own config", "fixed bytes"])
@pytest.mark.parametrize("release", ["1.2.1", "1", "2.1"])
def test_v1_calls_use_the_winners_on_one_buffer(ranks, tmp_path, release, style, result):
    played = play(ranks(2), tmp_path, v1_trainer, result, style, release=release)
    assert_winners(played.calls, V1, 2)
    assert len(played.log.events("buffer")) == 2
    assert (played.said("took effect on 2 ranks"), played.said("never took effect")) == (1, 0)


def v2_trainer(result, options):
    apply(result)
    glue.V2(**options).step().step()


@pytest.mark.parametrize("options", [{}, {"num_sms": 6}, {"num_allocated_qps": 4}, {"allow_hybrid_mode": False}])
@pytest.mark.parametrize("ranks_per_host", [1, 2])
@pytest.mark.parametrize("release", ["2.1", "2.5"])
def test_v2_calls_use_the_winners(ranks, tmp_path, release, ranks_per_host, options):
    played = play(ranks(2), tmp_path, v2_trainer, V2, options, release=release, ranks_per_host=ranks_per_host)
    assert_winners(played.calls, V2, 2)
    assert (played.said("took effect on 2 ranks"), played.said("never took effect")) == (1, 0)


def formula_left_to_deep_ep():
    with mock.patch.object(glue.V2, "_sms", return_value=0):
        v2_trainer(V2, {})


@own_double_only
def test_v2_needs_no_working_formula(ranks, tmp_path):
    played = play(ranks(2), tmp_path, formula_left_to_deep_ep, release="2.1", ranks_per_host=1, formula="fail")
    assert_winners(played.calls, V2, 2)


def outgrown_in_flight():
    import deep_ep

    hint = deep_ep.Buffer.get_dispatch_config(2).get_nvl_buffer_size_hint(512, 2)
    apply(V1)
    assert deep_ep.Buffer.get_dispatch_config(2).get_nvl_buffer_size_hint(512, 2) == hint
    framework = glue.V1().forward()
    deep_ep.Buffer.set_num_sms(48)
    framework.backward()


def test_the_getters_tell_the_truth_and_a_replaced_buffer_serves_the_old_handles(ranks, tmp_path):
    played = play(ranks(2), tmp_path, outgrown_in_flight)
    assert_winners(played.calls, V1, 2)
    assert len(played.log.events("buffer", rank=0)) == 2


def copied_handle():
    apply(V1)
    framework = glue.V1().forward()
    framework.handle = tuple(tensor.clone() for tensor in framework.handle)
    framework.backward()


def test_a_handle_that_the_framework_copied_gets_the_winners(ranks, tmp_path):
    assert_winners(play(ranks(2), tmp_path, copied_handle).calls, V1, 2)


def handles_across_changes(result, own):
    import deep_ep

    roomy = {"buffer": deep_ep.Buffer(dist.group.WORLD, 2**28)} if result["backend"] == "deepep-v1" else None
    old = glue.V1(deep_ep.Config(*OWN_CONFIG) if own else None, **roomy) if roomy else glue.V2(8 if own else 0)
    old.forward()
    outer = apply(result)
    middle = copy.copy(old).forward()
    inner = apply(changed(result, num_sms=12))
    new = copy.copy(old).forward()
    old.backward()
    middle.backward()
    inner.undo()
    last = copy.copy(old).forward()
    outer()
    new.backward()
    last.backward()
    copy.copy(old).step()


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("result", "release"), [(V1, "1"), (V2, "2.1"), (V2, "2.5")])
def test_a_handle_keeps_its_sm_count_through_apply_and_undo(ranks, tmp_path, result, release, own):
    hosts = {"ranks_per_host": 1} if result is V2 else {}
    sms = play(ranks(2), tmp_path, handles_across_changes, result, own, release=release, **hosts).sms()
    before = sms[0]
    assert before not in (12, 32)
    assert sms[::2] == sms[1::2] == [before, 32, 12, before, 32, 32, 12, 32, before, before]


def undone_with_fewer_sms():
    framework = glue.V1()
    with apply(changed(V1, num_sms=4)):
        framework.step()
    framework.step()
    gc.disable()
    buffer = weakref.ref(framework.buffer)
    del framework
    gc.enable()
    assert buffer() is None, "its destructor is collective, so it must not wait for the garbage collector"


def test_undo_needs_no_new_buffer(ranks, tmp_path):
    played = play(ranks(2), tmp_path, undone_with_fewer_sms)
    assert played.sms() == [4] * 4 + [20] * 4
    assert len(played.log.events("buffer")) == 2


def too_late(result):
    framework = glue.V1().step() if result["backend"] == "deepep-v1" else glue.V2(num_allocated_qps=4).step()
    framework.fixed = True
    apply(result)
    framework.step().step()


@pytest.mark.parametrize(("result", "reason"), [(V1, "NVL and 0 RDMA bytes"), (V2, "need 33 queue pairs")])
def test_an_earlier_buffer_that_is_too_small_keeps_its_settings(ranks, tmp_path, result, reason):
    played = play(ranks(2), tmp_path, too_late, result, release="2.1")
    assert len(set(played.sms())) == 1 and 32 not in played.sms()
    assert (played.said(reason), len(played.lines)) == (1, 1)


def low_latency():
    import deep_ep

    apply(changed(V1, num_sms=4))
    glue.V1(low_latency_mode=True, num_qps_per_rank=3).step()
    deep_ep.Buffer(dist.group.WORLD, 1024, 2048, True, 3)


def test_low_latency_buffers_are_left_alone(ranks, tmp_path):
    played = play(ranks(2), tmp_path, low_latency)
    assert played.sms() == [20] * 4
    plain = played.log.events("buffer", rank=0)[-1]
    assert (plain["nvl_bytes"], plain["rdma_bytes"], plain["num_qps"]) == (1024, 2048, 3)
    assert (played.said("uses DeepEP's low-latency mode"), played.said("never took effect")) == (1, 0)


def misfit(result, generation):
    if result:
        apply(result)
    getattr(glue, generation)().step().step()


def calls_and_sizes(played):
    keys = ("event", "num_sms", "nvl_chunk", "nvl_bytes", "rdma_bytes", "num_qps")
    return [[event.get(key) for key in keys] for event in played.log.events("buffer", "dispatch", "combine", rank=0)]


@pytest.mark.parametrize(
    ("result", "generation", "message"),
    [
        (tuned_for(V1, 4), "V1", "its rank count is 4, and this job's 2"),
        (tuned_for(V2, 4), "V2", "its rank count is 4, and this job's 2"),
        (tuned_for(V2, 2, hidden=512), "V2", "its hidden size is 512, and this job's 256"),
        (V1, "V2", 'Tune again with .deepep. backend = "deepep-v2"'),
        (V2, "V1", 'Tune again with .deepep. backend = "deepep-v1"'),
        (changed(V1, num_sms=134), "V1", "the GPU has 132 SMs"),
    ],
)
def test_a_misfit_changes_nothing_and_warns_once(ranks, tmp_path, result, generation, message):
    (tmp_path / "plain").mkdir()
    plain = play(ranks(2), tmp_path / "plain", misfit, None, generation, release="2.1")
    played = play(ranks(2), tmp_path, misfit, result, generation, release="2.1")
    assert calls_and_sizes(played) == calls_and_sizes(plain) != []
    assert len(played.lines) == 1 and re.search(message, played.lines[0])


def draft_model():
    apply(tuned_for(V1, 2))
    model, draft = glue.V1(hidden=256), glue.V1(hidden=512)
    for framework in (model, draft, model, draft):
        framework.step()


def test_a_second_buffer_of_another_width_keeps_its_settings_beside_the_winners(ranks, tmp_path):
    played = play(ranks(2), tmp_path, draft_model)
    assert played.sms() == ([32] * 4 + [20] * 4) * 2
    assert (played.said("its hidden size is 256, and this job's 512"), len(played.lines)) == (1, 2)


def wider_rows():
    apply(changed(V1, num_sms=64))
    framework = glue.V1(hidden=256)
    framework.get_buffer()
    framework.hidden, framework.fixed = 512, True
    framework.step()


def test_rows_too_wide_for_the_winners_keep_the_frameworks_settings(ranks, tmp_path):
    played = play(ranks(2), tmp_path, wider_rows)
    assert played.sms() == [20] * 4
    assert (played.said("at hidden size 512 the winners need"), len(played.lines)) == (1, 1)


def test_a_result_for_another_workload_is_used_with_a_warning(ranks, tmp_path):
    result = tuned_for(V1, 2, num_experts=8, top_k=4, num_tokens=4096)
    played = play(ranks(2), tmp_path, misfit, result, "V1")
    assert_winners(played.calls, V1, 2)
    assert played.said("tuned for num_experts = 8 (here 4), top_k = 4 (here 2), num_tokens = 4096 (here 8)") == 1


def each_its_own(results, generation, built_before):
    import deep_ep

    options = {"buffer": deep_ep.Buffer(dist.group.WORLD, 2**28)} if built_before else {}
    with mock.patch("epautotune.frameworks.apply.ARRIVAL_S", 30 if all(results) else 0.2):
        if result := results[dist.get_rank()]:
            apply(result)
        getattr(glue, generation)(**options).step()


@pytest.mark.parametrize(
    ("results", "generation", "built_before", "message"),
    [
        ([V1, changed(V1, num_sms=48)], "V1", False, "ranks 0 and 1 hold different winners"),
        ([V1, changed(V1, nvl_chunk=5)], "V1", True, "ranks 0 and 1 hold different winners"),
        ([V2, changed(V2, num_qps=200)], "V2", False, "ranks 0 and 1 hold different winners"),
        ([None, V1], "V1", True, "rank 0 did not join"),
    ],
)
def test_ranks_that_disagree_keep_the_frameworks_settings(ranks, tmp_path, results, generation, built_before, message):
    played = play(ranks(2), tmp_path, each_its_own, results, generation, built_before, release="2.1")
    assert len({call["num_sms"] for call in played.calls} - {32, 48}) == 1 and 32 not in played.sms()
    assert played.said(message) == len(played.lines) == sum(map(bool, results))


def hook_then_framework(path):
    config = {"model": {"dim": 256, "num_experts": 4, "top_k": 2}, "deepep": {"backend": "deepep", "result": path}}
    apply(changed(V1, num_sms=12))
    result = epautotune.setup(config, dist.group.WORLD)
    epautotune.dispatch(*glue.routing(256)[:3])
    epautotune.apply(result)
    glue.V1().step()


def test_the_hook_ignores_the_patch_and_gives_way_to_the_frameworks_buffer(ranks, tmp_path):
    played = play(ranks(2), tmp_path, hook_then_framework, str(write(tmp_path, V1)))
    assert set(played.sms()) == {32}
    lives = played.log.events("buffer", "destroy", rank=0)
    assert [event["event"] for event in lives] == ["buffer", "destroy", "buffer"]


@pytest.mark.parametrize(
    ("result", "release", "message"),
    [
        ({**V1, "backend": "torch"}, "1", "tuned on the torch back end"),
        (changed(V1, num_sms=31), "1", "num_sms must be even"),
        (changed(V1, nvl_chunk=288), "1", "the NVL chunk must be 1 to 287"),
        (changed(V1, rdma_chunk=65), "1", "the RDMA chunk must be 1 to 64"),
        (tuned_for(changed(V1, rdma_chunk=8), 16), "1", "on 2 nodes combine needs an RDMA chunk of 12"),
        (changed(V2, num_sms=31), "2.5", "num_sms must be even"),
        (changed(V2, num_qps=1025), "2.5", "queue pairs"),
        (V2, "1", r"the installed DeepEP \(1\) lacks"),
        (V1, "2.5", r"the installed DeepEP \(2.5\) lacks"),
    ],
)
def test_unusable_results_are_refused_at_once(tmp_path, result, release, message):
    with fresh_deep_ep(release), pytest.raises(InputError, match=f"tuned.json: .*{message}"):
        epautotune.apply(write(tmp_path, result))


def test_only_results_and_paths_are_taken():
    with pytest.raises(InputError, match="cannot use a dict"):
        epautotune.apply(V1)


@pytest.mark.parametrize(("result", "release"), [(V1, "1"), (V1, "2.1"), (V2, "2.1"), (V2, "2.5")])
@pytest.mark.parametrize("undo", [lambda applied: applied.undo(), lambda applied: epautotune.shutdown()])
def test_undo_restores_deep_ep_exactly(result, release, undo):
    with fresh_deep_ep(release):
        import deep_ep.utils

        def state():
            return [dict(vars(item)) for item in (deep_ep.utils, *filter(inspect.isclass, vars(deep_ep).values()))]

        before, first, second = state(), apply(result), apply(result)
        from deep_ep.utils import EventOverlap

        assert EventOverlap is deep_ep.EventOverlap and state() != before
        undo(first)
        undo(second)
        undo(second)
        assert state() == before


def test_glue_that_gave_up_on_deep_ep_is_named(ranks, tmp_path):
    assert play(ranks(2), tmp_path, imported_too_early).said("fused_a2a was imported before apply()") == 2


def imported_too_early():
    with mock.patch.dict(sys.modules):
        sys.modules["megatron.core.transformer.moe.fused_a2a"] = types.SimpleNamespace(HAVE_DEEP_EP=False)
        apply(V1)


@pytest.mark.ranks16
@pytest.mark.parametrize("style", ["getters", "own config", "fixed bytes"])
def test_across_nodes_the_buffer_gets_enough_bytes_and_queue_pairs(ranks, tmp_path, style):
    played = play(ranks(16), tmp_path, v1_trainer, V1, style)
    assert_winners(played.calls, V1, 16)
    assert [buffer["num_qps"] for buffer in played.log.events("buffer")] == [32] * 16


def too_late_across_nodes():
    import deep_ep

    roomy = glue.V1(buffer=deep_ep.Buffer(dist.group.WORLD, 2**29, 2**29))
    apply(V1)
    roomy.step()


@pytest.mark.ranks16
def test_across_nodes_an_earlier_buffer_keeps_its_queue_pairs(ranks, tmp_path):
    played = play(ranks(16), tmp_path, too_late_across_nodes)
    assert played.sms() == [20] * 4
    assert played.said("need 32 queue pairs, and the Buffer has 24") == 1


@pytest.mark.ranks16
def test_across_nodes_a_minimal_result_is_checked_for_the_real_group(ranks, tmp_path):
    played = play(ranks(16), tmp_path, misfit, changed(V1, rdma_chunk=8), "V1")
    assert played.sms() == [20] * 8 and played.said("on 2 nodes combine needs an RDMA chunk of 12") == 1
