import json
import math
import subprocess
import sys
from statistics import stdev

import pytest

from epautotune.cli.main import main
from epautotune.search.replay import ReplayTimer
from epautotune.space.settings import Setting
from tests.support.deep_ep_env import ROOT


def write_sweep(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("num_sms,nvl_chunk,time_us\n" + "".join(f"{s},{n},{t}\n" for s, n, t in rows))
    return str(path)


@pytest.fixture
def sweep(tmp_path):
    by_sms = {16: 300, 24: 120, 32: 100}
    return write_sweep(tmp_path / "s.csv", [(s, n, t + 200 / n) for s, t in by_sms.items() for n in (2, 4, 8)])


def replay(capsys, *args):
    assert main(["replay", *args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_noise_model_and_cost():
    setting = Setting("dispatch", 24)
    timer = ReplayTimer({setting: 100}, seed=0)
    samples = timer.sample(setting, 0, 10_000) + timer.sample(setting, 0, 10_000)
    assert timer.calls == 20_001
    assert sum(250 < sample < 350 for sample in samples) == pytest.approx(400, rel=0.15)
    assert stdev(math.log(sample) for sample in samples if sample < 200) == pytest.approx(0.02, rel=0.03)


@pytest.mark.parametrize("strategy", ["grid", "adaptive"])
def test_json_has_each_runs_pick_and_calls(capsys, sweep, strategy):
    runs = replay(capsys, sweep, "--strategy", strategy, "--runs", "3")["runs"]
    assert [(run["num_sms"], run["nvl_chunk"], run["rdma_chunk"], run["regret"]) for run in runs] == [
        (32, 8, None, 0)
    ] * 3
    assert all(run["calls"] == 135 if strategy == "grid" else 18 < run["calls"] < 45 for run in runs)


def test_a_run_is_repeated_by_its_seed(capsys, tmp_path):
    flat = write_sweep(tmp_path / "flat.csv", [(24, chunk, 100) for chunk in range(1, 9)])
    runs = replay(capsys, flat, "--runs", "6", "--seed", "10")["runs"]
    assert len({run["nvl_chunk"] for run in runs}) > 1
    assert replay(capsys, flat, "--seed", "14")["runs"] == [runs[4]]


@pytest.mark.parametrize("flags", [["--max-sms", "24"], ["--sm-tolerance", "0.3"]])
def test_sm_rules_apply_when_asked(capsys, sweep, flags):
    assert replay(capsys, sweep, *flags)["runs"][0]["num_sms"] == 24


def test_a_cap_below_every_row_is_refused(sweep):
    assert main(["replay", sweep, "--max-sms", "8"]) == 2


def test_prints_the_pick_and_its_edges_without_heavy_imports(sweep):
    code = (
        "import sys, epautotune.cli.replay; assert 'numpy' not in sys.modules;"  # all that --help loads
        f"from epautotune.cli.main import main; main(['replay', {sweep!r}]);"
        "assert not {'pydantic', 'torch', 'rich'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "picked  num_sms=32 nvl_chunk=8 in 1 of 1 runs" in output
    assert "note    nvl_chunk = 8 is the largest value tried" in output


def test_benchmark_scores_recorded_and_composed_landscapes(tmp_path):
    write_sweep(tmp_path / "chunks/a.csv", [(24, chunk, 100 + 30 * abs(chunk - 5)) for chunk in range(1, 11)])
    write_sweep(tmp_path / "sms/b.csv", [(8, "", 900), (128, "", 100)])
    command = [sys.executable, "benchmarks/search.py", tmp_path, "--seeds", "1", "--rivals", "grid", "random"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    points, regret, calls, _, grid_calls, _, random_calls, *_ = lines[2].split()
    assert (points, regret, grid_calls) == ("10", "0.00%", "150")
    assert 0 <= int(random_calls) - int(calls) < 3
    assert [line.split()[0] for line in lines if " a x b, " in line] == ["500"] * 3
