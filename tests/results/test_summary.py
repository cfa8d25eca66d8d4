import pytest

from epautotune.results.format import Steps
from epautotune.results.summary import summarize, values, verdict
from tests.reports.examples import full_result, minimal_result, step_result, untried_result

KEPT = full_result().default.model_dump(include={"dispatch", "combine"})


def with_steps(**fields):
    return untried_result().model_copy(update={"steps": Steps(**fields)})


CASES = [
    (full_result(), 0.25, None),
    (full_result(**KEPT), 0, None),
    (full_result(**KEPT, source="default"), None, None),
    (minimal_result(), None, None),
    (untried_result(), 0.25, None),
    (step_result(), None, 0.05),
    (step_result(0), 0, 0),
    (with_steps(step_s=2, baseline_step_s=2), 0.25, None),
    (with_steps(final=True), 0.25, None),
    (with_steps(final=True, stopped="no end of a step was seen"), 0.25, None),
]


@pytest.mark.parametrize(("result", "gain", "step_gain"), CASES)
def test_a_gain_is_0_where_a_comparison_kept_the_baseline_and_unknown_where_none_was_made(result, gain, step_gain):
    for found in (summarize(result), values(result)):
        assert (found.get("gain"), found.get("step_gain")) == (gain, step_gain)
    assert None not in values(result).values()


def test_the_sentence_has_the_figures_that_decided():
    assert all(figure in verdict(full_result()) for figure in ("25.0%", "22.0%", "28.0%", "20 SMs"))
    assert all(figure in verdict(step_result()) for figure in ("5.0%", "4.0%", "6.0%", "1.900 s", "2.000 s"))
    assert "%" not in verdict(full_result(**KEPT))
    assert "no end of a step was seen" in verdict(CASES[-1][0])


def test_only_a_running_job_blames_the_variable_that_switches_tuning_off(monkeypatch):
    monkeypatch.setenv("EPAUTOTUNE_DISABLE", "1")
    untuned = full_result(**KEPT, source="default")
    assert "EPAUTOTUNE_DISABLE" in verdict(untuned)
    assert "EPAUTOTUNE_DISABLE" not in summarize(untuned)["verdict"] + verdict(full_result())
