import math
import random
from collections import Counter, deque

import pytest

from epautotune.search.guard import Estimate, Guard

SMS, OWN = [12, 16, 24, 32, 48], 2
VALLEY = [1.06, 0.95, 1.0, 1.03, 1.2]


def job(times, seed=0, noise=0.005, scale=lambda step: 1):
    rng = random.Random(seed)
    return lambda step, finalist: (times[finalist] * scale(step) * math.exp(rng.gauss(0, noise)),)


def drive(guard, run_step, ahead=0, steps=None):
    """Run so many steps, or else those of one comparison, and return their finalists."""
    schedule, unread = [], deque()
    while len(schedule) != steps and (finalist := guard.next()) is not None and (steps or guard.comparing):
        unread.append(run_step(len(schedule), finalist))
        schedule.append(finalist)
        if len(unread) > ahead:
            guard.record(*unread.popleft())
    return schedule


def compare(run_step, ahead=0, steps=None, home=OWN, **options):
    guard = Guard(SMS, OWN, home, **options)
    return guard, drive(guard, run_step, ahead, steps)


def assert_found_the_valley(guard):
    assert guard.choice == 1
    best = guard.estimates[1]
    assert 0 < best.low < best.gain < best.high < 0.12
    assert best.gain == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("ahead", [0, 3, 8])
def test_finds_the_best_through_drift_and_spikes(ahead):
    def scale(step):
        return 2 * (1 + 0.16 * math.sin(step / 12)) * {3: 10, 9: 1.4}.get(step, 1)

    guard, schedule = compare(job(VALLEY, scale=scale), ahead)
    assert_found_the_valley(guard)
    assert len(schedule) < 70
    best, own = guard.estimates[1:3]
    assert own[1:4] == (0, 0, 0) and 1.7 < own.step_s < 2.35
    assert best.step_s == pytest.approx(own.step_s * (1 - best.gain))


@pytest.mark.parametrize("slower", [1.2, 3, 20])
@pytest.mark.parametrize("loser", [0, 4])
def test_a_clear_loser_is_dropped_at_once(slower, loser):
    guard, schedule = compare(job([slower if finalist == loser else time for finalist, time in enumerate(VALLEY)]))
    assert_found_the_valley(guard)
    assert schedule.count(loser) <= 3
    assert guard.estimates[loser].gain == pytest.approx(1 - slower, rel=0.1)


def test_equal_finalists_stay_at_home():
    assert {compare(job([1] * 5, seed, noise=0.01), max_steps=60)[0].choice for seed in range(20)} == {OWN}
    assert compare(job([1] * 5, noise=0))[0].choice == OWN


def test_the_interval_holds_the_choices_true_gain():
    times = [1.02, 0.98, 1, 0.975, 0.98]
    guards = [compare(job(times, seed, noise=0.01))[0] for seed in range(20)]
    picks = [(1 - times[guard.choice], guard.estimates[guard.choice]) for guard in guards]
    assert sum(gain > 0 and estimate.low <= gain <= estimate.high for gain, estimate in picks) >= 18


def test_luck_in_the_search_is_no_gain():
    run_step, guard = job([1] * 5), Guard(SMS, OWN, OWN)
    drive(guard, lambda step, one: (run_step(step, one)[0] * (0.8 if one == 4 and guard.leader == OWN else 1),))
    assert (guard.choice, guard.proof) == (OWN, None)


def test_large_gains_on_a_noisy_machine_are_decided_quickly():
    guard, schedule = compare(job([1.5, 1.2, 1, 0.9, 0.55], noise=0.1))
    assert guard.choice == 4 and len(schedule) <= 40


@pytest.mark.parametrize("period", [2, 5, 10])
def test_periodic_work_falls_on_every_finalist_alike(period):
    guard = Guard([24, 24])
    schedule = drive(guard, job([1, 1], noise=0.02, scale=lambda step: 1.1 if step % period == 0 else 1))
    hit = Counter(schedule[::period])
    assert guard.choice == 0 and abs(hit[0] - hit[1]) <= 3 + hit.total() / 4


@pytest.mark.parametrize("fixed_share", [0, 0.5, 1])
def test_allows_for_batches_of_varying_size(fixed_share):
    rng, run_step = random.Random(1), job(VALLEY)

    def sized(step, finalist):
        size = rng.uniform(0.4, 1.6)
        return run_step(step, finalist)[0] * (fixed_share + (1 - fixed_share) * size), size * 4096

    guard, _ = compare(sized, steps=600)
    assert_found_the_valley(guard)
    assert guard.comparisons == 1


