import re

import pytest

from epautotune.reports.benchmark import describe_benchmark
from tests.reports.examples import benchmark, full_result, rank_times, shown


def test_a_clear_win_has_no_warnings():
    report = describe_benchmark(benchmark())
    assert "4,096" in report.verdict and "37.5% less" in report.verdict
    assert report.warnings == []
    assert report.tables[0].rows[1] == ["4,096", "2.00 ms  ~5%", "3.20 ms  ~5%", "8.00 ms  ~5%", "+37.5%", "+75.0%"]


def test_losses_are_named_with_their_token_counts():
    times_us = {256: (300, 200, 100), 512: (300, 299, 200), 4096: (500, 800, 2000)}
    report = describe_benchmark(benchmark(times_us))
    assert [re.findall(r"\d+", line) for line in report.warnings] == [["256", "512"], ["256"]]
    assert [row[-2:] for row in report.tables[0].rows[:2]] == [["-50.0%", "3.0x slower"], ["(-0.3%)", "-50.0%"]]


@pytest.mark.parametrize(("default_us", "expected"), [(505, "cannot be told apart"), (400, "25.0% more transfer")])
def test_other_verdicts(default_us, expected):
    assert expected in describe_benchmark(benchmark({4096: (500, default_us, 2000)})).verdict


def test_the_estimate_is_labelled():
    estimate = {"layer_passes": 10, "saved_ms_per_step": 12, "tuning_s": 30, "steps_to_repay": 2500}
    (text,) = describe_benchmark(benchmark(estimate=estimate)).caveats
    assert all(part in text for part in ("Estimate", "12.00 ms", "10 MoE", "2,500", "30.0 s"))
    assert "within the noise" in describe_benchmark(benchmark({4096: (500, 505, 900)}, estimate=estimate)).caveats[0]


@pytest.mark.parametrize(("link_gbs", "blamed"), [(50, False), (100, True)])
def test_only_bytes_that_cross_the_link_are_compared_with_its_rate(link_gbs, blamed):
    report = describe_benchmark(benchmark({4096: (400, 800, 2000)}, links={"rdma_gbs": link_gbs}))
    assert report.facts["RDMA"].startswith("at best 25.0 GB/s")
    assert any("of its link rate" in line for line in report.warnings) == blamed


def test_a_slow_node_is_named():
    assert "Node node1 is" in shown(describe_benchmark(benchmark(ranks=rank_times([0] * 8 + [400] * 8))))


def test_a_loss_at_the_jobs_own_size_asks_for_a_fresh_tune():
    report = describe_benchmark(benchmark({4096: (500, 400, 2000)}))
    (warning,) = report.warnings
    assert "tune CONFIG --force" in warning and "num_tokens" not in warning
    assert not report.paste


def test_winners_picked_for_overlap_may_take_longer_alone():
    result = full_result(tuning={"objective": "overlap"})
    assert not benchmark({4096: (500, 400, 2000)}, result=result).refutes_winners
