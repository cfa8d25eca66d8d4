"""Where a step's time goes, and what tuning cost."""

import json

import pytest

from epautotune.cli.main import main
from epautotune.reports.page import figures_of, render_page
from epautotune.reports.result import describe_result
from epautotune.results.format import Breakdown, Steps
from epautotune.results.summary import describe_breakdown, summarize
from tests.reports.examples import HOSTILE, full_result, minimal_result, shown, step_result, untried_result
from tests.reports.test_html import Page

LATE = {"late_rank": 5, "late_host": "node-b", "cause": "gc", "advice": "gc", "advice_share": 0.06}


def explained(**changes):
    found = Breakdown(**{"transfer_share": 0.19, "wait_share": 0.07, **LATE, **changes})
    return step_result().model_copy(update={"breakdown": found})


def page_of(result):
    return Page(render_page(describe_result(result), figures_of(result)))


def widths(result):
    return [attrs["style"] for tag, attrs in page_of(result).elements if tag == "span" and "style" in attrs]


def test_the_sentence_follows_the_verdict():
    _, verdict, sentence, *_ = shown(describe_result(explained())).splitlines()
    assert verdict == summarize(explained())["verdict"]
    assert all(part in sentence for part in ("19%", "7%", "rank 5", "node-b", "6%"))


def test_json_has_the_figures_and_the_same_keys_without_them(tmp_path, capsys):
    found = []
    for result in (explained(), step_result()):
        result.save(tmp_path / "result.json")
        assert main(["report", str(tmp_path / "result.json"), "--json"]) == 0
        found.append(json.loads(capsys.readouterr().out))
    assert found[0].items() >= (LATE | {"transfer_share": 0.19, "wait_share": 0.07}).items()
    assert list(found[0]) == list(found[1]) and found[1]["breakdown"] is found[1]["wait_share"] is None


def test_the_picture_is_to_scale():
    assert widths(explained()) == ["width: 19.0%", "width: 7.0%", "width: 74.0%"]
    assert widths(explained(transfer_share=-3, wait_share=1)) == ["width: 0.0%", "width: 100.0%", "width: 0.0%"]
    assert describe_breakdown(explained().breakdown) in page_of(explained()).text
    assert widths(step_result()) == []


def test_a_host_name_stays_text():
    page = page_of(result := explained(late_host=HOSTILE))
    assert "<script>" in page.text and "script" not in dict(page.elements)
    assert "\x1b" not in page.source + shown(describe_result(result))


def test_the_cost_counts_the_start_and_the_slower_steps_and_the_saving_is_the_step_gain():
    found = summarize(step_result())  # 16 ranks, 30 s of tuning, and 2 steps that were 0.2 s slower
    assert found["tuning_gpu_hours"] == pytest.approx(16 * 30.4 / 3600)
    assert found["gpu_hours_saved_per_day"] == pytest.approx(16 * 24 * 0.05)
    for text in (shown(describe_result(step_result())), page_of(step_result()).text):
        assert "0.14 GPU-hours" in text and "19.2" in text


@pytest.mark.parametrize(
    ("result", "saved"),
    [
        (step_result(0), 0),
        (full_result(), None),
        (untried_result().model_copy(update={"steps": Steps()}), None),
        (step_result(stopped="steps have changed"), None),
    ],
)
def test_no_saving_without_a_step_gain(result, saved):
    assert summarize(result)["gpu_hours_saved_per_day"] == saved
    assert "GPU-hours" in describe_result(result).cost and "a day" not in describe_result(result).cost


@pytest.mark.parametrize("result", [minimal_result(), full_result(environment={"shared_gpu": True})])
def test_no_cost_where_the_gpus_are_not_known(result):
    assert summarize(result)["tuning_gpu_hours"] is None and not describe_result(result).cost
