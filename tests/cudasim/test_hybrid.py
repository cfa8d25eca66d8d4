"""`apply` under Hybrid-EP's own Python, of a build that leaves its capacity unrounded."""

import json

import pytest

import epautotune
from tests.cudasim import framework
from tests.cudasim.job import Job
from tests.support.deep_ep_env import CallLog

pytestmark = pytest.mark.cudasim
WINNERS = {("dispatch", 8, 128), ("combine", 12, 256)}


def apply_to(capacity):
    framework.start_nccl()
    with epautotune.apply("winners.json"):
        framework.round_trip(capacity)


@pytest.mark.parametrize("capacity", [32, 640])
def test_winners_apply_whether_or_not_their_chunk_divides_the_frameworks_capacity(tmp_path, capacity):
    winners = {op: {"num_sms": num_sms, "chunk": chunk} for op, num_sms, chunk in WINNERS}
    (tmp_path / "winners.json").write_text(json.dumps({"format": 1, "backend": "hybrid-ep", **winners}))
    log = CallLog(tmp_path)
    with Job(tmp_path, "hybrid", env=log.env) as job:
        job.call(apply_to, capacity)
    assert {(call["event"], call["num_sms"], call["chunk"]) for call in log.events("dispatch", "combine")} == WINNERS
    assert log.events("violation") == []
