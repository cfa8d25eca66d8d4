import json

import pytest

from epautotune.cli.main import main
from epautotune.reports.benchmark import describe_benchmark
from epautotune.reports.figures import result_figures
from epautotune.reports.page import render_page
from epautotune.reports.result import describe_result
from epautotune.reports.steps import step_figure
from epautotune.results.export import caveats
from epautotune.results.format import Steps
from epautotune.state import STATE
from epautotune.summary import metrics
from tests.reports.examples import benchmark, full_result, step_result, untried_result


def test_the_step_answer_leads_and_slower_transfers_are_no_fault():
    report = describe_result(step_result())
    assert report.verdict.startswith("Steps take 5.0% less time (4.0% to 6.0%)")
    assert "1.900 s against 2.000 s" in report.verdict and "about 20% of a step" in report.verdict
    assert not report.warnings and "estimate" in report.caveats[-1]
    assert [row[:5] for row in report.tables[0].rows] == [
        ["winner", "12", "1.900 s", "+5.0%", "+4.0% to +6.0%"],
        ["baseline", "20", "2.000 s", "", ""],
        ["", "32", "2.200 s", "-10.0%", "-15.0% to -5.0%"],
    ]


def test_the_plot_comes_first_and_has_the_intervals():
    result = step_result()
    chart = step_figure(result).chart
    (winner,) = chart.series[-1].marks
    assert winner.x == 12 and winner.range_us == pytest.approx((1.88e6, 1.92e6))
    assert 0 < chart.ticks[0] <= 1.88e6 and chart.ticks[-1] >= 2.3e6
    page = render_page(describe_result(result), result_figures(result))
    assert page.index("Step time against SMs") < page.index("The search")


def test_no_gain_a_stop_and_untried_finalists_are_said_plainly():
    assert describe_result(step_result(0)).verdict.startswith("No gain")
    stopped = untried_result().model_copy(update={"steps": Steps(final=True, stopped="no end of a step was seen")})
    assert describe_result(stopped).verdict.startswith("Steps were not compared: no end of a step was seen. Confirmed")
    assert describe_result(untried_result()).verdict.startswith("The finalists, at 12, 20 and 32 SMs, are not yet")
    assert [any("transfer pick" in line for line in caveats(one)) for one in (untried_result(), step_result())] == [
        1,
        0,
    ]


def test_json_and_a_comparison_have_the_step_answer(tmp_path, capsys):
    a, b, page = (str(tmp_path / name) for name in ("a.json", "b.json", "both.html"))
    step_result().save(a), step_result(0).save(b)
    assert main(["report", a, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[key] for key in ("step_choice", "step_s", "baseline_step_s", "step_gain")] == ["final", 1.9, 2, 0.05]
    assert [point["num_sms"] for point in found["step_points"]] == [20, 12, 32]
    assert main(["report", a, b, "--html", page]) == 0
    assert "Step time saved in A: 5.0% (4.0% to 6.0%). Step time saved in B: no gain." in capsys.readouterr().out


def test_a_benchmark_does_not_refute_a_winner_that_the_steps_chose():
    slower = {2048: (500, 400, 900), 4096: (900, 800, 2000)}
    assert benchmark(slower, result=full_result()).refutes_winners
    timed = benchmark(slower, result=step_result(), estimate={"layer_passes": 2, "saved_ms_per_step": -0.8})
    report = describe_benchmark(timed)
    assert not timed.refutes_winners and not report.warnings and not report.caveats and report.paste
    assert report.verdict.startswith("The winner was chosen by its job's step time")


@pytest.mark.parametrize(("result", "gain"), [(step_result(), 0.05), (step_result(0), 0), (full_result(), None)])
def test_the_dashboard_and_the_report_give_one_step_answer(tmp_path, capsys, monkeypatch, result, gain):
    monkeypatch.setattr(STATE, "result", result)
    result.save(tmp_path / "tuned.json")
    assert main(["report", str(tmp_path / "tuned.json"), "--json"]) == 0
    found, shown = json.loads(capsys.readouterr().out), metrics()
    assert found["step_gain"] == gain
    for key in ("step_choice", "step_s", "step_gain", "step_gain_low", "steps_compared"):
        assert shown.get(f"epautotune/{key}") == found[key]
