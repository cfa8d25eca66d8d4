"""What every strategy promises its caller."""

import random

import pytest

from epautotune.search.problem import pick_point
from epautotune.search.strategies import STRATEGIES
from tests.search.support import SMS, make_problem, run

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)
SMALL = {"sms": (8, 16, 24), "nvl": (2, 4, 6, 8)}
LARGE = {"sms": (8, 16, 24, 32, 48), "nvl": range(2, 18, 2), "rdma": range(4, 20, 4)}
sizes = pytest.mark.parametrize("axes", [SMALL, LARGE], ids=["small", "large"])


def bowl(setting):
    """Best at 16 SMs together, though dispatch alone prefers 24 and combine 8."""
    by_sms = {"dispatch": {8: 500, 16: 140, 24: 100}, "combine": {8: 100, 16: 140, 24: 500}}[setting.op]
    chunk = 4 if setting.op == "dispatch" else 8
    rdma = abs((setting.rdma_chunk or 12) - 12)
    return by_sms.get(setting.num_sms, 600) + 25 * abs(setting.nvl_chunk - chunk) + 12 * rdma


def knobs(point):
    return point.num_sms, point.settings["dispatch"].nvl_chunk, point.settings["combine"].nvl_chunk


@sizes
def test_ops_share_num_sms_and_have_their_own_chunks(strategy, axes):
    problem = make_problem(**axes)
    outcome, _ = run(problem, bowl, strategy)
    assert knobs(outcome.pick) == (16, 4, 8)
    assert outcome.finished
    assert [point.num_sms for point in outcome.curve] == list(axes["sms"])
    assert outcome.pick.time_us == pytest.approx(280, rel=0.04)
    assert outcome.pick.time_us == sum(outcome.times_us[setting] for setting in outcome.pick.settings.values())


@sizes
@pytest.mark.parametrize(("warmup", "repeat"), [(0, 1), (3, 4)])
def test_requests_keep_to_warmup_and_repeat(strategy, axes, warmup, repeat):
    problem = make_problem(**axes, warmup=warmup, repeat=repeat)
    _, machine = run(problem, bowl, strategy)
    assert all(asked <= warmup and 1 <= count <= repeat for _, asked, count in machine.requests)
    if strategy == "grid":
        everything = [(setting, warmup, repeat) for settings in problem.candidates.values() for setting in settings]
        assert sorted(machine.requests) == sorted(everything)


@sizes
def test_a_cut_search_is_a_prefix_of_the_whole_and_has_an_answer(strategy, axes):
    problem = make_problem(**axes)
    _, whole = run(problem, bowl, strategy)
    assert [request[0] for request in whole.requests[:2]] == list(problem.default.values())
    for deadline in (0, 1, 2, 7, 20, len(whole.requests) - 1):
        outcome, machine = run(problem, bowl, strategy, deadline=deadline)
        assert machine.requests == whole.requests[:deadline]
        assert not outcome.finished
        assert (outcome.pick is not None) == (deadline >= 2)


def test_picks_the_fewest_sms_within_tolerance_and_measures_above_the_cap(strategy):
    problem = make_problem(sms=SMS, nvl=range(2, 14, 2), max_sms=64, sm_tolerance=0.08)

    def time_of(setting):
        return {32: 104, 40: 102, 48: 100, 56: 100, 64: 100}.get(setting.num_sms, 4000 / setting.num_sms)

    outcome, _ = run(problem, time_of, strategy)
    assert outcome.pick.num_sms == 32
    assert outcome.pick == pick_point(outcome.curve, 64, 0.08)
    assert pick_point(outcome.curve, None, 0).num_sms == 128


@sizes
def test_a_whole_sm_count_fails(strategy, axes):
    outcome, _ = run(make_problem(**axes), bowl, strategy, fails=lambda s, _: s.num_sms == 16 and s.op == "combine")
    assert outcome.pick.num_sms in (8, 24)
    assert 16 not in [point.num_sms for point in outcome.curve]


@sizes
def test_the_only_working_pair_is_found(strategy, axes):
    problem = make_problem(**axes)
    working = {op: settings[-3] for op, settings in problem.candidates.items()}
    outcome, _ = run(problem, bowl, strategy, fails=lambda setting, _: setting != working[setting.op])
    assert outcome.pick.settings == working


@sizes
def test_nothing_works(strategy, axes):
    outcome, _ = run(make_problem(**axes), bowl, strategy, fails=lambda *_: True)
    assert (outcome.pick, outcome.curve, outcome.times_us, outcome.finished) == (None, [], {}, True)


@sizes
def test_nothing_is_under_the_cap(strategy, axes):
    outcome, _ = run(make_problem(**axes, max_sms=4), bowl, strategy)
    assert outcome.pick is None
    assert len(outcome.curve) == len(axes["sms"])


def test_a_failed_setting_is_never_picked_whenever_it_fails(strategy):
    for seed in range(30):
        chance = random.Random(seed)
        problem = make_problem(**chance.choice([SMALL, LARGE]), costly=seed % 3 == 0, max_sms=24, sm_tolerance=0.03)
        lives = {s: chance.choice([0, 1, 2, 3, 99, 99]) for settings in problem.candidates.values() for s in settings}
        outcome, machine = run(problem, bowl, strategy, seed=seed, fails=lambda s, samples, at=lives: samples >= at[s])
        assert machine.failed
        assert not machine.failed & {*outcome.times_us, *outcome.pick.settings.values()}


def test_a_clock_that_reads_zero(strategy):
    problem = make_problem(**SMALL)
    outcome, _ = run(problem, lambda setting: 0.0, strategy)
    assert outcome.pick.settings == problem.default
