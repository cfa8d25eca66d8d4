"""A winner of the job's steps is timed on the result's own shape, and judged by its own recorded time."""

import json

import pytest

from epautotune.bench.runner import recorded_us
from epautotune.cli import bench
from epautotune.cli.main import main
from epautotune.config.load import load_config
from epautotune.results.format import Traffic, load_result
from epautotune.space.target import Workload
from tests.bench.test_withdrawal import WINNERS, Cached
from tests.reports.examples import benchmark, full_result, minimal_result, rank_times, step_result, workload
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog, double_env

MODEL = "[model]\ndim = 2048\nnum_experts = 64\ntop_k = 6\n"
STEPS = {"final": True, "step_s": 1.9, "baseline_step_s": 2, "gain": {"value": 0.05, "low": 0.04, "high": 0.06}}
SLOW_WINNER = [{"when": {"event": "dispatch", "num_sms": 32}, "ms": 100}]  # two calls a round


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Runs `bench` up to the start of its ranks. Returns their config and its baseline, or else the exit code."""

    def run(result, text=None, *flags):
        def on_ranks(args, body):
            config = load_config(args.config, args.overrides)
            return config, config.deepep.baseline and load_result(config.deepep.baseline).pair

        monkeypatch.setattr(bench, "on_ranks", on_ranks)
        monkeypatch.chdir(tmp_path)
        result.save("trial.json")
        (tmp_path / "job.toml").write_text(text or "")
        given = [] if "result" in (text or "") else ["--result", "trial.json"]
        return main(["bench", *["job.toml"] * (text is not None), *given, *flags])

    return run


@pytest.mark.parametrize("text", [None, "[deepep]\nautotune = true", '[deepep]\nresult = "trial.json"'])
@pytest.mark.parametrize("result", [step_result(), full_result(workload=workload(num_tokens=96, fp8=True))])
def test_the_shape_and_the_baseline_come_from_the_result(timed, text, result):
    config, baseline = timed(result, text)
    assert (config.model.dim, config.model.num_experts, config.model.top_k) == (2048, 64, 6)
    assert (config.deepep.num_tokens, config.deepep.fp8) == (result.workload.num_tokens, result.workload.fp8)
    assert (config.parallelism.expert_parallel_degree, config.deepep.backend) == (16, "deepep-v1")
    assert baseline == result.reference.pair


def test_a_configs_own_shape_stands_but_a_step_winner_gets_its_own_tokens(timed):
    config, baseline = timed(full_result(), MODEL)
    assert config.deepep.num_tokens is baseline is None
    config, baseline = timed(step_result(), MODEL.replace("2048", "1024") + "[deepep]\nnum_sms = 24")
    assert (config.model.dim, config.deepep.num_tokens, baseline) == (1024, 4096, None)
    assert timed(step_result(), None, "--set", "deepep.num_tokens=8")[0].deepep.num_tokens == 8


def test_no_shape_anywhere_is_refused(timed):
    assert timed(minimal_result()) == timed(step_result(), "[deepep]\nfp9 = 1") == main(["bench"]) == 2


@pytest.mark.parametrize(
    ("recorded", "least", "passes"),
    [(3600, 0.05, True), (3400, 0, True), (3000, 0.05, False), (3000, 0.25, True), (None, 0.05, False)],
)
def test_it_may_lose_to_the_baseline_but_not_to_its_own_record(recorded, least, passes):
    ranks = rank_times([0, 600], base_us=3000)
    found = benchmark({4096: (900, 400, 2000)}, result=step_result(), recorded_us=recorded, ranks=ranks)
    assert (not found.shortfall(least)) == passes


def test_the_record_holds_for_its_shape_and_allows_for_more_traffic():
    result, same = step_result(), Workload(**workload())
    less, more = (Traffic(nvl_bytes=50_000_000, rdma_bytes=count) for count in (10_000_000, 30_000_000))
    assert [recorded_us(result, same, traffic) for traffic in (less, more)] == [5000, 7500]
    assert recorded_us(result, Workload(**workload(top_k=2)), less) is recorded_us(full_result(), same, less) is None


@pytest.mark.parametrize(("time_us", "codes"), [(2e6, [0, 0]), (1e5, [1, 0])])
def test_slow_transfers_leave_the_cache_entry(ranks, tmp_path, time_us, codes):
    job = Cached(ranks(2), tmp_path)
    job.bench("--result", job.winners)
    result = json.loads((tmp_path / "bench.json").read_text())["result"]
    job.winners.write_text(json.dumps(result | {"steps": STEPS, "time_us": time_us}))
    assert job.bench("--result", job.winners, "--rounds", 5, "--fail-below", "5%", delays=SLOW_WINNER) == codes
    assert job.state() == (1, [])


@pytest.mark.slow
def test_the_command_needs_nothing_but_the_result(tmp_path):
    own = {op: knobs | {"num_sms": 24} for op, knobs in WINNERS.items()}
    shape = workload(hidden=256, num_experts=16, top_k=2, num_tokens=32, num_ranks=2)
    result = {"format": 1, "backend": "deepep-v1", **WINNERS, "baseline": own, "workload": shape}
    (tmp_path / "trial.json").write_text(json.dumps(result | {"steps": STEPS, "time_us": 2e6}))
    log = CallLog(tmp_path, delays=SLOW_WINNER)
    words = "bench --result trial.json --tokens 32 --rounds 5 --fail-below 5%"
    epautotune(*words.split(), cwd=tmp_path, env=double_env() | log.env)
    found = json.loads((tmp_path / "bench.json").read_text())
    assert found["points"][0]["gains"]["baseline"]["transfer"]["value"] < 0 and "estimate" not in found
    assert {call["num_sms"] for call in log.events("combine")} == {20, 24, 32}
