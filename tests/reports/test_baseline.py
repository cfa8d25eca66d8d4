from epautotune.reports.page import figures_of, render_page
from epautotune.reports.result import describe_result
from epautotune.results.format import noise_warnings
from tests.reports.examples import full_result, knobs, rank_times, shown

OWN = {"dispatch": knobs(40, 36, 20), "combine": knobs(40, 4, 12), "time_us": 3500}


def with_own(**changes):
    return full_result(baseline=OWN, baseline_source="config", **changes)


def page(result):
    return render_page(describe_result(result), figures_of(result))


def test_a_gain_is_over_the_baseline_and_the_default_is_shown_too():
    report = describe_result(with_own())
    assert "25.0%" in report.verdict and "40 SMs" in report.verdict
    assert all(time in shown(report) for time in ("3.00 ms", "3.50 ms", "4.00 ms"))
    rows = describe_result(with_own()).tables[0].rows
    assert [row[1:3] for row in rows[:3]] == [["winner", "32"], ["baseline", "40"], ["default", "20"]]
    assert all(part in page(with_own()) for part in ('<g class="baseline">', '<g class="default">', ' is-baseline"'))


def test_a_kept_baseline_is_no_winner():
    kept = with_own(**OWN)
    assert [row[1] for row in describe_result(kept).tables[0].rows[:2]] == ["baseline", "default"]


def test_a_baseline_that_is_the_default_changes_nothing():
    assert page(full_result(baseline=full_result().default, baseline_source="default")) == page(full_result())


def test_no_note_is_printed_twice():
    ranks = rank_times([0, 0], noise=0.8)
    result = full_result(ranks=ranks, notes=noise_warnings(ranks), warnings=noise_warnings(ranks))
    assert shown(describe_result(result)).count("The run was noisy") == 1
