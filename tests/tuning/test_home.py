"""What a tune hands to the job's steps: the pick, home and the challengers."""

import json

import pytest

from tests.tuning.simulated import Workers, bowl, knobs, tune
from tests.tuning.test_compiles import CURVES, TOKENS, Compiling, Hybrid, apart, level

STEP, TRANSFER = {"objective": "step"}, {"objective": "transfer"}
GRID = STEP | {"num_sms": [8, 20, 32], "dispatch_nvl_chunk": [8, 16], "combine_nvl_chunk": [2, 8]}


def sms(pair):
    return [setting.num_sms for setting in pair]


def pairs(result):
    """Return the finalists after the baseline, once they are seen to keep what the steps rely on."""
    baseline, *others = [finalist.pair for finalist in result.finalists]
    assert baseline == result.baseline.pair and all(finalist.time_us for finalist in result.finalists)
    assert [pair for pair in others if sms(pair) == sms(baseline)] == ([result.home.pair] if result.home else [])
    home = result.home.pair if result.home else baseline
    assert all(result.transport.switches_freely(home, pair) for pair in others)
    assert result.pair in [baseline, *others] or not result.transport.switches_freely(home, result.pair)
    return others


def only_sms_matter(setting, overlap):
    return 32000 / setting.num_sms


@pytest.mark.parametrize(
    "workers",
    [Workers, lambda: Hybrid(apart), *(lambda c=c: Compiling(lambda s: c(s.num_sms)) for c in CURVES.values())],
)
def test_the_pick_is_the_same_for_steps_as_for_transfers(workers):
    step, transfer = (tune(workers(), search, cache=False, **TOKENS) for search in (STEP, TRANSFER))
    assert step.pair == transfer.pair and pairs(step)
    assert transfer.home is None and not transfer.finalists


@pytest.mark.parametrize("search", [GRID, STEP, GRID | {"num_sms": [20]}])
def test_home_has_the_jobs_sms_and_the_best_chunks(search):
    result = tune(Workers(), search, cache=False)
    assert knobs(result.home) == (20, 16, 8) and result.home.pair in pairs(result)


def test_home_is_found_at_an_sm_count_that_the_grid_lacks(tmp_path):
    own = tune(Workers(), GRID | {"num_sms": [22], "dispatch_nvl_chunk": [8], "max_sms": 22}, cache=False).sm_curve[-1]
    path = tmp_path / "own.json"
    path.write_text(json.dumps({"format": 1, "backend": "deepep-v1", **own.model_dump(exclude_none=True)}))
    result = tune(Workers(), STEP, cache=False, baseline=str(path))
    assert knobs(result.baseline) == (22, 8, 8) and knobs(result.home) == (22, 16, 8) and pairs(result)


@pytest.mark.parametrize("search", [GRID, GRID | {"num_sms": [8, 20]}])
def test_chunks_that_gain_nothing_make_no_home(search):
    result = tune(Workers(only_sms_matter), search, cache=False)
    assert result.home is None and 8 in [pair.num_sms for pair in pairs(result)]


def test_chunks_that_only_looked_faster_in_the_search_make_no_home():
    def flattering(setting, overlap):
        timed_before = any(other == setting for other, *_ in workers.trials[:-1])
        return (only_sms_matter if timed_before else bowl)(setting, overlap)

    workers = Workers(flattering)
    result = tune(workers, GRID | {"strategy": "grid"}, cache=False)
    assert result.sm_curve[1].time_us < 0.9 * sum(bowl(setting, False) for setting in result.baseline.pair)
    assert result.home is None and pairs(result)


def test_home_has_the_best_queue_pairs():
    workers = Compiling(lambda s: level(s) * (0.9 if s.num_qps == 17 else 1))
    result = tune(workers, STEP, 16, cache=False, **TOKENS)
    assert [setting.num_qps for setting in result.home.pair] == [17, 17] and pairs(result)


def test_where_chunks_reallocate_all_challengers_carry_homes():
    result = tune(Hybrid(apart), STEP, cache=False, **TOKENS)
    assert [setting.chunk for setting in result.home.pair] == [128, 256]
    counts = [pair.num_sms for pair in pairs(result)]
    assert min(counts) < result.baseline.pair.num_sms < max(counts)


def test_challengers_keep_the_jobs_chunks_if_better_ones_need_other_sms():
    workers = Hybrid(lambda s: level(s) * (1 if s.chunk == 64 else 0.7 if s.num_sms > 24 else 1.3))
    result = tune(workers, STEP, cache=False, **TOKENS)
    assert result.home is None and result.combine.chunk != 64
    counts = [pair.num_sms for pair in pairs(result)]
    assert min(counts) < result.baseline.pair.num_sms < max(counts)


@pytest.mark.parametrize(("workers", "search"), [(Workers, GRID), (lambda: Hybrid(apart), STEP)])
def test_a_new_driver_keeps_home_without_a_search(workers, search, tmp_path):
    first, again = (
        tune(workers(), search, environment={"driver": driver}, cache_dir=str(tmp_path), **TOKENS) for driver in "ab"
    )
    assert again.source == "tuned" and "search" not in again.tuning.seconds
    assert (again.pair, again.home.pair, pairs(again)) == (first.pair, first.home.pair, pairs(first))


def test_a_home_that_a_new_driver_has_slowed_is_given_up(tmp_path):
    def slowed(setting, overlap):
        return bowl(setting, overlap) * (3 if setting.num_sms == 20 and setting not in first.baseline.pair else 1)

    first = tune(Workers(), GRID, environment={"driver": "a"}, cache_dir=str(tmp_path))
    again = tune(Workers(slowed), GRID, environment={"driver": "b"}, cache_dir=str(tmp_path))
    assert first.home and again.home is None and pairs(again)


@pytest.mark.parametrize("kind", [Compiling, Hybrid])
def test_a_search_that_the_budget_cuts_still_leaves_finalists_on_both_sides(kind):
    result = tune(kind(level, kernel_s=16 if kind is Compiling else 11), STEP, cache=False, **TOKENS)
    counts = [pair.num_sms for pair in pairs(result)]
    assert not result.tuning.finished and min(counts) < result.baseline.pair.num_sms < max(counts)
