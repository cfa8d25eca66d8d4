import json

import pytest

from epautotune.cli.main import main
from epautotune.live.selector import with_choice
from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.page import figures_of, render_page
from epautotune.reports.result import describe_result
from epautotune.results.fit import caveats
from epautotune.results.format import Steps
from epautotune.results.summary import values, verdict
from tests.reports.examples import benchmark, full_result, shown, step_result, untried_result


def test_the_step_answer_leads_and_slower_transfers_are_no_fault():
    report = describe_result(step_result())
    assert all(figure in report.verdict for figure in ("5.0%", "4.0%", "6.0%", "1.900 s", "2.000 s"))
    assert not report.warnings
    assert [row[:5] for row in report.tables[0].rows] == [
        ["winner", "12", "1.900 s", "+5.0%", "+4.0% to +6.0%"],
        ["baseline", "20", "2.000 s", "", ""],
        ["", "32", "2.200 s", "-10.0%", "-15.0% to -5.0%"],
    ]


def test_the_plot_comes_first_and_has_the_intervals():
    result = step_result()
    chart = figures_of(result)["What SMs are worth"][0].chart
    (winner,) = chart.series[-1].marks
    assert winner.x == 12 and winner.range_us == pytest.approx((1.88e6, 1.92e6))
    assert 0 < chart.ticks[0] <= 1.88e6 and chart.ticks[-1] >= 2.3e6
    page = render_page(describe_result(result), figures_of(result))
    assert page.index("Step time against SMs") < page.index("The search")


def test_without_an_answer_from_the_steps_the_transfer_gain_is_still_shown():
    stopped = untried_result().model_copy(update={"steps": Steps(final=True, stopped="no end of a step was seen")})
    assert "no end of a step was seen" in describe_result(stopped).verdict
    assert all("25.0%" in shown(describe_result(result)) for result in (stopped, untried_result()))
    assert "12, 20 and 32 SMs" in shown(describe_result(untried_result()))
    assert [any("transfer pick" in line for line in caveats(one)) for one in (untried_result(), step_result())] == [
        1,
        0,
    ]


def test_a_job_at_home_in_the_middle_of_a_comparison_is_not_said_to_have_lost_in_transfers():
    verdicts = {verdict(with_choice(untried_result(), place, Steps())) for place in range(3)}
    assert len(verdicts) == 1 and "%" not in verdicts.pop()


def test_json_and_a_comparison_have_the_step_answer(tmp_path, capsys):
    a, b, page = (str(tmp_path / name) for name in ("a.json", "b.json", "both.html"))
    step_result().save(a), step_result(0).save(b)
    assert main(["report", a, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[key] for key in ("step_choice", "step_s", "baseline_step_s", "step_gain")] == ["final", 1.9, 2, 0.05]
    assert [point["num_sms"] for point in found["step_points"]] == [20, 12, 32]
    assert main(["report", a, b, "--html", page]) == 0
    assert "5.0% (4.0% to 6.0%)" in capsys.readouterr().out


def test_a_benchmark_does_not_refute_a_winner_that_the_steps_chose():
    slower = {2048: (500, 400, 900), 4096: (900, 800, 2000)}
    assert benchmark(slower, result=full_result()).refutes_winners
    timed = benchmark(slower, result=step_result(), estimate={"layer_passes": 2, "saved_ms_per_step": -0.8})
    report = describe_benchmark(timed)
    assert not timed.refutes_winners and not report.warnings and not report.caveats and report.paste
    assert verdict(step_result()) in report.verdict


@pytest.mark.parametrize("result", [step_result(), step_result(0), full_result(), full_result(source="default")])
def test_the_log_the_dashboard_the_report_and_the_cache_give_one_answer(tmp_path, capsys, result):
    (tmp_path / "entries").mkdir()
    result.save(path := tmp_path / "entries" / f"{'0' * 16}.json")
    assert main(["report", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert main(["cache", "list", "--json", "--dir", str(tmp_path)]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert report["verdict"] == f"{verdict(result)}."
    for key in ("num_sms", "gain", "step_gain", "step_choice"):
        assert values(result).get(key) == report[key] == listed[key]
