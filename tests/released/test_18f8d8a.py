"""Files stored by release 18f8d8a still open, whole, and still do their job."""

import json
import shutil

import pytest

from epautotune import load_result
from epautotune.cli.main import main
from tests.released import job
from tests.released.test_files import V1_KNOBS, assert_holds, stored, trial_of
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog

FILES = job.FILES / "18f8d8a"
RESULT, ENTRY, BAN = (stored(f"18f8d8a/{name}") for name in ("result.json", "cache/entries/*", "cache/fatal/*/*"))
BANNED = {knob: BAN[knob] for knob in V1_KNOBS}


def copied(name, folder):
    """Copy a stored folder. Its files get a fresh modification time, so nothing has expired."""
    return shutil.copytree(FILES / name, folder / name, copy_function=shutil.copyfile)


@pytest.fixture
def start(ranks, tmp_path):
    """Start the job on these parts of its cache, and take some steps. Returns the result and the call log."""

    def run(parts, steps=0):
        for part in parts:
            copied(f"cache/{part}", tmp_path)
        log, config = CallLog(tmp_path), job.step_config(cache_dir=str(tmp_path / "cache"), isolate=False)
        (text, _), _ = ranks(2).run(job.train, config, log.env, steps)
        return json.loads(text), log

    return run


def printed(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_value_of_a_result_with_steps_is_an_attribute_and_survives_saving():
    result = load_result(FILES / "result.json")
    assert_holds(result, RESULT, get=getattr)
    assert_holds(json.loads(result.to_json()), RESULT)


def test_report_shows_the_steps(tmp_path, capsys):
    steps = RESULT["steps"]
    found = printed(capsys, "report", FILES / "result.json", "--html", tmp_path / "page.html")
    assert (found["step_gain"], found["step_s"]) == (steps["gain"]["value"], steps["step_s"])
    assert_holds(found["step_points"], steps["points"])
    assert f"{steps['gain']['value']:.1%}" in (tmp_path / "page.html").read_text()


def test_report_shows_a_benchmark(tmp_path, capsys):
    (point,) = stored("18f8d8a/benchmark.json")["points"]
    found = printed(capsys, "report", FILES / "benchmark.json", "--html", tmp_path / "page.html")
    assert found["time_us"] == point["timings"]["tuned"]["transfer"]["time_us"]
    assert found["gain"] == point["gains"]["default"]["transfer"]["value"]
    assert found["step_gain"] == RESULT["steps"]["gain"]["value"]


def test_cache_list_reads_every_file(tmp_path, capsys):
    listed = {item["kind"]: item for item in printed(capsys, "cache", "list", "--dir", copied("cache", tmp_path))}
    states = {kind: (item["state"], item["hidden"]) for kind, item in listed.items()}
    assert states == dict.fromkeys(["entry", "steps", "ban", "journal"], ("ok", 256))
    assert listed["entry"]["gain"] == ENTRY["gain"]["value"]
    assert (listed["steps"]["num_sms"], listed["steps"]["step_gain"]) == (32, RESULT["steps"]["gain"]["value"])
    assert (listed["ban"]["knobs"], listed["ban"]["cause"]) == (BANNED, BAN["cause"])


def test_a_start_hits_the_cache_and_trains(start):
    result, log = start(["entries", "steps", "fatal"], steps=3)
    assert result["source"] == "cache"
    assert_holds(result, {key: ENTRY[key] for key in ("trials", "finalists")})
    assert log.events("dispatch") and not log.events(BAN["op"], **BANNED)


def test_a_new_tune_honours_the_ban(start):
    result, log = start(["fatal"])
    assert (result["source"], trial_of(result, BAN["op"], **BANNED)["status"]) == ("tuned", BAN["status"])
    assert not log.events(BAN["op"], **BANNED)


def test_a_journal_resumes(start):
    (path,) = FILES.glob("cache/journals/*")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    *_, loser = (line for line in lines if line.get("us") and line["setting"][1]["nvl_chunk"] == 4)
    result, log = start(["journals"])
    assert result["source"] == "tuned" and result["tuning"]["finished"]
    assert min(loser["us"]) <= trial_of(result, "dispatch", **loser["setting"][1])["time_us"] <= max(loser["us"])
    assert not log.events("dispatch", **loser["setting"][1]) and not log.events(BAN["op"], **BANNED)


def test_train_resumes_with_the_losses_of_an_unbroken_run(tmp_path):
    folder, metrics = copied("checkpoint", tmp_path), tmp_path / "metrics.jsonl"
    epautotune("train", FILES / "train.toml", "--checkpoint", folder, "--metrics", metrics)
    resumed, unbroken = (
        {line["step"]: line["loss"] for line in map(json.loads, path.read_text().splitlines())}
        for path in (metrics, FILES / "unbroken.jsonl")
    )
    assert resumed == pytest.approx({step: unbroken[step] for step in (3, 4)}, rel=1e-5)


@pytest.mark.parametrize("path", sorted(job.FILES.glob("**/export-*.txt")), ids=lambda path: path.name)
def test_what_either_release_exported_is_read_back(path):
    name = path.stem.split("-")[1]
    (source,) = path.parent.glob("result.json" if name == "steps" else f"result-{name}.json")
    assert load_result(path).pair == load_result(source).pair
