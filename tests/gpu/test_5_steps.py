"""Jobs whose steps are more than eager calls: timed on the device, captured in a CUDA graph, and compiled."""

import pytest

from tests.gpu.rig import FAST_SMS, four_calls, simulated_on_v1_only


@simulated_on_v1_only
def test_steps_are_timed_by_cuda_events(rig):
    config = rig.config([64], [64], "step")
    lead, other = rig.run("tests.gpu.jobs.long_steps", config, fast_sms=FAST_SMS).reports
    assert [(report["step_choice"], report["num_sms"]) for report in (lead, other)] == [("final", FAST_SMS)] * 2
    assert 0.5 < lead["step_s"] / lead["own_step_s"] < 2
    if rig.simulation:  # only there are waits counted: comparing adds none to those of a later step
        assert [len(set(report["host_waits"][1:])) for report in (lead, other)] == [1, 1]


def test_a_cuda_graph_that_is_captured_during_a_comparison_runs_at_home_and_replays_exactly(rig):
    switch = "epautotune", "run", "--config", rig.config([64], [64], "step", for_switch=True)
    job = rig.run(*switch, "-m", "tests.gpu.jobs.captured", rig.backend, fast_sms=FAST_SMS)
    assert [(report["source"], report["exact"]) for report in job.reports] == [("tuned", [True] * 6)] * 2
    assert "final" not in [report["choice_before"] for report in job.reports]
    assert job.calls[0] == job.calls[1]
    assert [(report["state"], report["step_choice"]) for report in job.reports] == [("home", "stopped")] * 2
    assert FAST_SMS not in {call.num_sms for call in job.calls[0][-8:]}  # the capture, and the three steps after it


@simulated_on_v1_only
def test_compiled_training_has_the_winners_and_the_losses_of_eager_training(rig):
    winner = {"num_sms": FAST_SMS, rig.chunk_key: 64}
    if rig.backend == "deepep-v1":
        winner |= {"nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
    rig.write("winners.json", {"format": 1, "backend": rig.backend, "dispatch": winner, "combine": winner})
    train = "epautotune", "train", rig.config([64], [64]), "--set", "deepep.result=winners.json", "--metrics"
    rig.run(*train, "eager.jsonl")
    backend = "eager" if rig.simulation else "inductor"
    for calls in rig.run(
        *train, "compiled.jsonl", "--set=compile.enable=true", f"--set=compile.backend={backend}"
    ).calls:
        assert set(calls[-8:]) == four_calls((FAST_SMS, 64), (FAST_SMS, 64))
    assert rig.losses("compiled.jsonl") == pytest.approx(rig.losses("eager.jsonl"), rel=0.02)
