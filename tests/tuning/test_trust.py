"""What the cache remembers holds only while it is right, and a passing fault leaves no trace in it."""

import dataclasses
import itertools
import json
import os
import time

import pytest

from epautotune.errors import RunError
from epautotune.results.cache import BAN_DAYS
from epautotune.workers import pool
from epautotune.workers.worker import Failure, Measured
from tests.tuning.simulated import SMALL_GRID, TRANSFER_GRID, Workers, at, brief, failures, knobs, tune
from tests.tuning.test_resume import GRID, interrupt

BEST = ("dispatch", 32, 16)


def at_turns(turns, kind):
    """Fails the best dispatch in these of its trials."""
    count = itertools.count()
    return lambda setting: kind if brief(setting) == BEST and next(count) in turns else None


def bans(cache_dir):
    return list(cache_dir.glob("fatal/*/*.json"))


@pytest.mark.parametrize("turn", [0, 1, 6])
@pytest.mark.parametrize("kind", ["killed", "hang", "trap", "error"])
def test_one_fault_bans_nothing(cache_dir, kind, turn):
    result = tune(Workers(fault=at_turns({turn}, kind)), GRID)
    assert (knobs(result), failures(result), bans(cache_dir)) == ((32, 16, 8), {}, [])
    assert any("failed once and then passed" in note for note in result.notes)


def test_two_faults_with_a_pass_between_cost_the_win_but_ban_nothing(cache_dir):
    result = tune(Workers(fault=at_turns({0, 3}, "trap")), GRID)
    assert (failures(result), bans(cache_dir)) == ({BEST: "trap"}, [])


def test_a_setting_that_another_group_passes_is_not_banned_and_the_tune_not_cached(cache_dir):
    workers = Workers(fault=at(*BEST, "trap"))
    failure = workers.failure
    workers.failure = lambda kind: kind and dataclasses.replace(failure(kind), passed_elsewhere=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pool, "_root_failure", lambda replies, *_: next((r for r in replies if isinstance(r, Failure)), None)
        )
        assert failures(tune(workers)) == {BEST: "skipped"}
    assert not bans(cache_dir)
    assert knobs(tune(Workers())) == (32, 16, 8)


def test_a_failure_says_whether_a_whole_other_group_passed():
    good, bad = Measured([[1.0]]), Failure("trap", "planted")
    verdicts = [pool._root_failure(r, range(4), 2).passed_elsewhere for r in ([bad, good, good, good], [bad, good] * 2)]
    assert verdicts == [True, False]


def test_an_inherited_ban_is_logged_and_expires(cache_dir, caplog):
    tune(Workers(fault=at(*BEST, "trap")))
    caplog.clear()
    assert failures(tune(Workers(), GRID)) == {BEST: "trap"}
    assert "dispatch num_sms=32 nvl_chunk=16 rdma_chunk=6 is banned" in caplog.text
    os.utime(*bans(cache_dir), (0, time.time() - (BAN_DAYS + 1) * 86400))
    assert knobs(tune(Workers(), {**GRID, "sm_tolerance": 0.01})) == (32, 16, 8)


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_a_wholly_dead_sm_count_costs_a_few_restarts(strategy):
    workers = Workers(fault=lambda s: "trap" if s.num_sms == 48 else None)
    result = tune(workers, {"num_sms": [32, 48], "strategy": strategy, "budget_s": 1e6})
    assert (knobs(result), result.tuning.finished) == ((32, 16, 8), True)
    assert result.tuning.restarts <= 5


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("step", ["start_fault", "open_fault"])
def test_a_flaky_start_or_build_is_tried_again(step, turn):
    count = itertools.count()
    workers = Workers(lambda s, overlap: 1000 + 100 * abs(s.num_sms - 16))
    setattr(workers, step, lambda *_: "error" if next(count) == turn else None)
    result = tune(workers, num_ranks=16)  # whose soak needs new workers
    assert (result.source, result.dispatch.num_sms, result.tuning.finished) == ("tuned", 16, True)


