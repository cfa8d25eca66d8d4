"""Jobs whose steps are more than eager calls: timed on the device, captured in a CUDA graph, and compiled."""

import pytest

from tests.gpu.rig import FAST_SMS, four_calls, only_on


@only_on("v1")
def test_steps_are_timed_by_cuda_events(rig):
    lead, other = rig.run("tests.gpu.jobs.long_steps", rig.config([8], [12], "step")).reports
    assert lead["step_choice"] == other["step_choice"] == "final"
    assert 0.5 < lead["step_s"] / lead["own_step_s"] < 2


@pytest.mark.gpu
def test_a_job_that_captures_a_cuda_graph_stops_comparing_and_replays_exactly(rig):
    config = rig.config([64], [64], "step", for_switch=True)
    job = rig.run("epautotune", "run", "--config", config, "-m", "tests.gpu.jobs.captured", rig.backend)
    for report, calls in zip(job.reports, job.calls, strict=True):
        assert report["exact"] == [True] * 6
        assert (report["choice_before"], report["step_choice"]) == ("comparing", "stopped")
        assert calls[-8:] == calls[-2:] * 4  # the captured pair, and the three eager ones after it


@pytest.mark.gpu
def test_compiled_training_has_the_winners_and_the_losses_of_eager_training(rig):
    winner = {"num_sms": FAST_SMS, rig.chunk_key: 64}
    if rig.backend == "deepep-v1":
        winner |= {"nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
    rig.write("winners.json", {"format": 1, "backend": rig.backend, "dispatch": winner, "combine": winner})
    train = "epautotune", "train", rig.config([64], [64]), "--set", "deepep.result=winners.json", "--metrics"
    rig.run(*train, "eager.jsonl")
    for calls in rig.run(*train, "compiled.jsonl", "--set", "compile.enable=true").calls:
        assert set(calls[-8:]) == four_calls((FAST_SMS, 64), (FAST_SMS, 64))
    assert rig.losses("compiled.jsonl") == pytest.approx(rig.losses("eager.jsonl"), rel=0.02)
