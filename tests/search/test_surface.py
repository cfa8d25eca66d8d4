import random

import pytest

from epautotune.search.lattice import Lattice
from epautotune.search.samples import Reading
from epautotune.search.surface import Surface
from tests.search.support import make_problem

SETTINGS = make_problem(nvl=range(4, 24, 4), rdma=range(4, 24, 4)).candidates["dispatch"]


def test_earlier_fits_without_surprises_leave_no_trace():
    chance, surface = random.Random(0), Surface(Lattice(SETTINGS))
    for _ in range(100):
        readings = {s: Reading(chance.gauss(5, 0.002), chance.randint(1, 9)) for s in chance.sample(SETTINGS, 12)}
        updated = surface.fit(readings, 0.02)
    fresh = Surface(Lattice(SETTINGS))
    assert updated == pytest.approx(fresh.fit(readings, 0.02), abs=1e-9)
    for a, b in zip(readings, reversed(readings), strict=True):
        assert surface.covariance(a, b) == pytest.approx(fresh.covariance(a, b), abs=1e-7)


def test_a_lone_reading_keeps_its_time_and_nearly_its_variance():
    surface = Surface(Lattice(SETTINGS[:1]))
    assert surface.fit({}, 0.02) == {}
    assert surface.fit({SETTINGS[0]: Reading(5.0, 4)}, 0.02) == {SETTINGS[0]: 5.0}
    assert surface.covariance(SETTINGS[0], SETTINGS[0]) == pytest.approx(1 / 4, rel=0.02)


@pytest.mark.parametrize(("samples", "kept"), [(1, 0.25), (8, 0.9)])
def test_a_lucky_sample_is_smoothed_away_but_a_proven_peak_is_not(samples, kept):
    readings = dict.fromkeys(SETTINGS, Reading(5.0, 4)) | {SETTINGS[12]: Reading(4.96, samples)}
    smoothed = Surface(Lattice(SETTINGS)).fit(readings, 0.02)
    assert (5 - smoothed[SETTINGS[12]]) / 0.04 == pytest.approx(kept, abs=0.2)
