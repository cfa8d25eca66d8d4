import math
import random
from statistics import fmean

import pytest

from epautotune.search.problem import Problem
from epautotune.space.settings import OPS
from tests.search.support import SMS, grid_calls, make_problem, make_setting, regret, run

ONE_OP = ("dispatch",)
WIDE = {"nvl": range(4, 48, 4), "rdma": range(4, 36, 4)}


def planted(problem, seed):
    chance = random.Random(seed)
    num_sms = chance.choice(problem.candidates["dispatch"]).num_sms
    return {op: chance.choice([s for s in problem.candidates[op] if s.num_sms == num_sms]) for op in OPS}


def scores(problem, time_of, seeds, **options):
    runs = [run(problem, time_of, seed=seed, **options) for seed in range(seeds)]
    return fmean(regret(problem, time_of, outcome) for outcome, _ in runs), fmean(machine.calls for _, machine in runs)


def ratio(a, b):
    return abs(math.log(a / b))


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_finds_a_needle_in_a_small_grid(noise):
    problem = make_problem(sms=(8, 16, 24, 32), nvl=range(1, 10))
    for seed in range(15):
        needle = planted(problem, seed)
        outcome, _ = run(problem, lambda s, at=needle: 100 if s == at[s.op] else 300, seed=seed, noise=noise)
        assert outcome.pick.settings == needle


@pytest.mark.parametrize("axes", [{"sms": SMS, "nvl": range(2, 42, 2)}, {"sms": SMS[:9], **WIDE}], ids=["1", "2 nodes"])
def test_finds_a_needle_on_each_axis_of_a_large_grid_in_a_tenth_of_the_calls(axes):
    problem = make_problem(**axes)
    for seed in range(8):
        needle = planted(problem, seed)

        def time_of(setting, at=needle):
            return 100 + 300 * len(setting.knobs.items() - at[setting.op].knobs.items())

        outcome, machine = run(problem, time_of, seed=seed, noise=0.1)
        assert outcome.pick.settings == needle
        assert machine.calls < grid_calls(problem) / 10


def test_a_flat_and_loud_landscape_leaves_room_for_the_confirmation_in_an_eighth_of_the_calls():
    problem = make_problem(sms=SMS[:12], nvl=range(2, 42, 2), sm_tolerance=0.03)
    _, machine = run(problem, lambda setting: 100, noise=0.4)
    assert machine.calls + 4 * 40 < grid_calls(problem) / 8


def test_a_narrow_peak_beside_a_wide_local_optimum():
    def time_of(setting):
        return 100 if setting.nvl_chunk == 6 else 107 + abs(setting.nvl_chunk - 24) / 4

    mean_regret, calls = scores(make_problem(ops=ONE_OP), time_of, 40)
    assert mean_regret < 0.0035
    assert calls < 60


def test_a_plateau_with_a_cliff():
    def time_of(setting):
        return 200 if setting.rdma_chunk == 4 else 100 + 3 * ratio(setting.rdma_chunk, 12) + setting.nvl_chunk / 100

    problem = make_problem(**WIDE, ops=ONE_OP)
    mean_regret, calls = scores(problem, time_of, 20)
    assert mean_regret < 0.0075
    assert calls < grid_calls(problem) / 12


def test_one_axis_hides_the_other():
    def time_of(setting):
        return 100 + max(8 * ratio(setting.nvl_chunk, 32), 25 * ratio(setting.rdma_chunk, 20))

    assert scores(make_problem(**WIDE, ops=ONE_OP), time_of, 20)[0] < 0.01


def test_the_best_chunk_moves_with_the_sm_count():
    def time_of(setting):
        return max(4000 / setting.num_sms, 100 - setting.num_sms / 8) * (
            1 + 0.15 * ratio(setting.nvl_chunk, setting.num_sms / 3)
        )

    problem = make_problem(sms=range(8, 72, 2), ops=ONE_OP)
    mean_regret, calls = scores(problem, time_of, 10)
    assert mean_regret < 0.01
    assert calls < grid_calls(problem) / 25


def test_a_burst_anywhere_does_not_hide_the_peak():
    problem = make_problem(ops=ONE_OP)
    for start in range(1, 24):
        outcome, _ = run(problem, lambda s: 100 + 8 * abs(s.nvl_chunk - 20), burst=range(start, start + 5))
        assert outcome.pick.settings["dispatch"].nvl_chunk == 20, start


def test_lines_bend_around_candidates_that_rules_removed():
    default = make_setting("dispatch", 20, 5, rdma_chunk=6)
    legal = [s for s in make_problem(sms=(16, 24), **WIDE).candidates["dispatch"] if s.nvl_chunk <= s.rdma_chunk + 4]
    problem = Problem({"dispatch": sorted([default, *legal])}, {"dispatch": default})
    outcome, _ = run(problem, lambda s: 2400 / s.num_sms + 50 * ratio(s.nvl_chunk, 32) + 90 * ratio(s.rdma_chunk, 28))
    assert outcome.pick.settings["dispatch"] == make_setting("dispatch", 24, 32, rdma_chunk=28)


def test_a_winner_that_fails_late_gives_way_to_the_runner_up():
    def fails(setting, samples):
        return setting.nvl_chunk == 32 and samples == 2

    outcome, machine = run(make_problem(ops=ONE_OP), lambda s: 100 + 10 * (32 - s.nvl_chunk), fails=fails)
    assert machine.failed
    assert outcome.pick.settings["dispatch"].nvl_chunk == 30


def test_costly_candidates_are_mostly_left_unvisited():
    problem = make_problem(sms=SMS[:10], nvl=(0,), qps=(0, 9, 17, 65), costly=True)
    outcome, machine = run(problem, lambda s: 100 + 80 * ratio(s.num_sms, 24) + 30 * (s.num_qps != 17))
    assert [(s.num_sms, s.num_qps) for s in outcome.pick.settings.values()] == [(24, 17)] * 2
    assert len({request[0] for request in machine.requests}) <= 0.55 * 80


def test_unchunked_competes_at_its_one_sm_count():
    chunked = make_problem(sms=(2, 4, 8), nvl=(16, 32, 64)).candidates
    default = {op: make_setting(op, 2) for op in OPS}
    problem = Problem({op: [default[op], *chunked[op]] for op in OPS}, default)
    outcome, _ = run(problem, lambda s: 100 + (s.nvl_chunk and 2000 / s.nvl_chunk))
    assert outcome.pick.settings == default
