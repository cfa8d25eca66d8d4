import pytest

from epautotune.search.problem import CurvePoint, Problem, edges, estimate, pick_point
from epautotune.space.settings import OPS
from epautotune.transports.registry import transport_named
from tests.search.support import make_problem, make_setting

KEY_OF = transport_named("deepep-v1").search_key
CURVE = [CurvePoint(sms, {}, time_us) for sms, time_us in {8: 200, 16: 102, 24: 104, 32: 100, 96: 50}.items()]


@pytest.mark.parametrize(
    ("max_sms", "tolerance", "expected"), [(None, 0, 96), (32, 0, 32), (32, 0.03, 16), (95, 0.01, 32), (8, 0.03, 8)]
)
def test_sm_rules(max_sms, tolerance, expected):
    assert pick_point(CURVE, max_sms, tolerance).num_sms == expected


def test_no_point_under_the_cap():
    assert pick_point(CURVE, 4, 0.03) is None


@pytest.mark.parametrize(
    ("num_sms", "chunks", "expected"),
    [
        (16, (2, 1), []),
        (2, (2, 2), []),
        (24, (2, 2), ["num_sms = 24 is the largest"]),
        (16, (4, 2), ["dispatch_nvl_chunk = 4 is the largest"]),
    ],
)
def test_edges(num_sms, chunks, expected):
    problem = make_problem(sms=(2, 16, 24), nvl=(1, 2, 4), rdma=(6,))
    settings = {op: make_setting(op, num_sms, chunk, rdma_chunk=6) for op, chunk in zip(OPS, chunks, strict=True)}
    assert [sentence.partition(" value")[0] for sentence in edges(problem, settings, KEY_OF)] == expected


def test_a_default_beside_the_lists_extends_an_axis_but_makes_none():
    default, listed = make_setting("combine", 20, 24), [make_setting("combine", 32, chunk) for chunk in (4, 8)]
    problem = Problem({"combine": [default, *listed]}, {"combine": default})
    assert edges(problem, {"combine": listed[1]}, KEY_OF) == []
    assert "combine_nvl_chunk = 4 is the smallest" in edges(problem, {"combine": listed[0]}, KEY_OF)[0]


@pytest.mark.parametrize(
    "samples", [[100], [100, 900], [99, 100, 101], [300, 100, 100], [99, 101, 500, 500, 500, 100, 500, 100, 100, 100]]
)
def test_spikes_do_not_move_the_estimate(samples):
    assert estimate(samples) == pytest.approx(100, rel=1e-3)


def test_wide_noise_is_averaged_and_not_taken_for_spikes():
    assert estimate([50, 70, 100, 100 / 0.7, 200]) == pytest.approx(100)
