from types import SimpleNamespace

import pytest

from epautotune.search.problem import confirm, paired_gain, student_quantile
from epautotune.space.settings import OPS
from tests.search.support import Machine, make_problem, run

PROBLEM = make_problem(nvl=(2, 4))
WINNER = {op: PROBLEM.candidates[op][1] for op in OPS}


def attempt(gain, winner=WINNER, max_rounds=20, **options):
    machine = Machine(PROBLEM, lambda setting: 100 * (1 - gain * (setting.nvl_chunk == 4)), **options)
    return confirm(machine, winner, PROBLEM.default, max_rounds), machine


@pytest.mark.parametrize("noise", [0.02, 0.3])
@pytest.mark.slow
def test_the_default_is_kept_on_a_flat_landscape(noise):
    problem, kept, challenged = make_problem(sms=(16, 24), nvl=(2, 4, 6)), 0, 0
    for seed in range(100):
        outcome, machine = run(problem, lambda setting: 100, seed=seed, noise=noise)
        challenged += outcome.pick.settings != problem.default
        kept += not confirm(machine, outcome.pick.settings, problem.default, 20).better
    assert challenged > 80
    assert kept >= 95


@pytest.mark.parametrize(("gain", "noise"), [(0.05, 0.02), (0.5, 0.3)])
def test_a_real_gain_is_confirmed_and_lies_in_the_interval(gain, noise):
    results = [attempt(gain, seed=seed, noise=noise)[0] for seed in range(100)]
    assert sum(result.better for result in results) >= 98
    assert sum(result.low <= gain <= result.high for result in results) >= 92


@pytest.mark.parametrize("gain", [0.9, -3])
def test_an_obvious_case_takes_four_rounds(gain):
    result, _ = attempt(gain, seed=1)
    assert (result.rounds, result.better) == (4, gain > 0)
    assert result.low <= result.gain <= result.high
    assert result.gain == pytest.approx(gain, rel=0.05)
    assert result.default_us == pytest.approx(dict.fromkeys(OPS, 100), rel=0.05)
    assert result.winner_us == pytest.approx(dict.fromkeys(OPS, 100 * (1 - gain)), rel=0.05)


def test_drift_is_no_gain():
    class Warming:
        time_us = 100.0

        def sample(self, setting, warmup, count):
            self.time_us *= 1.01
            return [self.time_us]

    result = confirm(Warming(), WINNER, PROBLEM.default, 30)
    assert not result.better
    assert result.gain == pytest.approx(0, abs=0.002)


def test_a_burst_does_not_change_the_gain():
    result, _ = attempt(0.1, burst=range(3, 7))
    assert result.better
    assert result.gain == pytest.approx(0.1, abs=0.02)


def test_a_shared_setting_is_timed_once_a_round_and_counts_in_the_total():
    result, machine = attempt(0.5, winner={**PROBLEM.default, "combine": WINNER["combine"]})
    assert len(machine.requests) == 3 * result.rounds
    assert result.gain == pytest.approx(0.25, abs=0.02)


def test_the_default_is_no_better_than_itself():
    result, _ = attempt(0, winner=PROBLEM.default)
    assert (result.better, result.gain, result.low, result.high) == (False, 0, 0, 0)


@pytest.mark.parametrize(("deadline", "rounds", "better"), [(0, 0, False), (7, 1, False), (13, 3, True)])
def test_judges_whole_rounds_when_time_runs_out(deadline, rounds, better):
    result, _ = attempt(0.8, deadline=deadline, seed=1)
    assert (result.rounds, result.better) == (rounds, better)
    assert better or (result.low, result.high) == pytest.approx((-1, 1))


def test_the_sides_take_turns_to_go_first():
    asked = []

    def sample(setting, warmup, count):
        asked.append(setting)
        return [80 if setting in WINNER.values() else 100]

    result = confirm(SimpleNamespace(sample=sample), WINNER, PROBLEM.default, 20)
    winner, default = list(WINNER.values()), list(PROBLEM.default.values())
    assert asked == (winner + default + default + winner) * 2
    assert result.better
    assert result.gain == pytest.approx(0.2)


def test_the_interval_matches_one_worked_by_hand():
    # The trimmed mean is 0.02, its error sqrt(0.0004 / 6), and t is 9.925.
    leads, high = (0, 0.01, 0.02, 0.03, 0.09), 0.02 + 9.925 * (0.0004 / 6) ** 0.5
    gain, _, upper = paired_gain([1 - lead for lead in leads], [1 + lead for lead in leads])
    assert (gain, upper) == pytest.approx((0.04 / 1.02, 2 * high / (1 + high)), rel=1e-3)


def test_paired_gain_of_stored_samples():
    assert paired_gain([80, 160, 40, 900, 80], [100, 200, 50, 100, 100]) == pytest.approx((0.2, 0.2, 0.2))
    assert paired_gain([5, 6, 7], [5, 6, 7]) == (0, 0, 0)


def test_a_failure_gives_none():
    assert attempt(0.5, fails=lambda setting, samples: setting == WINNER["combine"] and samples == 2)[0] is None


@pytest.mark.parametrize(("confidence", "freedom", "t"), [(0.99, 1, 63.657), (0.998, 3, 10.215), (0.99, 30, 2.750)])
def test_student_quantile_matches_the_tables(confidence, freedom, t):
    assert student_quantile(confidence, freedom) == pytest.approx(t, rel=1e-3)
