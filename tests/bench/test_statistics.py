import pytest

from epautotune.bench.runner import estimate_of, point_of, token_counts
from epautotune.config.load import load_config
from epautotune.results.benchmark import CALLS
from epautotune.results.format import Traffic
from epautotune.space.target import Workload
from tests.reports.examples import full_result, workload

TRAFFIC = Traffic(nvl_bytes=64_000_000, rdma_bytes=16_000_000)


def rank(tuned_us, baseline_us):
    default = dict.fromkeys(CALLS, [9000] * len(tuned_us))
    return {"tuned": dict.fromkeys(CALLS, tuned_us), "baseline": dict.fromkeys(CALLS, baseline_us), "default": default}


def point(baseline_us=1000, **changes):
    return point_of(Workload(**workload(**changes)), TRAFFIC, [rank([500] * 6, [baseline_us] * 6)])


def estimate(baseline_us=1000, **tables):
    config = load_config({"model": {"dim": 2048, "num_experts": 64, "top_k": 6, "n_layers": 10}, **tables})
    return estimate_of(config, full_result(), point(baseline_us), 16)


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
    assert point(2000).gain("baseline").value == pytest.approx(0.75)
    assert point(400).gain("baseline").value == pytest.approx(-0.25)


def test_the_estimate():
    assert (estimate().saved_ms_per_step, estimate().tuning_s, estimate().steps_to_repay) == (20, 30, 1500)
    assert estimate(activation_checkpoint={"mode": "full"}).saved_ms_per_step == 30
    assert estimate(parallelism={"pipeline_parallel_degree": 2}, training={"local_batch_size": 4}).layer_passes == 20


def test_a_loss_repays_nothing():
    assert (estimate(400).saved_ms_per_step, estimate(400).steps_to_repay) == (-4, None)


@pytest.mark.parametrize(
    ("batch", "parallelism", "micro_steps"),
    [
        (1024, {}, 16),
        ("1024", {"expert_parallel_degree": 8}, 16),
        (1024, {"tensor_parallel_degree": 2, "context_parallel_degree": 2}, 64),
        (1024, {"data_parallel_replicate_degree": 4, "data_parallel_shard_degree": 32}, 2),
        (-1, {}, 1),
        (8, {}, 1),
    ],
)
def test_the_estimate_counts_gradient_accumulation(batch, parallelism, micro_steps):
    found = estimate(training={"local_batch_size": 4, "global_batch_size": batch}, parallelism=parallelism)
    assert (found.layer_passes, found.saved_ms_per_step) == (10 * micro_steps, 20 * micro_steps)


@pytest.mark.parametrize("batch", ["auto", 1.5, [256, 512], {"start": 8}, 10**30])
def test_a_global_batch_that_is_no_number_reads_and_is_named(batch, caplog):
    assert estimate(training={"global_batch_size": batch}).layer_passes == 10
    assert "leaves out [training] global_batch_size" in caplog.text


@pytest.mark.parametrize(
    "tables",
    [
        {"global_batch_size": 1024},
        {"optimizer": {"global_batch_size": 1024}},
        {"training": {"eval_global_batch_size": 1024}},
        {"train": {"global_batch": 1024}},
    ],
)
def test_other_programs_batch_keys_are_still_left_alone(tables):
    assert estimate(**tables).layer_passes == 10
