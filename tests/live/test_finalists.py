"""Which settings get a turn, and what tells one job from another."""

from epautotune.search.problem import CurvePoint, choose_finalists
from tests.live.acted import SEARCH
from tests.tuning.simulated import Workers, failures, tune


def finalists(counts, baseline_sms=20, pick_sms=64, level_sms=96):
    curve = [CurvePoint(num_sms=n, settings={}, time_us=1000 / min(n, level_sms)) for n in counts]
    return [point.num_sms for point in choose_finalists(curve, baseline_sms, pick_sms, 0.03)]


def test_finalists_lie_on_both_sides_of_the_baseline_and_end_where_transfers_level_off():
    counts = [4, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128]
    assert finalists(counts) == [12, 32, 64, 96]
    assert finalists(counts, pick_sms=12, level_sms=12) == [4, 12, 16, 24]
    assert finalists([32], pick_sms=32) == [32]
    assert finalists([20], pick_sms=20) == []


def test_only_a_cap_of_the_users_holds_for_finalists():
    free, capped = (tune(Workers(), {"objective": "step", **cap}) for cap in ({}, {"max_sms": 40}))
    assert free.pair.num_sms <= free.tuning.max_sms < max(pair.num_sms for pair in free.untried)
    assert max(pair.num_sms for pair in capped.untried) == 40
    assert free.untried[0] == capped.untried[0] == free.baseline.pair


def test_a_finalist_that_dies_in_its_soak_is_dropped():
    workers = Workers()
    tune(workers, SEARCH, cache=False)
    soak_begins = len(workers.trials) - 4  # the last finalist's two passes
    assert {setting.num_sms for setting, *_ in workers.trials[soak_begins:]} == {8}
    dying = Workers(fault=lambda setting: "trap" if setting.num_sms == 8 and len(dying.trials) > soak_begins else None)
    result = tune(dying, SEARCH, cache=False)
    assert 8 not in [pair.num_sms for pair in result.untried] and result.pair in result.untried
    assert [num_sms for _, num_sms, _ in failures(result)] == [8]
