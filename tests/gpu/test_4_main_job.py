"""The commands on our own layer: tuning, training, checking, and recovery from a device trap."""

import math

from tests.gpu.rig import FAST_SMS, four_calls, only_on, simulated_on_v1_only

CHUNKS = {"deepep-v1": (8, 12), "hybrid-ep": (128, 256)}  # of dispatch and combine: unlike, and no default


def assert_trained_with_the_winners(rig, job):
    dispatch, combine = CHUNKS[rig.backend]
    for calls in job.calls:  # the last two steps, since a start may check the winners with calls of its own
        assert set(calls[-8:]) == four_calls((FAST_SMS, dispatch), (FAST_SMS, combine))
    assert [math.isfinite(loss) for loss in rig.losses("steps.jsonl")] == [True] * 3


def test_tune_to_json_then_train_with_the_winners_then_verify(rig):
    dispatch, combine = CHUNKS[rig.backend]
    config = rig.config([dispatch], [combine])
    tune = rig.run("epautotune", "tune", config, "-o", "tuned.json", fast_sms=FAST_SMS)
    result = rig.read("tuned.json")
    assert (result["source"], result["backend"], result["environment"]["device"]) == ("tuned", rig.backend, "cuda")
    assert not result["environment"].get("shared_gpu")
    winners = [(result[op]["num_sms"], result[op][rig.chunk_key]) for op in ("dispatch", "combine")]
    assert winners == [(FAST_SMS, dispatch), (FAST_SMS, combine)]
    assert {trial["status"] for trial in result["trials"]} == {"ok"}
    assert tune.worker_calls and tune.calls == [[], []]

    train = rig.run("epautotune", "train", config, "--metrics", "steps.jsonl")
    assert_trained_with_the_winners(rig, train)
    assert train.worker_calls == []

    for calls in rig.run("epautotune", "verify", config).calls:  # it exits with 1 if a gradient differs
        assert four_calls(*winners) <= set(calls)


@simulated_on_v1_only
def test_train_survives_a_device_trap_in_a_worker(rig):
    dispatch, combine = CHUNKS[rig.backend]
    config, fatal = rig.config([dispatch, 32], [combine]), ("dispatch", FAST_SMS, 32)
    outputs = "--metrics", "steps.jsonl", "--set", "deepep.save_to=tuned.json"
    job = rig.run("epautotune", "train", config, *outputs, fast_sms=FAST_SMS, trap=fatal)
    failed = [trial for trial in rig.read("tuned.json")["trials"] if trial["status"] != "ok"]
    assert {(t["op"], t["num_sms"], t[rig.chunk_key], t["status"]) for t in failed} == {(*fatal, "trap")}
    assert_trained_with_the_winners(rig, job)


@only_on("v1")
def test_doctor(rig):
    job = rig.run("epautotune", "doctor", rig.config([8], [12]))
    assert {call.op for call in job.worker_calls + job.calls[0]} == {"dispatch", "combine"}
