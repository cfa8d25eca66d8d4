import json
import math
import random
from collections import Counter, deque

import pytest

from epautotune.search.steps import RESTART, WARMUP_STEPS, StepComparison

SMS, BASELINE = [12, 16, 24, 32, 48], 2
VALLEY = [1.06, 0.95, 1.0, 1.03, 1.2]


def job(times, seed=0, noise=0.005, scale=lambda step: 1):
    rng = random.Random(seed)
    return lambda step, finalist: (times[finalist] * scale(step) * math.exp(rng.gauss(0, noise)),)


def drive(comparison, run_step, ahead=0, stop=1000):
    """Run a job's steps, and return their finalists."""
    schedule, unread = [], deque()
    while len(schedule) < stop and (finalist := comparison.next()) is not None:
        unread.append(run_step(len(schedule), finalist))
        schedule.append(finalist)
        if len(unread) > ahead:
            comparison.record(*unread.popleft())
    return schedule


def compare(run_step, ahead=0, **options):
    comparison = StepComparison(SMS, BASELINE, **options)
    schedule = drive(comparison, run_step, ahead)
    outcome = comparison.outcome()
    assert outcome.final
    assert outcome.steps == len(schedule)
    return outcome, schedule


def assert_found_the_valley(outcome):
    assert outcome.winner == 1
    best = outcome.estimates[1]
    assert 0 < best.low < best.gain < best.high < 0.1
    assert best.gain == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("ahead", [0, 3, 8])
def test_finds_the_best_through_drift_and_spikes(ahead):
    def scale(step):
        return 2 * (1 + 0.16 * math.sin(step / 12)) * {0: 30, 1: 3, 5: 10, 11: 1.4}.get(step, 1)

    outcome, schedule = compare(job(VALLEY, scale=scale), ahead)
    assert_found_the_valley(outcome)
    assert len(schedule) < 45
    assert schedule[:WARMUP_STEPS] == [BASELINE] * WARMUP_STEPS
    best, baseline = outcome.estimates[1:3]
    assert baseline[1:4] == (0, 0, 0)
    assert 2 < baseline.step_s < 2.35
    assert best.step_s == pytest.approx(baseline.step_s * (1 - best.gain))


@pytest.mark.parametrize("slower", [1.2, 3, 20])
@pytest.mark.parametrize("loser", [0, 4])
def test_a_clear_loser_is_dropped_at_once(slower, loser):
    times = [slower if finalist == loser else time for finalist, time in enumerate(VALLEY)]
    outcome, schedule = compare(job(times))
    assert_found_the_valley(outcome)
    assert schedule.count(loser) <= 3
    assert outcome.estimates[loser].gain == pytest.approx(1 - slower, rel=0.1)


def test_equal_finalists_keep_the_baseline():
    winners = [compare(job([1] * 5, seed, noise=0.01), max_steps=40)[0].winner for seed in range(20)]
    assert winners.count(BASELINE) >= 18
    assert compare(job([1] * 5, noise=0))[0].winner == BASELINE


def test_the_interval_holds_the_winners_true_gain():
    times = [1.02, 0.98, 1, 0.975, 0.98]
    outcomes = [compare(job(times, seed, noise=0.01))[0] for seed in range(20)]
    picks = [(1 - times[outcome.winner], outcome.estimates[outcome.winner]) for outcome in outcomes]
    assert sum(gain > 0 and estimate.low <= gain <= estimate.high for gain, estimate in picks) >= 18


def test_large_gains_on_a_noisy_machine_are_decided_quickly():
    outcome, schedule = compare(job([1.5, 1.2, 1, 0.9, 0.55], noise=0.1))
    assert outcome.winner == 4
    assert len(schedule) <= 30


@pytest.mark.parametrize("period", [2, 5, 10])
def test_periodic_work_falls_on_every_finalist_alike(period):
    comparison = StepComparison([24, 24], 0)
    schedule = drive(comparison, job([1, 1], noise=0.02, scale=lambda step: 1.1 if step % period == 0 else 1))
    assert comparison.outcome().winner == 0
    hit = Counter(schedule[period * 2 :: period])
    assert abs(hit[0] - hit[1]) <= 3


@pytest.mark.parametrize("fixed_share", [0, 0.5, 1])
def test_allows_for_batches_of_varying_size(fixed_share):
    rng, run_step = random.Random(1), job(VALLEY)

    def sized(step, finalist):
        size = rng.uniform(0.4, 1.6) * (1.3 if finalist == 1 else 1)
        return run_step(step, finalist)[0] * (fixed_share + (1 - fixed_share) * size), size * 4096

    assert_found_the_valley(compare(sized)[0])


@pytest.mark.parametrize("unusable", [(None,), (0.0,), (math.nan,), (1.0, 0)])
def test_unusable_steps_are_passed_over(unusable):
    run_step = job(VALLEY)
    assert_found_the_valley(compare(lambda step, finalist: run_step(step, finalist) if step % 2 else unusable)[0])
    outcome, schedule = compare(lambda step, finalist: unusable, max_steps=20)
    assert (outcome.winner, len(schedule)) == (BASELINE, 20)
    assert set(outcome.estimates) == {(None, None, None, None, 0)}


def test_slow_starts_discard_each_finalists_first_step():
    def run(compile_s):
        run_step, seen = job(VALLEY), set()

        def compiling(step, finalist):
            extra_s = 0 if finalist in seen else compile_s
            seen.add(finalist)
            return (run_step(step, finalist)[0] + extra_s,)

        return compare(compiling, slow_starts=True)

    assert run(0.04) == run(60)
    assert_found_the_valley(run(60)[0])


def test_goes_on_across_restarts_at_other_speeds():
    history, steps = [], 0
    for restart, speed in enumerate([1, 3, 0.97, 1.05, 0.5, 2, 1, 1.3]):
        comparison = StepComparison(SMS, BASELINE, history=json.loads(json.dumps(history)))
        run_step = job(VALLEY, restart, scale=lambda step, speed=speed: speed * (5 if step < WARMUP_STEPS else 1))
        steps += len(drive(comparison, run_step, stop=7))
        history = comparison.history
    assert comparison.outcome().final
    assert comparison.outcome().steps == steps == len(history) - history.count(RESTART)
    assert_found_the_valley(comparison.outcome())


@pytest.mark.parametrize("max_steps", [0, 1, 4, 9])
@pytest.mark.parametrize("ahead", [0, 3])
def test_keeps_to_max_steps_and_to_the_baseline_without_evidence(max_steps, ahead):
    outcome, schedule = compare(job([1] * 5), ahead, max_steps=max_steps)
    assert (outcome.winner, len(schedule)) == (BASELINE, max_steps)


def test_a_few_steps_are_enough_for_a_plain_gain():
    comparison = StepComparison([24, 48], 0, max_steps=8)
    drive(comparison, job([1, 0.7]))
    assert comparison.outcome().winner == 1


def test_earlier_runs_count_toward_max_steps():
    first = StepComparison(SMS, BASELINE, max_steps=12)
    drive(first, job(VALLEY), stop=8)
    assert not first.outcome().final
    assert len(drive(StepComparison(SMS, BASELINE, 12, first.history), job(VALLEY))) == 4


def test_late_times_do_not_change_a_final_choice():
    comparison = StepComparison(SMS, BASELINE)
    drive(comparison, job(VALLEY), ahead=3)
    outcome = comparison.outcome()
    for _ in range(3):
        comparison.record(0.01)
    assert comparison.outcome() == outcome
    assert comparison.next() is None
