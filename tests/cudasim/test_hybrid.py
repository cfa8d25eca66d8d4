"""Tuning, training and the patch under Hybrid-EP's own Python, of a build that leaves its capacity unrounded."""

import pytest

import epautotune
from epautotune.results.format import load_result
from tests.cudasim import framework
from tests.cudasim.job import Job
from tests.support.deep_ep_env import CallLog

pytestmark = pytest.mark.cudasim
WINNERS = {("dispatch", 8, 128), ("combine", 12, 256)}
SEARCH = {"objective": "transfer", "num_sms": [8], "dispatch_chunk": [128], "combine_chunk": [128]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    log = CallLog(folder)
    with Job(folder, "hybrid", env=log.env) as job:
        job.command("tune", job.config, "-o", "tuned.json")
        job.log, job.result = log, load_result(folder / "tuned.json")
        yield job
    assert log.events("violation") == []


def with_winners(result):
    """Times here mean nothing, so a tune may keep the default."""
    winners = {
        op: getattr(result, op).model_copy(update={"num_sms": sms, "chunk": chunk}) for op, sms, chunk in WINNERS
    }
    return result.model_copy(update=winners)


def last_round_trip(job):
    return {(call["event"], call["num_sms"], call["chunk"]) for call in job.log.events("dispatch", "combine")[-4:]}


def test_tune(job):
    assert (job.result.source, job.result.backend, job.result.environment.release) == ("tuned", "hybrid-ep", "hybrid")
    assert {call["chunk"] for call in job.log.events("combine", permute=True)} == {64, 128}


def test_train(job):
    assert f"source=cache backend=hybrid-ep: {job.result.pair}" in job.command("train", job.config)


def apply_to(capacity):
    framework.start_nccl()
    with epautotune.apply("winners.json"):
        framework.round_trip(capacity)


@pytest.mark.parametrize("capacity", [32, 640])
def test_winners_apply_whether_or_not_their_chunk_divides_the_frameworks_capacity(job, capacity):
    with_winners(job.result).save(job.folder / "winners.json")
    job.call(apply_to, capacity)
    assert last_round_trip(job) == WINNERS


def start():
    epautotune.enable({"deepep": {"autotune_warmup": 0, "autotune_repeat": 1, "search": SEARCH}})
    framework.start_nccl()
    framework.round_trip(640)
    return epautotune.metrics()["epautotune/source"]


def test_enable_tunes_and_then_checks_its_entry_on_the_frameworks_buffer(job):
    entries = job.folder / "cache" / "entries"
    before = set(entries.iterdir())
    sources, said = job.call(start)
    assert sources == ["tuned"] * 2, said
    (entry,) = set(entries.iterdir()) - before
    with_winners(load_result(entry)).save(entry)
    sources, said = job.call(start)
    assert (sources, last_round_trip(job)) == (["cache"] * 2, WINNERS), said
