"""NCCL and DeepEP alone. A failure here is the machine's, the build's or the rig's, and not epautotune's."""

from tests.gpu.rig import only_on


def assert_round_trip(rig, group):
    job = rig.run("tests.gpu.jobs.round_trip", rig.backend, group, timeout_s=150)
    assert job.reports == [{"exact": True}] * 2
    assert [[call.op for call in calls] for calls in job.calls] == [["dispatch", "combine"]] * 2


@only_on("v1")
def test_deepep_alone_over_gloo(rig):
    assert_round_trip(rig, "gloo")


@only_on("v1")
def test_nccl_alone(rig):
    first, second = rig.run("tests.gpu.jobs.all_reduce", timeout_s=90).reports
    assert first["total"] == second["total"] == 3
    assert first["uuid"] != second["uuid"]


def test_deepep_alone_over_nccl(rig):
    assert_round_trip(rig, "nccl")
