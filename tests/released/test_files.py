"""Files stored by release 92e4835 still open, whole, and still do their job."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

from epautotune import load_result
from epautotune.cli.main import main
from tests.released import job
from tests.released.job import FILES
from tests.support.deep_ep_env import CallLog

BACKENDS = {"v1": "deepep-v1", "v2": "deepep-v2", "torch": "torch"}
RESULTS = [f"result-{name}.json" for name in BACKENDS]
ENTRIES = [str(next(FILES.glob(f"cache-{name}/entries/*")).relative_to(FILES)) for name in BACKENDS]
V1_KNOBS = ("num_sms", "nvl_chunk", "nvl_buffer", "rdma_chunk", "rdma_buffer")


def stored(pattern):
    (path,) = FILES.glob(pattern)
    return json.loads(path.read_text())


def assert_holds(new, old, where="", get=dict.get):
    """Every old value is in its place in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            member = new.get(key) if isinstance(new, dict) else get(new, key)
            assert_holds(member, value, f"{where}.{key}", get)
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(ours, theirs, f"{where}[{index}]", get)
    else:
        assert new == old, where


@pytest.fixture
def start(ranks, tmp_path):
    """Run `setup` on two ranks, with these parts of an old cache. Returns the result, the call log and the pids."""

    def run(name, parts, search=None, **deepep):
        cache = tmp_path / "old"
        for part in parts:  # copyfile gives a fresh modification time, so nothing has expired
            shutil.copytree(FILES / f"cache-{name}" / part, cache / part, copy_function=shutil.copyfile)
        log, config = CallLog(tmp_path), job.config(BACKENDS[name], search, cache_dir=str(cache), **deepep)
        texts, pids = zip(*ranks(2).run(job.start, config, log.env), strict=True)
        return json.loads(texts[0]), log, set(pids)

    return run


def trial_of(result, op, **knobs):
    (trial,) = [trial for trial in result["trials"] if trial.items() >= {"op": op, **knobs}.items()]
    return trial


@pytest.mark.parametrize("file", RESULTS + ENTRIES)
def test_every_stored_value_is_an_attribute_and_survives_saving(file, tmp_path):
    result = load_result(FILES / file)
    assert_holds(result, stored(file), get=getattr)
    result.save(tmp_path / "again.json")
    assert_holds(json.loads((tmp_path / "again.json").read_text()), stored(file))
    assert_holds(json.loads(result.to_json()), stored(file))
    assert load_result(tmp_path / "again.json").pair == result.pair


@pytest.mark.parametrize("name", BACKENDS)
def test_a_cache_entry_is_a_hit(start, name):
    result, log, pids = start(name, ["entries", "fatal"] if name == "v1" else ["entries"])
    assert_holds(result, stored(f"cache-{name}/entries/*") | {"source": "cache"})
    assert len(log.events("dispatch", "combine", rank=0)) <= 4  # one checked round, and no trial
    assert {event["pid"] for event in log.events()} == (set() if name == "torch" else pids)  # no child


@pytest.mark.parametrize("name", BACKENDS)
def test_a_result_named_in_the_config_is_used(start, name):
    result, log, _ = start(name, [], result=str(FILES / f"result-{name}.json"))
    assert_holds(result, stored(f"result-{name}.json") | {"source": "file"})
    assert not log.events("dispatch", "combine")


def test_a_fatal_candidate_is_not_tried_again(start):
    fatal = stored("cache-v1/fatal/*/*")
    knobs = {knob: fatal[knob] for knob in V1_KNOBS}
    result, log, _ = start("v1", ["fatal"], {"num_sms": [32], "combine_nvl_chunk": [8]}, isolate=False)
    trial = trial_of(result, fatal["op"], **knobs)
    assert (result["source"], trial["status"]) == ("tuned", fatal["status"]) and fatal["cause"] in trial["cause"]
    assert not log.events(fatal["op"], **knobs)
    assert log.events(fatal["op"], **knobs | {"nvl_chunk": 8})


