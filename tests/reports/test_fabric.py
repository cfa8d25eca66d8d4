import pytest

from epautotune.reports.fabric import fabric_warnings, find_stragglers, gigabytes_per_s
from epautotune.results.format import RankTimes
from tests.reports.examples import rank_times


def accused(ranks, on_gpu=True):
    return [straggler.ranks for straggler in find_stragglers(ranks, on_gpu)]


@pytest.mark.parametrize("size", [2, 4, 16])
def test_one_slow_rank_is_named(size):
    assert accused(rank_times([0, 300] + [0] * (size - 2))) == [(1,)]


def test_a_slow_node_is_named_once():
    ranks = rank_times([0] * 8 + [300] * 8)
    assert accused(ranks) == [tuple(range(8, 16))]
    assert fabric_warnings(ranks, on_gpu=True)[0].startswith("Node node1 is consistently slower")


def test_one_slow_rank_does_not_get_its_small_node_blamed():
    assert accused(rank_times([0, 0, 0, 900], per_host=2)) == [(3,)]


def test_a_slow_node_does_not_hide_a_slow_rank_elsewhere():
    assert accused(rank_times([300] * 4 + [0] * 7 + [300], per_host=4)) == [(0, 1, 2, 3), (11,)]


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("noise", [0.05, 0.3, 0.6])
def test_noise_accuses_nobody(size, noise):
    for seed in range(25):
        assert not accused(rank_times([0] * size, per_host=4, base_us=20_000, noise=noise, seed=seed), on_gpu=False)


def test_the_top_of_a_slope_is_no_straggler():
    slope = [60 * rank for rank in range(16)]
    assert accused(rank_times(slope, per_host=16)) == []
    assert accused(rank_times([*slope[:5], 3000, *slope[6:]], per_host=16)) == [(5,)]


def test_a_few_late_samples_accuse_nobody():
    late = RankTimes(rank=1, host="node0", samples_us=[1000] * 8 + [90_000] * 4)
    assert not accused([*rank_times([0]), late])


def test_a_lag_that_a_scheduler_explains_counts_only_on_gpus():
    ranks = rank_times([0, 900])
    assert accused(ranks, on_gpu=True) == [(1,)]
    assert accused(ranks, on_gpu=False) == []


@pytest.mark.parametrize("samples", [0, 1, 2])
def test_too_few_samples_say_nothing(samples):
    assert fabric_warnings(rank_times([0, 9000], samples=samples), on_gpu=True) == []


def test_noisy_runs_are_flagged_and_quiet_ones_are_not():
    assert "noisy" in fabric_warnings(rank_times([0, 0], noise=0.8), on_gpu=True)[-1]
    assert fabric_warnings(rank_times([0, 0]), on_gpu=True) == []


def test_arithmetic():
    assert gigabytes_per_s(50_000_000, 1000) == 50
    assert gigabytes_per_s(1, 0) is None
