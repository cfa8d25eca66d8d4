import itertools

import pytest

from epautotune.errors import RunError
from epautotune.workers.worker import Measure
from tests.tuning.simulated import SMALL_GRID, Workers, at, brief, failures, knobs, tune

GRID = {**SMALL_GRID, "strategy": "grid"}


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
@pytest.mark.parametrize("kind", ["hang", "trap", "killed", "error", "wrong"])
def test_the_best_healthy_candidate_wins(kind, strategy):
    workers = Workers(fault=at("combine", 32, 8, kind))
    result = tune(workers, {**SMALL_GRID, "strategy": strategy})
    assert knobs(result) == (32, 16, 2)
    assert failures(result) == {("combine", 32, 8): kind}
    assert result.tuning.finished
    assert result.tuning.restarts == 2 * (kind != "wrong")


def test_no_finished_trial_is_repeated_after_a_restart():
    result = tune(Workers(fault=at("dispatch", 32, 16, "trap")), GRID)
    assert {trial.samples for trial in result.trials if trial.status == "ok"} == {10}


def test_neighbours_of_a_failure_are_tried_last():
    workers = Workers(fault=at("dispatch", 16, 16, "trap"))
    tune(workers, {**GRID, "num_sms": [16, 24, 32], "dispatch_nvl_chunk": [8, 12, 16, 20, 24]})
    order = [brief(setting) for setting in workers.tried()]
    later = order[order.index(("dispatch", 16, 16)) + 1 :]
    neighbours = [setting for setting in later if setting in {("dispatch", 16, 12), ("dispatch", 16, 20)}]
    assert neighbours
    assert later[-len(neighbours) :] == neighbours
    assert len(order) == 3 * 5 + 3 * 2 + 2


def test_a_dispatch_that_fails_while_making_a_handle_takes_the_blame_itself():
    result = tune(Workers(fault=lambda s: "trap" if s[:2] == ("dispatch", 32) else None))
    assert failures(result) == {("dispatch", 32, chunk): "trap" for chunk in (8, 16, 24)}
    assert result.dispatch.num_sms < 32


def test_a_winner_that_fails_in_the_soak_gives_way():
    workers = Workers()
    workers.fault = lambda s: "hang" if brief(s) == ("dispatch", 32, 16) and workers.size.num_qps == 32 else None
    result = tune(workers, {**SMALL_GRID, "num_sms": [32, 64], "max_sms": 32})
    assert failures(result) == {("dispatch", 32, 16): "hang"}
    assert knobs(result) in [(32, 8, 8), (32, 24, 8)]


def test_restarts_are_capped_and_the_best_verified_candidate_is_used():
    workers = Workers(fault=lambda s: "trap" if s.num_sms > 40 else None)
    result = tune(workers, {"strategy": "grid", "budget_s": 1e6, "max_restarts": 8})
    assert (knobs(result), result.tuning.restarts, result.tuning.finished) == ((40, 16, 8), 8, False)
    assert "skipped" in failures(result).values()


def test_a_failing_default_blames_the_installation(caplog):
    workers = Workers(fault=lambda setting: "trap")
    assert tune(workers).source == "default"
    assert "installation or the fabric" in caplog.text
    assert "last words" in caplog.text
    assert len(workers.tried()) == 1
    for arguments in ({"on_failure": "raise"}, {"standalone": True}):
        with pytest.raises(RunError, match="installation or the fabric"):
            tune(Workers(fault=lambda setting: "trap"), **arguments)


def test_training_never_starts_on_a_default_that_gives_wrong_output():
    with pytest.raises(RunError, match="installation or the fabric"):
        tune(Workers(fault=lambda setting: "wrong"))


def test_nobody_is_blamed_when_the_default_fails_right_after():
    count = itertools.count()
    assert tune(Workers(fault=lambda setting: "hang" if next(count) >= 6 else None), GRID).source == "default"
    result = tune(Workers(), GRID)
    assert (knobs(result), failures(result)) == ((32, 16, 8), {})


def test_one_failure_of_the_default_is_survived():
    count = itertools.count()
    result = tune(Workers(fault=lambda setting: None if next(count) else "killed"))
    assert (knobs(result), failures(result)) == ((32, 16, 8), {})


def test_running_out_of_memory_is_not_held_against_a_candidate():
    result = tune(Workers(fault=at("dispatch", 32, 16, "oom")))
    assert failures(result) == {("dispatch", 32, 16): "skipped"}
    assert knobs(tune(Workers())) == (32, 16, 8)


