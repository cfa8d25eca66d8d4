"""The job's own settings compete, and every gain is measured against them."""

import json

import pytest

from epautotune.errors import InputError
from tests.tuning.simulated import SMALL_GRID, Workers, bowl, knobs, tune

ON_THE_AXIS = {**SMALL_GRID, "num_sms": [24]}


def best_at_32(setting, overlap):
    return {20: 2000, 24: 1000, 32: 500}[setting.num_sms]


def test_a_baseline_that_is_fastest_is_kept_though_it_is_not_on_the_axis():
    result = tune(Workers(best_at_32), ON_THE_AXIS, num_sms=32)
    assert (knobs(result), result.gain, result.kept_baseline) == ((32, 6, 4), None, True)
    assert (result.default.pair.num_sms, result.default.time_us) == (20, pytest.approx(4000, rel=0.05))
    assert result.overrides_framework


def test_the_gain_is_against_the_baseline():
    result = tune(Workers(best_at_32), {**SMALL_GRID, "num_sms": [32]}, num_sms=24)
    assert result.dispatch.num_sms == 32
    assert result.gain.low < 0.5 < result.gain.high < 0.6


def test_a_baseline_above_half_the_gpu_still_competes():
    result = tune(Workers(lambda s, overlap: 32000 / s.num_sms), {}, num_sms=96)
    assert result.dispatch.num_sms == 96


@pytest.mark.parametrize(("stated", "num_sms"), [({}, 20), ({"num_sms": 32}, 32)])
def test_a_failed_tune_ends_on_the_baseline(stated, num_sms):
    result = tune(Workers(start_fault="error"), **stated)
    assert (result.source, result.dispatch.num_sms, result.overrides_framework) == ("default", num_sms, bool(stated))


def test_a_file_can_be_the_baseline(tmp_path):
    own = {"num_sms": 40, "nvl_chunk": 16, "nvl_buffer": 512, "rdma_chunk": 6, "rdma_buffer": 128}
    path = tmp_path / "own.json"
    path.write_text(
        json.dumps({"format": 1, "backend": "deepep-v1", "dispatch": own, "combine": own | {"nvl_chunk": 8}})
    )
    result = tune(Workers(bowl), baseline=str(path), num_sms=16)
    assert (knobs(result), result.dispatch.nvl_buffer, result.kept_baseline) == ((40, 16, 8), 512, True)
    with pytest.raises(InputError, match=r"\[deepep\] baseline: .*missing.json: cannot be read"):
        tune(Workers(), baseline=str(tmp_path / "missing.json"))


def test_an_entry_serves_only_the_baseline_that_it_beat():
    sources = [
        tune(Workers(best_at_32), ON_THE_AXIS, **stated).source for stated in ({}, {"num_sms": 20}, {"num_sms": 32})
    ]
    assert sources == ["tuned", "cache", "tuned"]
