"""Groups that share a tune and its time, on a private store and a clock that only the test moves."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from epautotune.cluster import channel
from epautotune.config.schema import DeepEP
from epautotune.results.cache import Cache
from epautotune.results.format import FORMAT, Result
from epautotune.tuning import session

KNOBS = {"num_sms": 32}
RESULT = Result.model_validate({"format": FORMAT, "backend": "deepep-v2", "dispatch": KNOBS, "combine": KNOBS})


class Job:
    """Its process groups time out after 100 s."""

    def __init__(self):
        self.now, self.rank, self.store = session.STARTED + 1, 0, dist.HashStore()

    def sleep(self, seconds):
        self.now += seconds

    def claim(self, hidden, num_tokens=64):
        """Let a new group claim a shape."""
        self.rank += 1
        self.cache, peers = Cache(DeepEP(), {"hidden": hidden, "num_tokens": num_tokens}), session.SharedTunes(100)
        return peers, peers.claim(self.cache, 300)

    def tune(self, hidden, seconds, stored=True):
        peers, _ = self.claim(hidden)
        self.sleep(seconds)
        peers.publish(RESULT, stored)
        return peers


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(session, "time", SimpleNamespace(time=lambda: job.now, sleep=job.sleep))
    monkeypatch.setattr(channel, "job_store", lambda: job.store)
    monkeypatch.setattr(dist, "get_rank", lambda: job.rank)
    return job


@pytest.mark.parametrize(("pause_s", "budget_s"), [(0, 40), (60, 40), (95, 45), (100, 50)])
def test_a_later_shape_loses_only_the_time_that_tunes_took_within_one_timeout(job, pause_s, budget_s):
    assert job.tune(256, 10).budget_s == 50
    job.sleep(pause_s)
    assert job.claim(512)[0].budget_s == pytest.approx(budget_s)


def test_tunes_that_run_side_by_side_count_once(job):
    job.claim(256), job.claim(512)
    job.sleep(10)
    assert job.claim(768)[0].budget_s == pytest.approx(40)


@pytest.mark.parametrize("stored", [True, False])
def test_a_group_of_the_same_shape_takes_the_result_and_caches_it_if_it_is_final(job, stored):
    job.tune(256, 10, stored)
    peers, result = job.claim(256, num_tokens=128)
    assert (result.pair, peers.claimed, job.cache.entry_path.exists()) == (RESULT.pair, False, stored)


def test_far_more_tokens_are_tuned_again(job):
    job.tune(256, 10)
    assert job.claim(256, num_tokens=256)[0].claimed


def test_a_group_that_never_ends_its_turn_loses_it(job):
    began = job.now
    job.claim(256)
    assert job.claim(256)[0].claimed
    assert 50 < job.now - began < 100


def test_nothing_outlives_a_shutdown(job):
    job.tune(256, 40).notices.withdraw()
    peers, result = job.claim(256)
    assert (result, peers.budget_s) == (None, 50)
