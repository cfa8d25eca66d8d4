import json

import pytest

from epautotune.cli.main import main
from tests.released.job import FILES
from tests.reports.examples import HOSTILE, benchmark, full_result, knobs, minimal_result, rank_times, workload


@pytest.fixture
def report(tmp_path, capsys):
    def report(*records, flags=()):
        paths = [str(tmp_path / f"{index}.json") for index in range(len(records))]
        for record, path in zip(records, paths, strict=True):
            record.save(path)
        assert main(["report", *paths, *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return report


def test_json_of_a_result(report):
    found = report(full_result(ranks=rank_times([0] * 11 + [500])), flags=["--json"])
    expected = {"num_sms": 32, "time_us": 3000, "baseline_time_us": 4000, "gain": 0.25, "gain_confirmed": True}
    assert found.items() >= (expected | {"hidden": 2048, "gpu": "Example GPU", "combine": knobs(32, 2, 16)}).items()
    assert [slow["ranks"] for slow in found["stragglers"]] == [[11]]


def test_every_kind_of_file_has_the_same_keys(report):
    full, bare, timed = (report(one, flags=["--json"]) for one in (full_result(), minimal_result("torch"), benchmark()))
    assert list(full) == list(bare) == list(timed)
    assert (bare["gain"], timed["gain"], timed["time_us"], len(timed["points"])) == (None, 0.375, 2000, 2)


def test_two_results(report):
    machine = {"gpu": "Other GPU", "device": "cuda", "num_nodes": 2, "release": "1"}
    other = full_result(dispatch=knobs(32, 8, 12), time_us=2700, environment=machine)
    found = report(full_result(), other, flags=["--json"])
    assert (found["same_settings"], found["environment_differences"]) == (False, ["gpu"])
    assert found["time_change"] == pytest.approx(-0.1)
    lines = [" ".join(line.split()) for line in report(full_result(), other).splitlines()]
    assert "10.0% less" in lines[1]
    assert {"dispatch nvl_chunk 16 8 differs", "num_sms 32 32", "gpu Example GPU Other GPU"} <= set(lines)


def test_times_of_different_workloads_are_not_compared(report):
    both = full_result(), full_result(workload=workload(num_tokens=128), time_us=100)
    assert report(*both, flags=["--json"])["time_change"] is None
    assert report(*both, flags=["--json"])["workload_differences"] == ["num_tokens"]


@pytest.mark.parametrize("second", [full_result, benchmark, minimal_result])
def test_any_two_make_a_page(report, second, tmp_path):
    report(benchmark(result=full_result(notes=[HOSTILE])), second(), flags=["--html", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert "Comparison of A" in page and "<script" not in page
    assert ("<h2>A and B" in page) == (second is not minimal_result)


def test_the_page_overwrites_neither_file(tmp_path):
    full_result().save(second := tmp_path / "b.json")
    assert main(["report", str(FILES / "result-v1.json"), str(second), "--html", str(second)]) == 2
    assert second.read_text() == full_result().to_json()


def test_variables_that_differ_are_named(report):
    sets = {"NCCL_IB_TC": "96", "NCCL_ALGO": "Ring"}, {"NCCL_IB_TC": "41", "NCCL_ALGO": "Ring", "NVSHMEM_IB_SL": "1"}
    both = [full_result(environment={"variables": variables}) for variables in sets]
    found = report(*both, flags=["--json"])
    assert found["variable_differences"] == {"NCCL_IB_TC": ["96", "41"], "NVSHMEM_IB_SL": [None, "1"]}
    assert found["environment_differences"] == ["variables"]
    text = " ".join(report(*both).split())
    assert "NCCL_IB_TC 96 41 NVSHMEM_IB_SL unset 1" in text and "NCCL_ALGO" not in text
    assert "NCCL_ALGO=Ring" in report(both[0])


def test_variables_that_were_not_recorded_are_not_unset(report):
    both = minimal_result(), full_result(environment={"variables": {"NCCL_IB_TC": "96"}})
    assert report(*both, flags=["--json"])["variable_differences"] is None
    assert "not recorded in A" in report(*both) and "unset" not in report(*both)
