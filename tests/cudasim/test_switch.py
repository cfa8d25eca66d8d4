"""`enable()` under DeepEP 2.5's own Python: a tune that fails, a tune, and a cache hit on the framework's buffer."""

import re

import pytest

import epautotune
from tests.cudasim import framework
from tests.cudasim.job import Job

pytestmark = pytest.mark.cudasim
SEARCH = {"strategy": "grid", "objective": "transfer", "num_sms": [8]}
V2_MODES = {"prefer_overlap_with_compute": False, "allow_hybrid_mode": False, "deterministic": True}


def start(budget_s):
    settings = {"autotune_warmup": 0, "autotune_repeat": 1, "search": SEARCH | {"budget_s": budget_s}}
    epautotune.enable({"deepep": settings})
    framework.start_nccl()
    framework.round_trip(**V2_MODES)
    return epautotune.metrics()


def test_a_tune_and_the_config_of_a_failed_one_fill_one_entry_that_is_checked_on_the_frameworks_buffer(tmp_path):
    with Job(tmp_path, "2.5") as job:
        _, said = job.call(start, 0.01)
        job.command("tune", re.search(r"`epautotune tune (\S+)`", said)[1])
        (entry,) = (tmp_path / "cache" / "entries").iterdir()
        entry.unlink()
        (metrics, _), said = job.call(start, 120)
        assert (metrics["epautotune/source"], entry.exists()) == ("tuned", True), said

        # Times here mean nothing, so the entry may hold the baseline, which needs no check.
        result = epautotune.load_result(entry)
        assert V2_MODES.items() <= result.options.items() and result.baseline.pair.num_sms >= 64
        knobs = {op: getattr(result, op).model_copy(update={"num_sms": 8}) for op in ("dispatch", "combine")}
        result.model_copy(update=knobs).save(entry)
        (metrics, _), said = job.call(start, 120)
        assert (metrics["epautotune/source"], metrics["epautotune/num_sms"]) == ("cache", 8), said