def test_a_child_that_cannot_have_the_gpu_leads_to_the_standalone_command(caplog):
    assert tune(Workers(start_fault="busy")).source == "default"
    assert "epautotune tune config -o tuned.json" in caplog.text


def test_a_fatal_candidate_is_not_run_again_until_forced():
    tune(Workers(fault=at("dispatch", 32, 16, "trap")))
    workers = Workers()
    result = tune(workers, GRID)
    assert failures(result) == {("dispatch", 32, 16): "trap"}
    assert ("dispatch", 32, 16) not in [brief(setting) for setting in workers.tried()]
    assert knobs(tune(Workers(), GRID, force=True)) == (32, 16, 8)


def test_one_wrong_output_of_the_default_stops_the_job():
    count = itertools.count()
    with pytest.raises(RunError, match="installation or the fabric"):
        tune(Workers(fault=lambda setting: None if next(count) else "wrong"))


def test_a_candidate_that_spoils_the_buffer_for_the_default_is_blamed_alone():
    workers, spoilt = Workers(), set()

    def fault(setting):
        if brief(setting) == ("combine", 32, 8):
            spoilt.add(workers.starts)
        return "wrong" if workers.starts in spoilt else None

    workers.fault = fault
    result = tune(workers)
    assert (knobs(result), failures(result)) == ((32, 16, 2), {("combine", 32, 8): "wrong"})


def test_a_cached_winner_that_has_since_failed_is_not_used():
    tune(Workers(), GRID)
    tune(Workers(fault=at("dispatch", 32, 16, "wrong")))
    assert knobs(tune(Workers(), GRID)) in [(32, 8, 8), (32, 24, 8)]


def test_a_finalist_that_fails_beside_gemms_never_reaches_the_soak():
    workers = Workers()
    run = workers.run
    doomed = ["dispatch", 8, 16]

    def failing_when_overlapped(request, channel):
        workers.fault = at(*doomed, "trap") if getattr(request, "overlap", False) else None
        return run(request, channel)

    workers.run = failing_when_overlapped
    result = tune(workers, {**SMALL_GRID, "num_sms": [8, 32], "max_sms": 8, "objective": "overlap"})
    assert failures(result) == {tuple(doomed): "trap"}
    assert knobs(result) in [(8, 8, 8), (8, 24, 8)]


@pytest.mark.parametrize("hang_at_s", range(200, 280, 10))
def test_a_hang_late_in_the_budget_still_leaves_the_best_so_far(hang_at_s):
    workers, hung = Workers(), []
    run = workers.run

    def hanging_once(request, channel):
        if isinstance(request, Measure) and workers.now_s > hang_at_s and request.count == 10 and not hung:
            hung.append(True)
            return workers.spend(request.patience_s, request) or workers.failure("hang")
        return run(request, channel)

    workers.run = hanging_once
    assert tune(workers, {"strategy": "grid"}).gain.low > 0
    assert workers.now_s <= 300


def test_a_slow_first_call_does_not_set_the_pace():
    workers = Workers()

    def loading_kernels(setting):
        workers.now_s += 3 * (len(workers.trials) <= 2)

    workers.fault = loading_kernels
    assert tune(workers, {**GRID, "budget_s": 60}).tuning.finished


def test_an_sm_count_that_always_fails_does_not_use_up_the_restarts_of_its_neighbours():
    workers = Workers(fault=lambda s: "trap" if s[:2] == ("dispatch", 24) else None)
    result = tune(workers, {"num_sms": [16, 24, 32], "strategy": "grid", "budget_s": 1e6})
    assert knobs(result) == (32, 16, 8)
    assert {num_sms for _, num_sms, _ in failures(result)} == {24}


def test_a_hang_longer_than_the_budget_does_not_block_the_next_start(caplog):
    def start():
        workers = Workers()
        run = workers.run

        def hanging(request, channel):
            if isinstance(request, Measure) and brief(request.setting) == ("combine", 32, 2):
                return workers.spend(request.patience_s, request) or workers.failure("hang")
            return run(request, channel)

        workers.run = hanging
        return tune(workers, {**GRID, "budget_s": 40})

    assert knobs(start()) != (32, 16, 8)
    assert "combine num_sms=32 nvl_chunk=2 rdma_chunk=6 was still running" in caplog.text
    assert knobs(start()) == (32, 16, 8)


def test_a_bug_of_ours_is_shown_and_never_held_against_a_candidate(caplog, cache_dir):
    result = tune(Workers(fault=at("dispatch", 32, 16, "bug")))
    assert failures(result) == {("dispatch", 32, 16): "skipped"}
    assert "last words" in caplog.text
    assert not list(cache_dir.glob("fatal/*/*"))
