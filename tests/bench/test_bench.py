import argparse
import json
import os

import pytest
import torch
import torch.distributed as dist

from epautotune import hook
from epautotune.cli import bench as command
from epautotune.cli.main import main, parse
from epautotune.cluster.launch import Job
from epautotune.config.load import load_config
from epautotune.doctor.round_trip import round_trip_findings
from epautotune.errors import RunError
from epautotune.reports.benchmark import describe_benchmark
from epautotune.results.benchmark import CALLS, Benchmark
from tests.bench.configs import write_config
from tests.double.fresh import fresh_deep_ep
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog, double_env
from tests.test_hook import start_and_step
from tests.tuning import planted

V1_WINNER = {"num_sms": 8, "nvl_chunk": 8, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}


def this_job():
    return Job(dist.get_rank(), dist.get_world_size(), dist.get_rank(), torch.device("cpu"))


def run_bench(argv, release, env):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    args = parser.parse_args(argv)
    with fresh_deep_ep(release, env):
        try:
            return command.bench_on_rank(args, load_config(args.config, args.overrides), this_job())
        except RunError as error:
            return str(error)
        finally:
            hook.shutdown()


def run_round_trip(path, env):
    with fresh_deep_ep("1", env):
        try:
            return [(one.level, one.text) for one in round_trip_findings(load_config(path), this_job())]
        finally:
            hook.shutdown()


@pytest.fixture
def bench(ranks, tmp_path):
    """Benchmarks given winners on 2 ranks. Returns the benchmark, or else the ranks' errors, and the call log."""

    def run(*options, backend="deepep-v1", release="1", winner=V1_WINNER, **scenario):
        log, result, output = CallLog(tmp_path, **scenario), tmp_path / "winners.json", tmp_path / "bench.json"
        result.write_text(json.dumps({"format": 1, "backend": backend, "dispatch": winner, "combine": winner}))
        argv = [write_config(tmp_path, backend), "--result", result, "-o", output, *options]
        outcomes = ranks(2).run(run_bench, list(map(str, argv)), release, log.env)
        assert not log.events("violation")
        return Benchmark.model_validate_json(output.read_text()) if outcomes == [0, 0] else outcomes, log

    return run


@pytest.mark.slow
def test_every_variant_is_timed_at_every_token_count(bench):
    benchmark, log = bench("--rounds", 2)
    assert [point.num_tokens for point in benchmark.points] == [4, 8, 16, 32, 64, 128]
    for point in benchmark.points:
        assert list(point.timings) == ["tuned", "baseline", "default", "all-to-all"]
        assert all(set(timings) == {*CALLS, "transfer", "layer"} for timings in point.timings.values())
        rows = [event["rows"] for event in log.events("dispatch", tokens=point.num_tokens, cached=False)]
        assert point.traffic.nvl_bytes == pytest.approx(sum(rows) / len(rows) * 256 * 2)
    assert len(log.events("buffer")) == 2
    # Each variant makes two fresh dispatches a round, bare and in the layer, and they take turns.
    order = [event["num_sms"] for event in log.events("dispatch", rank=0, tokens=64, cached=False)][::2]
    assert sorted(order) == [8, 8, 8, 20, 20, 20] != order
    assert benchmark.result.default.dispatch.num_sms == 20
    assert benchmark.result.workload.num_ranks == 2


def test_planted_delays_land_on_the_right_call_variant_and_rank(bench):
    delays = [
        {"when": {"event": "dispatch", "cached": True, "num_sms": 20}, "ms": 200},
        {"when": {"event": "combine", "with_topk": True, "rank": 1}, "tail_ms": 100},
    ]
    benchmark, _ = bench("--tokens", 64, "--no-layer", "--rounds", 6, delays=delays)
    point = benchmark.main_point
    slow = {
        variant: [call for call in CALLS if timings[call].time_us > 100_000]
        for variant, timings in point.timings.items()
    }
    assert slow == {
        "tuned": ["dispatch backward"],
        "baseline": ["combine backward", "dispatch backward"],
        "default": ["combine backward", "dispatch backward"],
        "all-to-all": [],
    }
    report = describe_benchmark(benchmark)
    assert point.gain("default").low > 0 > point.gain("all-to-all").high
    assert all(any(named in line.lower() for line in report.warnings) for named in ("rank 1", "all-to-all"))


def test_gains_are_over_the_configs_baseline(bench):
    delays = [{"when": {"event": "dispatch", "cached": True, "num_sms": 32}, "ms": 100}]
    options = "--tokens", 64, "--no-layer", "--set", "deepep.num_sms=32", "--fail-below", "5%"
    benchmark, log = bench(*options, "--set", "training.global_batch_size=32", delays=delays)
    assert {call["num_sms"] for call in log.events("combine")} == {8, 20, 32}
    assert benchmark.result.baseline.pair.num_sms == 32
    assert benchmark.gain == benchmark.main_point.gain("baseline") != benchmark.main_point.gain("default")
    assert "baseline" in describe_benchmark(benchmark).verdict
    assert (benchmark.estimate.micro_steps, benchmark.estimate.data_parallel_ranks) == (16, 2)


