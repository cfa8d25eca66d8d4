import io
import textwrap

import pytest
from rich.console import Console

from epautotune.reports.result import describe_result
from epautotune.reports.terminal import print_report
from tests.reports.examples import HOSTILE, full_result, minimal_result, rank_times, shown, workload


def summary(result, path=None):
    return shown(describe_result(result, path))


def test_a_full_result():
    text = summary(full_result(notes=["Something to know."]), "my runs/tuned.json")
    for expected in [
        *("25.0%", "22.0%", "28.0%", "256.0 MB", "160.0 MB"),
        "no answer in 30 s",
        "26.0 s",
        "Something to know.",
        'result = "my runs/tuned.json"',
        "--result 'my runs/tuned.json'",
        textwrap.indent(full_result().exported("python"), "  ", lambda _: True),
        "num_max_nvl_chunked_send_tokens=16,",
        "num_qps_per_rank = 32",
    ]:
        assert expected in text
    assert "CPU" not in text and "slower" not in text


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_only_winners_that_were_timed_backward_too_are_offered_to_a_trainer(mode):
    result = minimal_result().model_copy(update={"workload": full_result(workload=workload(mode=mode)).workload})
    offered = describe_result(result, "tuned.json").paste.values()
    assert (result.exported("megatron") in offered) == (mode == "training")
    assert result.exported("python") in offered


@pytest.mark.parametrize(
    ("changes", "dispatch", "combine"),
    [
        ({}, ["200.0", "40.0"], ["100.0", "20.0"]),
        ({"mode": "inference"}, ["100.0", "20.0"], ["50.0", "10.0"]),
        ({"fp8": True}, ["151.6", "30.3"], ["100.0", "20.0"]),
        ({"fp8": True, "mode": "inference"}, ["51.6", "10.3"], ["50.0", "10.0"]),
    ],
)
def test_bandwidth_counts_the_calls_that_a_time_covers(changes, dispatch, combine):
    rows = describe_result(full_result(workload=workload(**changes))).tables[0].rows
    assert (rows[0][-2:], rows[2][-2:]) == (dispatch, combine)


def test_a_kept_default_claims_no_gain():
    default = full_result().default
    text = summary(full_result(dispatch=default.dispatch, combine=default.combine))
    assert "25.0%" not in text


@pytest.mark.parametrize("backend", ["deepep-v1", "deepep-v2", "torch"])
def test_minimal_results(backend):
    text = summary(minimal_result(backend))
    assert "%" not in text and "None" not in text
    assert ("say nothing about DeepEP" in text) == (backend == "torch")
    assert ("QPs" in text) == (backend == "deepep-v2")
    assert ("deep_ep.Config" in text) == (backend == "deepep-v1")


def test_cpu_timings_are_labelled():
    assert all(label in summary(full_result(environment={"device": "cpu"})) for label in ("not a GPU's", "SIMULATED"))


def test_a_slow_rank_is_named():
    assert "Rank 11 on node1 is consistently slower" in summary(full_result(ranks=rank_times([0] * 11 + [500])))


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_text_from_files_stays_text(encoding):
    failure = {"op": "combine", "num_sms": 8, "status": "error", "cause": "[/bold]\x1b[2J"}
    result = full_result(notes=[HOSTILE + "é"], environment={"gpu": HOSTILE}, trials=[failure])
    file = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    print_report(describe_result(result), Console(file=file, width=200))
    text = file.buffer.getvalue().decode(encoding)
    assert text.count("[red]<script>alert(1)</script>\\x1b]0;title\\x07 $\\frac$ :smile: \\u202e") == 2
    assert "[/bold]\\x1b[2J" in text
    assert "\x1b" not in text