@pytest.mark.parametrize("unusable", [(None,), (0.0,), (math.nan,), (1.0, 0)])
def test_unusable_steps_are_passed_over(unusable):
    run_step = job(VALLEY)
    assert_found_the_valley(compare(lambda step, finalist: run_step(step, finalist) if step % 5 else unusable)[0])
    guard, schedule = compare(lambda step, finalist: unusable, max_steps=20)
    assert guard.choice == OWN and len(schedule) <= 20 and set(guard.estimates) == {Estimate()}


def test_slow_starts_discard_each_finalists_first_step():
    def run(compile_s):
        run_step, seen = job(VALLEY), {OWN}

        def compiling(step, finalist):
            extra_s = 0 if finalist in seen else compile_s
            seen.add(finalist)
            return (run_step(step, finalist)[0] + extra_s,)

        return compare(compiling, slow_starts=True)

    assert run(0.04)[1] == run(60)[1]
    assert_found_the_valley(run(60)[0])


@pytest.mark.parametrize("max_steps", [0, 1, 4, 9])
@pytest.mark.parametrize("ahead", [0, 3])
def test_keeps_to_max_steps_and_to_home_without_evidence(max_steps, ahead):
    guard, schedule = compare(job([1] * 5), ahead, max_steps=max_steps)
    assert guard.choice == OWN and len(schedule) <= max_steps


def test_a_head_start_is_proved_and_a_wrong_one_left():
    guard, schedule = compare(job(VALLEY), head_start=1)
    assert guard.choice == 1 and set(schedule) == {1, OWN} and len(schedule) <= 12
    guard, schedule = compare(job(VALLEY), head_start=4)
    assert guard.choice == 1 and schedule.count(4) <= 5


@pytest.mark.parametrize(("home_s", "choice", "gains"), [(0.95, 3, True), (1.0, 3, False), (1.05, OWN, False)])
def test_tuned_chunks_stay_unless_they_lose_to_the_untouched_settings(home_s, choice, gains):
    guard, _ = compare(job([1.2, 1.2, 1, home_s, 1.2], noise=0), home=3)
    assert (guard.choice, guard.home, guard.proof is not None) == (choice, choice, gains)


@pytest.mark.parametrize("seed", range(5))
def test_a_choice_that_turns_slower_than_home_is_left_within_60_steps(seed):
    before, after = job(VALLEY, seed), job([1.06, 1.05, 1, 1.03, 1.2], seed)
    change = 300 + 17 * seed
    guard, _ = compare(lambda step, one: (before if step < change else after)(step, one), 2, change + 60)
    assert guard.choice == OWN and guard.comparisons == 2


def test_a_slower_machine_is_no_reason_to_leave_but_a_new_workload_is_one_to_look():
    guard, _ = compare(job(VALLEY, scale=lambda step: 1 + 0.1 * (step > 200)), 2, 500)
    assert (guard.choice, guard.comparisons) == (1, 1)
    before, after = job([1.1, 1.1, 1, 1.1, 1.1]), job([2, 2, 2, 2, 1.6])
    guard, _ = compare(lambda step, one: (before if step < 200 else after)(step, one), 2, 400)
    assert guard.choice == 4


def test_the_gain_that_is_reported_follows_the_job():
    before, after = job([1.1, 0.8, 1, 1.1, 1.1]), job([1.1, 0.8, 0.84, 1.1, 1.1])
    guard, _ = compare(lambda step, one: (before if step < 100 else after)(step, one), 2, 500)
    assert guard.choice == 1 and guard.estimates[1].gain == pytest.approx(1 - 0.8 / 0.84, abs=0.015)


@pytest.mark.parametrize("before", [[1.06, 0.95, 1, 1.03, 1.2], [1.1, 0.75, 1, 1.1, 1.2]])
@pytest.mark.parametrize("slower", [1.05, 1.3])
def test_a_change_at_any_step_around_the_proofs_end_is_noticed(before, slower):
    changed = job([1.1, slower, 1, 1.1, 1.2])
    decided, left_on_it = len(compare(job(before), 2)[1]), []
    for change in range(decided - 8, decided + 12):
        usual = job(before)
        guard, _ = compare(lambda step, one: (usual if step < change else changed)(step, one), 2, change + 70)  # noqa: B023
        left_on_it += [change - decided] * (guard.choice == 1)
    assert left_on_it == []
