"""`epautotune compare` on real processes."""

import json
import signal
import subprocess
import sys
import time

import pytest

from epautotune.cli.main import main
from epautotune.cluster.processes import Stopwatch
from tests.compare.jobs import JOB, living, started
from tests.support.command import finish, start

LISTED = "--", sys.executable, str(JOB), "listed"
PLANTED = "--vary", "mode=a,b", "--vary", "SMS=16,32", "--json", *LISTED, "{mode}", "{launch}"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        assert main(["compare", *args]) == code
        assert living(tmp_path) == [] and not (tmp_path / "saved").exists()
        return capsys.readouterr().out

    return run


def saved(folder):
    return json.loads((folder / "compare.json").read_text())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_job_that_trains_for_ever_is_timed_without_its_warm_up(compare):
    (launch,) = json.loads(compare("--steps", "6", "--json", "--", sys.executable, str(JOB), "torch", "a"))["launches"]
    assert len(launch["steps_s"]) == 6 and 0.09 < min(launch["steps_s"]) < 0.15


def test_failures_are_recorded_and_the_rest_go_on(compare, tmp_path, monkeypatch):
    read = Stopwatch.read  # the default patience, on a faster clock while a launch hangs
    hangs = lambda: [one["argv"] for one in started(tmp_path)[-2:]] == [["hang"]] * 2  # noqa: E731
    monkeypatch.setattr(Stopwatch, "read", lambda self, limit_s: read(self, limit_s) * (60 if hangs() else 1))
    vary = "--vary", "mode=a,hang,crash,oom,short,b", "--vary", "SMS=32"
    found = json.loads(compare(*vary, "--json", *LISTED, "{mode}"))
    assert found == saved(tmp_path)
    assert found["winner"] == {"mode": "b", "SMS": "32"}
    assert found["step_gain"] == pytest.approx(1 - 0.05 / 0.13)
    failed = {one["values"]["mode"]: one for one in found["launches"] if "cause" in one}
    statuses = {"hang": "hung", "crash": "crashed", "oom": "out of memory", "short": "too short"}
    assert {mode: one["status"] for mode, one in failed.items()} == statuses
    assert "ValueError: no such transport" in failed["crash"]["cause"]
    assert "Traceback" in (tmp_path / failed["crash"]["log"]).read_text()


@pytest.mark.parametrize(
    ("command", "status"),
    [((*LISTED, "crash"), "crashed"), (("--timeout", "1", *LISTED, "hang"), "hung"), (("no-such-program",), "crashed")],
)
def test_a_baseline_that_fails_stops_the_comparison(compare, tmp_path, command, status):
    compare("--vary", "SMS=16,32", *command, code=1)
    assert [one["status"] for one in saved(tmp_path)["launches"]] == [status]
    assert "winner" not in saved(tmp_path)


def test_without_a_gain_the_baseline_wins_and_an_earlier_comparison_is_kept(compare, tmp_path):
    (tmp_path / "compare.json").touch()
    compare(*LISTED, "a")
    earlier = saved(tmp_path)
    found = json.loads(compare("--vary", "X=1,2", "--json", *LISTED, "a"))
    assert (found["winner"], found["step_gain"]) == ({"X": "1"}, 0)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("compare-launches/*.json")] == [earlier]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_comparison_leaves_no_process_and_resumes(compare, tmp_path, number):
    (tmp_path / "hang-3").touch()
    process = start("compare", *PLANTED, cwd=tmp_path)
    wait_for(lambda: len(started(tmp_path)) == 6)
    assert main(["compare", *PLANTED]) == 2  # the file is in use
    process.send_signal(number)
    finish(process, -number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:
        wait_for(lambda: not living(tmp_path))
    assert living(tmp_path) == []
    assert main(["report", "compare.json"]) == 0
    compare(*PLANTED)
    found = saved(tmp_path)
    assert (found["winner"], found["step_gain"]) == ({"mode": "b", "SMS": "32"}, pytest.approx(0.5))
    assert [one["number"] for one in found["launches"]][:4] == [1, 2, 4, 5]
    assert [one["argv"] for one in started(tmp_path)[:8:2]] == [["a", "1"], ["a", "2"], ["b", "3"], ["b", "4"]]


def test_values_stay_text_in_the_launch_the_printed_command_and_the_page(compare, tmp_path, capsys):
    text = "<script>$(touch run) 'x' {SMS}, é\n\\n"
    vary = "--vary", "SMS=" + text.replace(",", "\\,"), "--vary", "flag="
    padding = ["--padding"] * 300
    printed = compare(*vary, *LISTED, "x{SMS}", "{flag}", "", '{"a": ${SMS}}', *padding)
    expected = {"argv": [f"x{text}", "", '{"a": ${SMS}}', *padding], "sms": text}
    assert expected.items() <= started(tmp_path)[0].items()

    (tmp_path / "show").write_text("import json, os, sys; print(json.dumps([sys.argv[2:], os.environ['SMS']]))")
    line = printed.rpartition(":\n")[2].replace(str(JOB), "show")
    assert json.loads(subprocess.check_output(["bash", "-c", line])) == [*expected.values()]
    assert not (tmp_path / "run").exists()

    assert main(["report", "compare.json", "--html", "page.html"]) == 0
    assert capsys.readouterr().out == printed
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page and "&lt;script&gt;" in page and "<script" not in page
    assert main(["report", "compare.json", "compare.json"]) == 2


@pytest.mark.parametrize(
    "args",
    [
        ["--vary", "a=1,2"],
        ["--vary", "a", "--", "true"],
        ["--vary", "a-b=1", "--", "true"],
        ["--vary", "launch=1,2", "--", "true"],
        ["--vary", "a=1,1", "--", "true"],
        ["--vary", "a=1", "--vary", "a=2", "--", "true"],
        ["--vary", "backend=1,2", "--", "true", "{bakend}"],
        [*(f"--vary=v{index}=0,1" for index in range(60)), "--", "true"],
        ["--steps", "1", "--", "true"],
        ["-o", "notes.txt", "--", "true"],
        ["-o", "/dev/null", "--", "true"],
    ],
)
def test_bad_input_is_refused_before_any_launch(compare, tmp_path, args):
    (tmp_path / "notes.txt").write_text("mine")
    compare(*args, code=2)
    assert not list(tmp_path.rglob("log")) and (tmp_path / "notes.txt").read_text() == "mine"
