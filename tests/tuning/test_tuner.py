import pytest

from epautotune.errors import InputError
from epautotune.workers.worker import Measure
from tests.tuning.simulated import SMALL_GRID, TRANSFER_GRID, Workers, bowl, knobs, tune


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_the_optimum_wins_with_a_confirmed_gain(strategy):
    result = tune(Workers(), {**SMALL_GRID, "strategy": strategy})
    assert (result.source, knobs(result)) == ("tuned", (32, 16, 8))
    true_gain = 1 - sum(bowl(s, False) for s in result.pair) / sum(bowl(s, False) for s in result.default.pair)
    assert result.gain.low < true_gain < result.gain.high
    assert [point.dispatch.num_sms for point in result.sm_curve] == [16, 20, 32]
    assert result.buffer_bytes > result.default.buffer_bytes
    assert {"start", "search", "confirm", "soak"} <= set(result.tuning.seconds)


def test_the_default_is_kept_when_nothing_beats_it():
    result = tune(Workers(lambda setting, overlap: 1000, noise=0.03))
    assert result.pair == result.default.pair
    assert result.gain is None


@pytest.mark.parametrize(("num_ranks", "starts"), [(8, 1), (16, 2)])
def test_the_soak_runs_on_the_buffer_that_training_gets(num_ranks, starts):
    workers = Workers(lambda s, overlap: 1000 + 100 * abs(s.num_sms - 16))
    result = tune(workers, TRANSFER_GRID, num_ranks=num_ranks)
    exact = workers.target.size(result.pair)
    assert exact.total_bytes < workers.trials[0][1].total_bytes
    assert workers.trials[-2:] == [(setting, exact, starts) for setting in result.pair]
    assert (result.buffer_bytes, result.num_qps_per_rank) == (exact.total_bytes, exact.num_qps)


def test_half_the_gpu_is_the_cap_and_the_note_says_what_more_would_give():
    result = tune(Workers(), {"objective": "transfer"})
    assert knobs(result) == (72, 16, 8)
    assert any("max_sms = 128" in note for note in result.notes)


def test_the_fewest_sms_within_the_tolerance_win():
    result = tune(Workers(lambda s, overlap: 32000 / min(s.num_sms, 40) - s.num_sms / 10, noise=0.002), {})
    assert result.dispatch.num_sms == 40


def test_a_cap_below_the_default_needs_no_gain():
    result = tune(Workers(), {"max_sms": 10})
    assert result.dispatch.num_sms == 10
    assert result.gain is None


def test_the_overlap_objective_counts_the_sms_taken_from_gemms():
    def time_us(setting, overlap):
        return max(bowl(setting, overlap), overlap * 100_000 / (148 - setting.num_sms))

    search = {"num_sms": [16, 32, 64, 128], "dispatch_nvl_chunk": [16], "combine_nvl_chunk": [8]}
    assert tune(Workers(time_us), search).dispatch.num_sms == 128
    result = tune(Workers(time_us), {**search, "objective": "overlap"})
    assert result.dispatch.num_sms == 32
    assert result.overlap_us < result.default.overlap_us
    assert min(result.sm_curve, key=lambda point: point.overlap_us).dispatch.num_sms == 32


@pytest.mark.parametrize("num_ranks", [8, 16])
def test_adaptive_needs_an_eighth_of_the_grids_calls(num_ranks):
    calls = [
        tune(Workers(), {"strategy": strategy, "budget_s": 1e6}, num_ranks).tuning.calls
        for strategy in ("adaptive", "grid")
    ]
    assert 8 * calls[0] <= calls[1]


def test_the_budget_bounds_the_tune_and_the_best_so_far_is_used(caplog):
    workers = Workers()
    result = tune(workers, {"strategy": "grid", "budget_s": 60})
    assert workers.now_s <= 60
    assert (result.source, result.tuning.finished) == ("tuned", False)
    assert result.gain.low > 0
    assert "budget_s ran out" in caplog.text


def test_a_slow_default_leaves_a_short_budget_enough_time_to_confirm():
    workers = Workers(lambda setting, overlap: 400_000 if setting.num_sms == 20 else 10_000)
    spend = workers.spend

    def at_the_settings_pace(seconds, request):
        slow = isinstance(request, Measure) and request.setting.num_sms == 20
        return spend(seconds * (8 if slow else 0.2 if isinstance(request, Measure) else 1), request)

    workers.spend = at_the_settings_pace
    search = {"strategy": "grid", "num_sms": [24, 28, 32, 36, 40], "budget_s": 17}
    result = tune(workers, search, autotune_warmup=1, autotune_repeat=3)
    assert not result.tuning.finished
    assert (result.gain.rounds, result.gain.low > 0) == (4, True)


def test_a_budget_too_short_to_start_gives_the_default():
    workers = Workers()
    result = tune(workers, {"budget_s": 2})
    assert workers.now_s <= 2
    assert (result.source, knobs(result)) == ("default", (20, 6, 4))


def test_what_does_not_fit_in_memory_is_dropped_with_both_figures():
    workers = Workers(free_bytes=150_000_000)
    result = tune(workers)
    assert result.dispatch.num_sms == 16
    assert max(size.total_bytes for _, size, _ in workers.trials) <= 150_000_000
    assert any("201,591,296 bytes, and 150,000,000 are free" in note for note in result.notes)
    assert knobs(tune(Workers())) == (32, 16, 8), "a tune that was short of memory must not be the last word"


def test_memory_that_only_sms_above_the_cap_lack_does_not_keep_a_tune_from_the_cache():
    assert [tune(Workers(free_bytes=700_000_000), {}).source for _ in range(2)] == ["tuned", "cache"]


def test_max_buffer_mb_is_honoured():
    assert tune(Workers(), {"max_buffer_mb": 250}).dispatch.num_sms == 40
    with pytest.raises(InputError, match="Raise it to 121"):
        tune(Workers(), {"max_buffer_mb": 100})


def test_a_buffer_that_cannot_be_allocated_shrinks_the_grid():
    result = tune(Workers(open_fault=lambda size: "oom" if size.total_bytes > 300e6 else None), {})
    assert (result.source, knobs(result)) == ("tuned", (32, 16, 8))


def test_without_isolation_num_sms_is_held_across_nodes():
    workers = Workers()
    tune(workers, {}, num_ranks=16, isolate=False)
    assert {setting.num_sms for setting in workers.tried()} == {20}