@pytest.mark.parametrize("search", [SMALL_GRID, TRANSFER_GRID])
def test_a_hit_gets_one_round_of_all_that_the_job_may_run(search):
    tuned, workers = tune(Workers(), search), Workers()
    assert tune(workers, search, checks=True).source == "cache"
    assert [setting for setting, _, _ in workers.trials] == [*itertools.chain(*tuned.untried[1:] or [tuned.pair])]


def test_a_hit_that_fails_its_round_falls_back_and_is_withdrawn():
    tune(Workers())
    result = tune(Workers(fault=at(*BEST, "wrong")), checks=True)
    assert (result.source, knobs(result)) == ("default", (20, 6, 4))
    assert "failed its check" in result.warnings[0]
    assert tune(Workers(), checks=True).source == "tuned"


def test_a_hit_stops_the_job_if_the_baseline_is_wrong_too():
    tune(Workers())
    with pytest.raises(RunError, match="installation or the fabric"):
        tune(Workers(fault=lambda setting: "wrong"), checks=True)


def test_a_winner_that_ends_the_job_in_its_check_sits_out_the_next_start(cache_dir):
    winners = tune(Workers()).pair
    interrupt(after=0, search=SMALL_GRID, checks=True)
    workers = Workers()
    assert tune(workers, checks=True).source == "tuned"
    assert not set(winners) & set(workers.tried())
    assert not bans(cache_dir)
    assert tune(Workers(), checks=True).pair == winners


def test_another_jobs_check_is_not_taken_for_a_death():
    tune(Workers())
    seen = []
    tune(Workers(fault=lambda setting: seen.append(tune(Workers()).source)), checks=True)
    assert set(seen) == {"cache"}


def test_a_noisy_and_inconclusive_tune_keeps_its_warnings():
    first, second = (tune(Workers(lambda setting, overlap: 1000, noise=0.5), TRANSFER_GRID) for _ in range(2))
    assert (second.source, second.warnings) == ("cache", first.warnings)
    assert ["beside the baseline" in first.warnings[0], "noisy" in first.warnings[1]] == [True, True]


def test_a_new_driver_leads_to_a_fresh_confirmation():
    first, workers = tune(Workers(), environment={"driver": "1"}), Workers()
    again = tune(workers, environment={"driver": "2"})
    assert set(workers.tried()) == set(itertools.chain(*first.untried))
    assert (again.pair, again.trials, again.gain.low > 0) == (first.pair, first.trials, True)
    assert tune(Workers(), environment={"driver": "2"}).source == "cache"

    fewer_is_faster = Workers(lambda setting, overlap: 100 * setting.num_sms)
    assert tune(fewer_is_faster, environment={"driver": "3"}).dispatch.num_sms == 16


def test_files_of_a_newer_format_are_left_alone(cache_dir, caplog):
    interrupt(after=10)
    (journal,) = cache_dir.glob("journals/*")
    tune(Workers(fault=at("combine", 32, 8, "trap")), GRID)
    newer = [journal, *cache_dir.glob("entries/*"), *bans(cache_dir)]
    for path in newer:
        path.write_text(json.dumps({"format": 2}))
    for force in (False, True):
        assert tune(Workers(fault=at("combine", 32, 8, "trap")), GRID, force=force).source == "tuned"
    assert [path.read_text() for path in newer] == ['{"format": 2}'] * 3
    assert "newer version" in caplog.text and "corrupt" not in caplog.text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("combine", "combime"),
        ('"num_sms": 32', '"num_sms": -2'),
        ("nvl_chunk", "nvl_chunc"),
        ("32,", "33,"),
        ("[", "{"),
    ],
)
def test_a_changed_byte_in_a_journal_costs_only_its_line(cache_dir, old, new):
    interrupt(after=12)
    (journal,) = cache_dir.glob("journals/*")
    journal.write_text(journal.read_text().replace(old, new))
    assert knobs(tune(Workers(), GRID)) == (32, 16, 8)
