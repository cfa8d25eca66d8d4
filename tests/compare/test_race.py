"""The choice of launches and of the winner, on made-up step times."""

import random
from statistics import fmean

import pytest

from epautotune.compare.race import STEPS, WARMUP_STEPS, good_steps, is_slower, race, step_time


def run(costs, rng, fails=lambda index, count: False):
    """Return the outcome, and each launch's combination and length."""
    launches = []

    def launch(index, rival_s):
        scale, times_s = costs[index] * rng.gauss(1, 0.01), [9.0, 3.0]
        while len(good := good_steps(times_s)) < STEPS and not is_slower(good, rival_s):
            times_s.append(scale * rng.gauss(1, 0.01) * (1.4 if rng.random() < 0.03 else 1))
        launches.append((index, len(times_s)))
        return [] if fails(index, sum(one == index for one, _ in launches)) else good

    return race(len(costs), launch), launches


def test_equal_combinations_rarely_show_a_gain():
    rng = random.Random(0)
    assert fmean(run([1.0] * 12, rng)[0].winner > 0 for _ in range(200)) <= 0.05


def test_the_pick_is_near_the_best_for_half_the_steps_of_three_rounds():
    rng, rows = random.Random(0), []
    for _ in range(100):
        costs = [rng.uniform(1, 1.2) for _ in range(12)]
        (winner, gains), launches = run(costs, rng)
        held = not winner or gains[winner][1] <= 1 - costs[winner] / costs[0] <= gains[winner][2]
        rows.append((costs[winner] / min(costs) - 1, sum(length for _, length in launches), held))
    regret, steps, held = map(fmean, zip(*rows, strict=True))
    assert regret <= 0.005 and steps <= 18 * (WARMUP_STEPS + STEPS) and held >= 0.9


def test_the_leader_and_the_baseline_take_turns_to_go_first():
    _, launches = run([1, 0.5, 2], random.Random(0))
    assert [index for index, _ in launches][:7] == [0, 1, 2, 0, 1, 1, 0]


@pytest.mark.parametrize("fatal", [2, 3])
def test_a_leader_that_fails_in_a_repeat_gives_way_to_the_next(fatal):
    outcome, _ = run([1, 0.5, 0.8, 0.505], random.Random(0), lambda index, count: index % 2 and count == fatal)
    assert outcome.winner == 2


def test_a_long_warm_up_and_a_rare_pause_do_not_count_but_frequent_stalls_do():
    assert good_steps([5.0] * 15 + [1.0] * 6) == [1.0] * 6
    assert step_time([1.0] * 29 + [60.0]) == 1
    assert step_time([1.0, 1.0, 2.0] * 10) > 1.2