def test_a_journal_resumes(start):
    (path,) = FILES.glob("cache-v1/journals/*")
    *_, interrupted = lines = [json.loads(line) for line in path.read_text().splitlines()]
    result, log, _ = start("v1", ["journals"], isolate=False)
    assert result["source"] == "tuned" and result["tuning"]["finished"]
    losers = 0
    for line in (line for line in lines if line.get("event") == "end"):
        op, *values = line["setting"]
        knobs = dict(zip(V1_KNOBS, values, strict=False))
        trial = trial_of(result, op, **knobs)
        assert trial["samples"] >= len(line["us"])
        if knobs["nvl_chunk"] <= 4:  # delayed when the journal was written, so no later phase needs it
            losers += 1
            assert min(line["us"]) <= trial["time_us"] <= max(line["us"])
            assert not log.events(op, **knobs)
    assert losers >= 2
    op, *values = interrupted["setting"]
    assert interrupted["event"] == "start" and log.events(op, **dict(zip(V1_KNOBS, values, strict=False)))


def test_a_recording_tunes(start):
    search = {"routing": str(FILES / "routing.npz"), "num_sms": [32], "dispatch_nvl_chunk": [8]}
    result, log, _ = start("v1", [], search | {"combine_nvl_chunk": [8]}, isolate=False)
    assert (result["source"], result["key"]["search.routing"]) == ("tuned", "recorded 300d02b2badf")
    with np.load(FILES / "routing.npz") as arrays:
        rows_by_call = [int((call < 4).any(axis=-1).sum()) for call in arrays["topk_idx"]]  # rank 0 has experts 0 to 3
    assert {call["rows"] for call in log.events("dispatch", rank=0, tokens=24)} & set(rows_by_call)


def report(file, tmp_path, capsys):
    """The terminal's text, and the page."""
    assert main(["report", str(FILES / file)]) == 0
    text = capsys.readouterr().out
    assert main(["report", str(FILES / file), "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page
    return text, page


@pytest.mark.parametrize("file", [*RESULTS[:2], ENTRIES[0]])
def test_report_shows_a_results_gain(file, tmp_path, capsys):
    gain = stored(file)["gain"]
    for shown in report(file, tmp_path, capsys):
        assert all(f"{gain[part]:.1%}" in shown for part in ("value", "low", "high"))


def test_report_shows_a_result_that_kept_the_default(tmp_path, capsys):
    assert all("kept" in shown for shown in report("result-torch.json", tmp_path, capsys))


def test_report_shows_a_benchmarks_times_at_every_token_count(tmp_path, capsys):
    points = stored("benchmark.json")["points"]
    times_us = [variant["transfer"]["time_us"] for point in points for variant in point["timings"].values()]
    assert len(times_us) == 6
    for shown in report("benchmark.json", tmp_path, capsys):
        assert all(f"{time_us / 1000:.1f} ms" in shown for time_us in times_us)


def test_export_gives_the_stored_winners(capsys):
    def export(name, form):
        assert main(["export", str(FILES / f"result-{name}.json"), "--to", form]) == 0
        return capsys.readouterr().out

    v1, v2, sglang = stored("result-v1.json"), stored("result-v2.json"), json.loads(export("v1", "sglang"))
    chunks = [f"num_max_{link}_chunked_{way}_tokens" for link in ("nvl", "rdma") for way in ("send", "recv")]
    pasted = {}
    with job.installation("deepep-v1", {}), mock.patch("deep_ep.Config", dict):
        exec(export("v1", "python"), pasted)
    for op in ("dispatch", "combine"):
        arguments = {name: v1[op][knob] for name, knob in zip(["num_sms", *chunks], V1_KNOBS, strict=True)}
        assert sglang[f"normal_{op}"] == pasted[f"{op}_config"] == arguments
    assert all(f"{knob}={value}" in export("v2", "python") for knob, value in v2["dispatch"].items())
