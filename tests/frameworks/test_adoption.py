"""After `apply(setup(...))` the framework takes over the buffer that is there."""

import pytest
import torch.distributed as dist

import epautotune
from tests.frameworks import glue
from tests.frameworks.scenes import play, setup
from tests.frameworks.winners import V1, V2, assert_winners, changed, write


def lives(played):
    return [event["event"] for event in played.log.events("buffer", "destroy", rank=0)]


def through_shutdown(path, options):
    epautotune.apply(setup(result=path))
    framework = glue.V1(**options).step()
    epautotune.shutdown()
    framework.buffer.get_dispatch_layout(glue.routing(256)[1], 2 * dist.get_world_size())
    if options.get("explicitly_destroy"):
        framework.buffer.destroy()


@pytest.mark.parametrize(
    ("release", "num_sms", "options"),
    [
        ("1.2.1", 32, {}),
        ("1", 4, {"num_qps_per_rank": 64}),
        ("2.1", 32, {"explicitly_destroy": True}),
    ],
)
def test_v1_has_one_buffer_until_the_framework_lets_go(ranks, tmp_path, release, num_sms, options):
    result = changed(V1, num_sms=num_sms)
    played = play(ranks(2), tmp_path, through_shutdown, str(write(tmp_path, result)), options, release=release)
    assert_winners(played.calls, result, 2)
    assert lives(played) == ["buffer", "destroy"]


def on_another_group_of_the_same_ranks(path):
    import deep_ep

    epautotune.apply(setup(result=path))
    group = dist.new_group()
    buffer = deep_ep.Buffer(group, 1024)
    assert buffer.group is group and not buffer.explicitly_destroy
    glue.V1(buffer=buffer).step()
    del buffer
    dist.destroy_process_group(group)


def test_the_adopted_buffer_shows_the_frameworks_own_arguments(ranks, tmp_path):
    played = play(ranks(2), tmp_path, on_another_group_of_the_same_ranks, str(write(tmp_path, V1)))
    assert lives(played) == ["buffer", "destroy"]


def larger(path):
    import deep_ep

    epautotune.apply(setup(result=path))
    glue.V1(buffer=deep_ep.Buffer(dist.group.WORLD, 2**29, 2**29 * (dist.get_world_size() > 8))).step()


@pytest.mark.parametrize("size", [2, pytest.param(16, marks=pytest.mark.ranks16)])
def test_a_larger_buffer_is_built_after_ours_is_gone_with_a_warning_across_nodes(ranks, tmp_path, size):
    played = play(ranks(size), tmp_path, larger, str(write(tmp_path, V1)))
    assert_winners(played.calls, V1, size)
    assert lives(played) == ["buffer", "destroy", "buffer"]
    assert played.said("epautotune run --result") == (size == 16)


@pytest.mark.ranks16
def test_across_nodes_v1_has_one_buffer(ranks, tmp_path):
    played = play(ranks(16), tmp_path, through_shutdown, str(write(tmp_path, V1)), {})
    assert_winners(played.calls, V1, 16)
    assert lives(played) == ["buffer", "destroy"]


def v2_trainer(keys, options):
    epautotune.apply(setup(backend="deepep-v2", **keys))
    buffer = glue.V2(6, deterministic=True, **options).step().buffer
    assert (buffer.num_max_tokens_per_rank, buffer.deterministic) == (8, True)


@pytest.mark.parametrize("release", ["2.1", "2.5"])
@pytest.mark.parametrize("winners", [True, False])
@pytest.mark.parametrize("options", [{}, {"allow_multiple_reduction": False}, {"num_allocated_qps": 40}])
def test_v2_is_adopted_where_the_arguments_match(ranks, tmp_path, release, winners, options):
    keys = {"result": str(write(tmp_path, V2))} if winners else {}
    played = play(ranks(2), tmp_path, v2_trainer, keys, options, release=release, ranks_per_host=1)
    assert played.sms() == [32 if winners else 6] * 4
    assert lives(played) == ["buffer", "destroy", "buffer"][: 3 if options else 2]
    assert played.said("cannot take over") == bool(options)