def test_a_gain_below_the_limit_fails_after_the_file_is_written(bench, tmp_path):
    options = "--tokens", 64, "--no-layer", "--rounds", 1, "--fail-below", "0.01"
    assert bench(*options, backend="torch", winner={"num_sms": 2})[0] == [1, 0]
    assert Benchmark.model_validate_json((tmp_path / "bench.json").read_text()).gain.value == 0


@pytest.mark.parametrize(
    ("text", "share"), [("0.05", 0.05), ("5%", 0.05), (" 0.5 % ", 0.005), ("-2%", -0.02), ("0", 0)]
)
def test_a_gain_is_a_share_or_a_percentage(text, share):
    assert parse(["bench", "job.toml", f"--fail-below={text}"]).fail_below == pytest.approx(share)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [("5", "5% or 0.05"), ("1", "1% or 0.01"), *((bad, "0.05 or 5%") for bad in ("nan", "0,05", "100%"))],
)
def test_an_unclear_gain_is_refused(text, remedy, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "job.toml", "--fail-below", text])
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("release", ["2.1", "2.5"])
def test_v2_has_room_for_twice_the_tokens(bench, release):
    options = "--tokens", 128, "--rounds", 2
    benchmark, log = bench(*options, backend="deepep-v2", release=release, winner={"num_sms": 6, "num_qps": 0})
    assert log.events("combine", tokens=128, num_sms=6)
    assert log.events("combine", tokens=128, num_sms=benchmark.result.default.combine.num_sms)


def test_inference_with_fp8_times_the_forward_calls_only(bench):
    options = "--tokens", 64, "--rounds", 2, "--set", "deepep.mode=inference", "--set", "deepep.fp8=true"
    benchmark, log = bench(*options)
    assert set(benchmark.main_point.timings["tuned"]) == {"dispatch", "combine", "transfer", "layer"}
    assert {(event["fp8"], event["cached"]) for event in log.events("dispatch")} == {(True, False)}


def test_variants_that_are_the_same_cannot_beat_each_other(bench):
    benchmark, _ = bench("--tokens", 64, "--no-layer", backend="torch", winner={"num_sms": 2})
    timings = benchmark.main_point.timings
    assert timings["tuned"] == timings["default"] == timings["all-to-all"]
    assert benchmark.gain.value == 0 and not benchmark.refutes_winners


def test_wrong_output_fails_every_rank(bench, tmp_path):
    faults = [{"when": {"event": "combine", "rank": 1, "num_sms": 8}, "kind": "corrupt"}]
    errors, _ = bench("--tokens", 64, "--no-layer", "--rounds", 1, faults=faults)
    assert all("rank 1" in error and "combine num_sms=8" in error for error in errors)
    assert not (tmp_path / "bench.json").exists()


@pytest.mark.parametrize(
    ("faults", "level", "text"),
    [
        ([], "ok", "deepep-v1"),
        ([{"when": {"event": "dispatch", "rank": 1}, "kind": "corrupt"}], "error", "rank 1"),
    ],
)
def test_doctors_round_trip(ranks, tmp_path, faults, level, text):
    log = CallLog(tmp_path, faults=faults)
    (first, *_), others = ranks(2).run(run_round_trip, str(write_config(tmp_path)), log.env)
    assert first[0] == level and text in first[1]
    assert others == []


@pytest.mark.slow
def test_doctor_checks_the_cached_winners_in_children_and_changes_no_file(ranks, tmp_path):
    config = planted.config_file(tmp_path, cache_dir=str(tmp_path / "cache"))
    ranks(2).run(start_and_step, str(config), planted.slow_elsewhere(tmp_path).env)
    stored = {path: path.read_bytes() for path in (tmp_path / "cache").rglob("*.json*")}
    log = CallLog(tmp_path)
    ((level, text), *_), _ = ranks(2).run(run_round_trip, str(config), log.env)
    assert level == "ok" and "the cached winners" in text
    calls = log.events("dispatch", "combine")
    assert {(call["event"], (call["num_sms"], call["nvl_chunk"])) for call in calls} == set(planted.WINNERS.items())
    assert {call["ppid"] for call in calls} == set(ranks(2).run(os.getpid))
    assert {path: path.read_bytes() for path in (tmp_path / "cache").rglob("*.json*")} == stored


@pytest.mark.parametrize("option", ["-o", "--html"])
def test_an_output_may_not_replace_the_result(tmp_path, option):
    result = str(tmp_path / "tuned.json")
    assert main(["bench", str(write_config(tmp_path)), "--result", result, option, result]) == 2


@pytest.mark.parametrize("tokens", ["0", "8,,16", "4k", "99999999999"])
def test_bad_token_counts_are_refused(tokens, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "job.toml", "--tokens", tokens])
    assert "argument --tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_rank_ends_the_command(tmp_path):
    log = CallLog(tmp_path, faults=[{"when": {"event": "combine", "rank": 1, "tokens": 8}, "kind": "kill"}])
    done = epautotune("bench", write_config(tmp_path), "--nproc", 2, cwd=tmp_path, env=double_env() | log.env, code=1)
    assert "benchmark 2 of 6" in done.stderr
    assert "Traceback" not in done.stderr
