import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epautotune.errors import InputError, RunError
from epautotune.results.fit import with_baseline
from epautotune.search.problem import build_space
from epautotune.space.settings import OPS
from epautotune.space.target import Gpu, why_illegal
from tests.space.kernel_asserts import broken
from tests.space.targets import LATER_RANKS, config, target


def everything(space):
    return [*space.candidates["dispatch"], *space.candidates["combine"]]


def check_runnable(machine, space):
    assert not {name for setting in everything(space) for name in broken(machine, setting, space.size)}
    assert set(space.default) <= set(everything(space))
    dispatch, combine = ({setting.num_sms for setting in space.candidates[op]} for op in OPS)
    assert dispatch == combine
    assert {(s.nvl_buffer, s.rdma_buffer) for s in everything(space)} == {(space.default.dispatch.nvl_buffer, 128)}


@pytest.mark.parametrize("ranks", LATER_RANKS)
def test_every_built_in_candidate_runs_on_the_one_buffer(ranks):
    space = build_space(target(ranks), config())
    check_runnable(target(ranks), space)
    assert space.default == target(ranks).default()


def listed(most, always):
    return st.lists(st.integers(0, most), max_size=3).map(lambda values: [*values, always])


@settings(max_examples=80)
@given(
    ranks=st.sampled_from(LATER_RANKS),
    hidden=st.sampled_from([256, 2048, 7168]),
    search=st.fixed_dictionaries(
        {
            "num_sms": listed(80, 12).map(lambda values: [2 * value for value in values]),
            "dispatch_nvl_chunk": listed(300, 8),
            "dispatch_rdma_chunk": listed(70, 16),
            "combine_nvl_chunk": listed(300, 2),
            "combine_rdma_chunk": listed(70, 16),
        }
    ),
    limit_mb=st.none() | st.integers(1800, 3000),
)
def test_each_point_of_a_users_grid_runs_or_has_a_reason(ranks, hidden, search, limit_mb):
    machine = target(ranks, hidden=hidden)
    space = build_space(machine, config(**search, max_buffer_mb=limit_mb))
    check_runnable(machine, space)
    assert limit_mb is None or space.size.total_bytes <= limit_mb * 2**20
    points = {
        start.replace(num_sms=sms, nvl_chunk=nvl, rdma_chunk=rdma)
        for start in space.default
        for sms, nvl, rdma in itertools.product(
            search["num_sms"],
            search[f"{start.op}_nvl_chunk"],
            search[f"{start.op}_rdma_chunk"] if ranks > 8 else [start.rdma_chunk],
        )
    }
    dropped = [(setting, reason) for reason, group in space.excluded.items() for setting in group]
    assert sorted([*everything(space), *(setting for setting, _ in dropped)]) == sorted({*points, *space.default})
    for setting, reason in dropped:
        assert reason == why_illegal(machine, setting) or "max_buffer_mb" in reason or "the other op" in reason


def test_built_in_axes_reach_past_deepeps_own_grid():
    one, two = (build_space(target(ranks), config()).axes for ranks in (8, 16))
    assert "rdma_chunk" not in one["dispatch"]
    assert max(one["dispatch"]["nvl_chunk"]) >= 2 * 32
    assert max(one["combine"]["nvl_chunk"]) >= 2 * 16
    assert max(two["dispatch"]["nvl_chunk"]) >= 2 * 44
    assert max(two["combine"]["nvl_chunk"]) >= 2 * 7
    assert max(two["dispatch"]["rdma_chunk"]) == 64  # the most that DeepEP takes


@pytest.mark.parametrize("gpu", [Gpu("NVIDIA H20", 78), Gpu("something new", 40), Gpu("something new", 300)])
def test_built_in_sm_counts_fit_the_gpu(gpu):
    counts = build_space(target(8, gpu=gpu), config()).axes["dispatch"]["num_sms"]
    assert 20 in counts
    assert gpu.num_sms // 3 <= max(counts) < gpu.num_sms


def test_free_memory_trims_the_largest_candidates_first():
    space = build_space(target(8), config(), free_bytes=2**30)
    assert space.short_of_memory
    assert sorted({setting.num_sms for setting in everything(space)})[-2:] == [48, 56]
    assert space.size.total_bytes <= 2**30
    with pytest.raises(RunError, match="even the baseline"):
        build_space(target(8), config(), free_bytes=2**20)


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ({"combine_rdma_chunk": [4, 8]}, r"combine_rdma_chunk = \[4, 8\] leaves nothing to try: on 2 nodes .* 12 or"),
        ({"num_sms": [64]}, r"num_sms = \[64\] leaves nothing to try"),
        ({"num_sms": [24], "max_sms": 8}, "max_sms = 8 leaves nothing to pick"),
        ({"max_buffer_mb": 100}, "Raise it to 448 or more"),
        ({"num_sms": range(1000), "dispatch_nvl_chunk": range(1000)}, "above the limit of 1,000,000"),
    ],
)
def test_a_search_with_nothing_or_too_much_to_try_is_refused(search, words):
    with pytest.raises(InputError, match=words):
        build_space(target(16), config(**search))


def test_num_sms_changes_only_the_sm_count_of_the_untuned_pair():
    expected = tuple(setting.replace(num_sms=32) for setting in target(16).default())
    assert with_baseline(target(16), config({"num_sms": 32})).baseline == expected
    with pytest.raises(InputError, match="4 to 56"):
        with_baseline(target(16), config({"num_sms": 64}))
