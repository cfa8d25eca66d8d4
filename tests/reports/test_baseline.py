from epautotune.reports.figures import result_figures
from epautotune.reports.page import render_page
from epautotune.reports.result import describe_result, winners_table
from epautotune.results.format import noise_warnings
from tests.reports.examples import full_result, knobs, rank_times, shown

OWN = {"dispatch": knobs(40, 36, 20), "combine": knobs(40, 4, 12), "time_us": 3500}


def with_own(**changes):
    return full_result(baseline=OWN, baseline_source="config", **changes)


def page(result):
    return render_page(describe_result(result), result_figures(result))


def test_a_gain_is_over_the_baseline_and_the_default_is_shown_too():
    text = shown(describe_result(with_own()))
    assert "25.0% less transfer time than the baseline" in text
    assert "3.00 ms (baseline: 3.50 ms, default: 4.00 ms)" in text
    rows = winners_table(with_own()).rows
    assert [row[1:3] for row in rows[:3]] == [["winner", "32"], ["baseline", "40"], ["default", "20"]]
    assert all(part in page(with_own()) for part in ('<g class="baseline">', '<g class="default">', ' is-baseline"'))


def test_a_kept_baseline_is_no_winner():
    kept = with_own(**OWN)
    assert describe_result(kept).verdict.startswith("The baseline was kept")
    assert [row[1] for row in winners_table(kept).rows[:2]] == ["baseline", "default"]
    assert "they are the baseline's" in describe_result(with_own(**OWN, source="default", default=None)).verdict


def test_fewer_sms_are_counted_against_the_baseline():
    result = with_own(gain={"value": 0, "low": -0.01, "high": 0.01})
    assert "32 SMs where the baseline uses 40" in describe_result(result).verdict


def test_a_baseline_that_is_the_default_changes_nothing():
    assert page(full_result(baseline=full_result().default, baseline_source="config")) == page(full_result())


def test_no_note_is_printed_twice():
    ranks = rank_times([0, 0], noise=0.8)
    result = full_result(ranks=ranks, notes=noise_warnings(ranks), warnings=noise_warnings(ranks))
    assert shown(describe_result(result)).count("The run was noisy") == 1
