import json
import random

import pytest

from epautotune.cli.main import main
from epautotune.search.replay import StepRun, score
from epautotune.sweeps.sweep import read_curve, read_trace
from tests.support.command import finish, start_python
from tests.support.deep_ep_env import ROOT

CURVE = {12: 900, 24: 1000, 32: 850, 48: 1100}


def write(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text(header + "\n" + "".join(f"{first},{second}\n" for first, second in rows))
    return str(path)


@pytest.fixture
def command(tmp_path):
    rng = random.Random(0)
    times_s = [rng.gauss(2 + step / 500, 0.01) for step in range(110)]
    trace = write(tmp_path / "traces/t.csv", "step,step_s", enumerate(times_s))
    return ["replay", write(tmp_path / "curves/c.csv", "num_sms,time_us", CURVE.items()), "--step-times", trace]


def replay(capsys, command, *args):
    assert main([*command, "--baseline-sms", "24", *args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_run_has_its_pick_schedule_and_interval(capsys, command):
    runs = replay(capsys, command, "--runs", "3", "--seed", "4")["runs"]
    assert [run["seed"] for run in runs] == [4, 5, 6]
    for run in runs:
        assert (run["num_sms"], run["regret"]) == (32, 0)
        assert set(run["schedule"]) == set(CURVE)
        assert run["low"] < run["gain"] < run["high"]
        assert run["gain"] == pytest.approx(0.15, abs=0.01)
    assert replay(capsys, command, "--seed", "6")["runs"] == runs[2:]
    assert len({(run["gain"], run["low"]) for run in runs}) > 1


def test_the_cap_spares_the_baseline(capsys, command):
    (run,) = replay(capsys, command, "--max-sms", "16")["runs"]
    assert (run["num_sms"], set(run["schedule"])) == (12, {12, 24})


def test_prints_the_pick(capsys, command):
    assert main([*command, "--baseline-sms", "24"]) == 0
    assert "picked  32 SMs in 1 of 1 runs, gain 15.00%" in capsys.readouterr().out


def test_scores_follow_their_definitions():
    curve = {12: 80, 24: 100, 48: 120}
    runs = [StepRun(12, [24, 12], 0.2, 0.1, 0.3), StepRun(48, [24, 48, 48, 12], 0.2, 0.1, 0.3)]
    assert score([(curve, run) for run in runs], 24) == pytest.approx((0.25, 3, 4, 0.75, 0.5, 0.5))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "go together"),
        ("--baseline-sms 20", "Choose one of 12, 24, 32, 48"),
        ("--baseline-sms 24 --seed 105", "t.csv: too short: it has 110 steps"),
        ("--baseline-sms 24 --seed -1", "0 or more"),
        ("--baseline-sms 24 --max-sms 8", "needs 2 to 32 SM counts, not 1"),
        ("--baseline-sms 24 --noise 0.1", "--noise has no meaning"),
    ],
)
def test_bad_arguments_get_the_cause(caplog, command, args, message):
    assert main([*command, *args.split()]) == 2
    assert message in caplog.text


@pytest.mark.parametrize(
    ("position", "text", "message"),
    [
        (1, "num_sms,time_us\n24,10\n24,11\n", "line 3 has another time for 24 SMs"),
        (1, "num_sms,nvl_gbps\n24,10\n", "no header with num_sms and time_us"),
        (1, "num_sms,time_us\n24,10\n#DIV/0!,11\n", "line 3: num_sms '#div/0!' is not a count"),
        (3, "steps,time\n1,10\n", "no header with step and step_s"),
        (3, "step,step_s\n", "no row has a step_s"),
        (3, "step,step_s\n1,2\n2,-2\n", "line 3: step_s '-2' is not a number above 0"),
        (3, "step,step_s\n1,2\n,2\n", "line 3: step is blank"),
    ],
)
def test_bad_files_get_the_cause(caplog, tmp_path, command, position, text, message):
    (tmp_path / "bad.csv").write_text(text)
    command[position] = str(tmp_path / "bad.csv")
    assert main([*command, "--baseline-sms", "24"]) == 2
    assert message in caplog.text


def test_reads_files_as_spreadsheets_save_them(tmp_path):
    path = tmp_path / "saved.csv"
    path.write_text("My run\r\n\r\nLoss;Step (s);Step\r\n9;12,5 s;0\r\n8;;5\r\n7;1.011,25;10\r\n;;\r\n", "utf-16")
    assert read_trace(path) == [12.5, 1011.25]
    path.write_text('Time (µs),Num SMs\n"1,020,000",32\n990000,16\n', "utf-8-sig")
    assert list(read_curve(path).items()) == [(16, 990_000), (32, 1_020_000)]


def test_benchmark_scores_recorded_and_made_up_steps(command, tmp_path):
    def rows(*args):
        process = start_python("benchmarks/steps.py", *args, "--runs", 1, "--ahead", 3, cwd=ROOT)
        return [(line[:34].strip(), line[34:].split()) for line in finish(process).stdout.splitlines()]

    recorded = dict(rows(tmp_path))
    assert recorded["blocks"][:2] == ["0.00%", "97.0"]
    assert recorded["ours, times read 3 steps late"][0] == "0.00%"
    assert [name for name, _ in rows()].count("trace hump of 25%") == 2
