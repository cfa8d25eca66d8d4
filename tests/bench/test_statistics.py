import pytest

from epautotune.bench.statistics import estimate_of, point_of, token_counts
from epautotune.config.load import load_config
from epautotune.results.benchmark import CALLS
from epautotune.results.format import Traffic
from epautotune.space.target import Workload
from tests.reports.examples import full_result, workload

TRAFFIC = Traffic(nvl_bytes=64_000_000, rdma_bytes=16_000_000)


def rank(tuned_us, default_us):
    return {"tuned": dict.fromkeys(CALLS, tuned_us), "default": dict.fromkeys(CALLS, default_us)}


def point(default_us=1000, **changes):
    return point_of(Workload(**workload(**changes)), TRAFFIC, [rank([500] * 6, [default_us] * 6)])


def estimate(default_us=1000, **tables):
    config = load_config({"model": {"dim": 2048, "num_experts": 64, "top_k": 6, "n_layers": 10}, **tables})
    return estimate_of(config, full_result(), point(default_us))


def test_token_counts():
    assert token_counts(4096) == [256, 512, 1024, 2048, 4096, 8192]
    assert token_counts(3) == [1, 3, 6]


def test_each_round_takes_its_slowest_rank():
    ranks = [rank([100, 900, 100], [1] * 3), rank([700, 100, 800], [1] * 3)]
    tuned = point_of(Workload(**workload()), TRAFFIC, ranks).timings["tuned"]
    assert (tuned["combine"].p25_us, tuned["combine"].time_us, tuned["combine"].p75_us) == (750, 800, 850)
    assert tuned["transfer"].time_us == 3200


def test_only_the_forward_dispatch_is_fp8():
    tuned = point(fp8=True).timings["tuned"]
    assert [(tuned[call].nvl_gbs, tuned[call].rdma_gbs) for call in CALLS] == [(66, 16.5)] + [(128, 32)] * 3


def test_the_gain_is_a_share_of_the_other_variants_time():
    assert point(2000).gain("default").value == pytest.approx(0.75)
    assert point(400).gain("default").value == pytest.approx(-0.25)


def test_the_estimate():
    assert (estimate().saved_ms_per_step, estimate().tuning_s, estimate().steps_to_repay) == (20, 30, 1500)
    assert estimate(activation_checkpoint={"mode": "full"}).saved_ms_per_step == 30
    assert estimate(parallelism={"pipeline_parallel_degree": 2}, training={"local_batch_size": 4}).layer_passes == 20


def test_a_loss_repays_nothing():
    assert (estimate(400).saved_ms_per_step, estimate(400).steps_to_repay) == (-4, None)
