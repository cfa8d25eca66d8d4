"""The switch in the frameworks' own MoE layers: the same loss, a finished comparison in steps, and a restart."""

import pytest

from tests.frameworks.environments import environment
from tests.gpu.rig import FAST_SMS, four_calls, only_on, simulated_on_v1_only


def assert_the_switch_works(rig, framework, program):
    # Hybrid-EP's steps compare SM counts only at the job's own chunks.
    dispatch, combine = (64, 64) if rig.backend == "hybrid-ep" else (8, 12)
    switch = "epautotune", "run", "--config", rig.config([dispatch], [combine], "step", for_switch=True), "-m"
    # Megatron-Core compiles its small functions, which would take longer than the rest of the test.
    where = {"path": [environment(framework)], "env": {"TORCHDYNAMO_DISABLE": "1"}}
    plain = rig.run(program, rig.backend, **where)
    first = rig.run(*switch, program, rig.backend, fast_sms=FAST_SMS, **where)
    restart = rig.run(*switch, program, rig.backend, fast_sms=FAST_SMS, **where)

    assert FAST_SMS not in {call.num_sms for call in plain.calls[0]}
    assert first.worker_calls and not restart.worker_calls
    winners = four_calls((FAST_SMS, dispatch), (FAST_SMS, combine))
    for rank, untouched in enumerate(plain.reports):
        losses = untouched["losses"]
        assert losses[-1] < 0.98 * losses[0]
        for job, source in ((first, "tuned"), (restart, "cache")):
            report = job.reports[rank]
            assert report["losses"] == pytest.approx(losses, rel=1e-3)
            assert (report["source"], report["step_choice"], report["num_sms"]) == (source, "final", FAST_SMS)
            assert report["step_gain"] > 0
            assert winners <= set(job.calls[rank][-8:])  # of two steps, since one may check on the job's own setting


@simulated_on_v1_only
def test_the_switch_in_megatron_cores_moe_layer(rig):
    assert_the_switch_works(rig, "megatron-0.16", "tests.gpu.jobs.megatron_layer")


@only_on("v1")  # torchtitan 0.2 has no Hybrid-EP
def test_the_switch_in_torchtitans_moe_layer(rig):
    assert_the_switch_works(rig, "torchtitan-0.2", "tests.gpu.jobs.torchtitan_layer")
