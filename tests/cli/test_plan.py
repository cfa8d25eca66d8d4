import json
import subprocess
import sys

import numpy as np
import pytest

from epautotune.cli.main import main
from epautotune.measure.routing import Recording
from tests.reports.examples import full_result
from tests.support.deep_ep_env import ROOT

CONFIGS = ROOT / "configs"
B200 = CONFIGS / "b200_1node.toml"


@pytest.fixture
def plan(capsys):
    def plan(*args, config=B200):
        assert main(["plan", str(config), "--json", *map(str, args)]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("b200_1node", (7168, 256, 8, 4096, 8)),
        ("b200_2nodes", (7168, 256, 8, 4096, 16)),
        ("cpu_demo", (256, 8, 2, 256, 2)),
        ("deepseek_v3_16b", (2048, 64, 6, 16384, 8)),
        ("deepseek_v3_671b", (7168, 256, 8, 4096, 64)),
        ("gpt_oss_20b", (2880, 32, 4, 4096, 8)),
        ("qwen3_30b_a3b", (2048, 128, 8, 8192, 8)),
        ("starter", (2048, 64, 6, 4096, 8)),
    ],
)
def test_every_shipped_config_has_a_plan(plan, name, workload):
    found = plan(config=CONFIGS / f"{name}.toml")
    assert (
        tuple(found["workload"][k] for k in ("hidden", "num_experts", "top_k", "num_tokens", "num_ranks")) == workload
    )
    assert (found["backend"], found["release"]) == (("torch", None) if name == "cpu_demo" else ("deepep-v1", "1"))
    assert found["gpu"] == {"name": "B200", "num_sms": 148}
    assert all(found["default"][op] in found["candidates"][op] for op in ("dispatch", "combine"))


EVERY_SM_COUNT = f"deepep.search.num_sms={list(range(2, 161, 2))}"
FEW_CHUNKS = ["--set=deepep.search.dispatch_nvl_chunk=8", "--set=deepep.search.combine_nvl_chunk=2"]


# One node: the GPU's SMs, or in v1.2.1 the 2 GiB that its offsets reach. Several: the set-up kernel's shared memory,
# and from 144 ranks on the 2 GiB of NVL buffer.
@pytest.mark.parametrize(
    ("ranks", "release", "built_in", "legal"),
    [
        (8, "1", 128, 148),
        (8, "1.2.1", 128, 144),
        *((ranks, "1", 56, 56) for ranks in (16, 24, 32, 48, 64, 96, 128)),
        (128, "1.2.1", 56, 56),
        (144, "1", 40, 44),
        (160, "1", 40, 44),
    ],
)
def test_the_largest_sm_count_that_survives_on_a_b200(plan, ranks, release, built_in, legal):
    machine = ["--ranks", ranks, "--release", release, "--set", f"model.num_experts={4 * ranks}"]
    for extra, largest in (([], built_in), (["--set", EVERY_SM_COUNT, *FEW_CHUNKS], legal)):
        found = plan(*machine, *extra)
        assert [max(knobs["num_sms"] for knobs in group) for group in found["candidates"].values()] == [largest] * 2
        assert found["buffer"]["num_qps"] >= largest


def test_json_accounts_for_every_point_and_sizes_the_buffer(plan):
    lists = ["num_sms=24,64", "dispatch_nvl_chunk=8", "dispatch_rdma_chunk=24", "combine_nvl_chunk=4"]
    overrides = [f"--set=deepep.search.{text}" for text in (*lists, "combine_rdma_chunk=8,12")]
    found = plan("--ranks", 16, "--set", "deepep.nvl_buffer_size=512", *overrides)
    assert found["num_candidates"] == {"dispatch": 2, "combine": 2}  # one point each, and the default
    assert sorted((entry["op"], entry["count"]) for entry in found["excluded"]) == [
        ("combine", 1),
        ("combine", 2),
        ("dispatch", 1),
    ]
    assert found["buffer"] == {"nvl_bytes": 805_702_272, "rdma_bytes": 113_415_552, "num_qps": 24}


def test_the_text_says_what_was_assumed_excluded_and_allocated(plan, capsys):
    assert main(["plan", str(CONFIGS / "b200_2nodes.toml")]) == 0
    text = capsys.readouterr().out
    found = plan(config=CONFIGS / "b200_2nodes.toml")
    reasons = [entry["reason"] for entry in found["excluded"]]
    assert found["assumed"] and reasons and found["buffer"]["nvl_bytes"] == 1_057_486_976
    assert all(part in " ".join(text.split()) for part in (*found["assumed"], *reasons, "1,057,486,976"))


@pytest.mark.parametrize(
    ("flags", "backend", "release", "nodes", "sms"),
    [
        ("--gpu h100", "deepep-v1", "1", 1, 132),
        ("--gpu H20 --release 2.1", "deepep-v1", "2.1", 1, 78),
        ("--gpu Z1 --sms 60 --release 2.5", "deepep-v2", "2.5", 1, 60),
        ("--backend deepep-v2 --ranks 16 --ranks-per-node 4", "deepep-v2", "2.1", 4, 148),
        ("--backend deepep-v2 --ranks 64 --ranks-per-node 72", "deepep-v2", "2.1", 1, 148),
        ("--gpu GB200 --ranks 4", "deepep-v1", "1", 1, 152),
        ("--gpu GB300 --ranks 64 --backend hybrid-ep", "hybrid-ep", "hybrid", 1, 152),
        ("--gpu GB200 --ranks 128 --backend deepep-v2", "deepep-v2", "2.1", 2, 152),
        ("--gpu A100 --ranks 16 --backend torch", "torch", None, 2, 108),
        ("--backend torch", "torch", None, 1, 148),
        ("--backend auto --ranks 1", "torch", None, 1, 148),
    ],
)
def test_flags_state_the_machine(plan, capsys, flags, backend, release, nodes, sms):
    found = plan(*flags.split())
    assert (found["backend"], found["release"]) == (backend, release)
    assert (found["num_nodes"], found["gpu"]["num_sms"]) == (nodes, sms)
    assert main(["plan", str(B200), *flags.split()]) == 0
    assert backend in capsys.readouterr().out.splitlines()[0]


def test_nothing_stated_is_called_assumed(plan):
    assert plan("--gpu", "B200", "--sms", 148, "--release", 1, "--ranks-per-node", 8)["assumed"] == []
    assert "(--ranks)" in str(plan("--set", "parallelism.expert_parallel_degree=")["assumed"])


def test_sizes_under_another_programs_names_are_called_defaults(plan, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("model: {dim: 2048, num_experts: 64, top_k: 6}\nmesh: {ep_size: 64}\ndata: {seq_len: 8192}")
    ranks, tokens, *_, advice = plan(config=config)["assumed"]
    assert "--ranks" in ranks and "4096" in tokens
    assert "seq_len" in advice and "expert_parallel_degree" in advice


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--set model.dim=8192", "--backend torch"),
        ("--ranks 12 --set model.num_experts=24", "12"),
        ("--ranks 16 --ranks-per-node 4", "--ranks-per-node 4"),
        ("--ranks 8 --ranks-per-node 4 --release 1.2.1", "--ranks-per-node 4"),
        ("--ranks 16 --ranks-per-node 6 --backend deepep-v2", "--ranks-per-node"),
        ("--backend deepep-v2 --release 1", "deepep-v2"),
        ("--backend deepep-v1 --release 2.5", "deepep-v1"),
        ("--gpu Z1", "--sms"),
        ("--gpu A100 --ranks 16", "A100"),
        ("--gpu a800 --sms 108 --backend deepep-v2", "SM90"),
        ("--gpu a100-pcie-40gb", "PCIE"),
        ("--gpu GB200 --ranks 16", "GB200"),
        ("--set deepep.autotune=false --set deepep.num_sms=21", "num_sms"),
    ],
)
def test_what_cannot_run_exits_with_2(monkeypatch, capsys, flags, named):
    errors = []
    monkeypatch.setattr("epautotune.log.logger.error", lambda _, error: errors.append(str(error)))
    assert main(["plan", str(B200), *flags.split()]) == 2
    assert named in errors[0]
    assert not capsys.readouterr().out


def test_a_large_grid_is_summarised(capsys):
    sizes = {"num_sms": 50, "dispatch_nvl_chunk": 50, "dispatch_rdma_chunk": 40}
    overrides = [f"--set=deepep.search.{key}={list(range(1, size + 1))}" for key, size in sizes.items()]
    assert main(["plan", str(B200), "--ranks", "160", "--set", "model.num_experts=320", *overrides]) == 0
    assert 10 < len(capsys.readouterr().out.splitlines()) < 60


def test_plan_imports_nothing_heavy():
    code = (
        "import sys; from epautotune.cli.main import main; code = main(['plan', sys.argv[1]]);"
        "sys.exit(code or sorted({'torch', 'numpy', 'rich', 'yaml'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code, B200], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("deepep.result={}/missing.json", "missing.json"),
        ("deepep.baseline={}/missing.json", "missing.json"),
        ("deepep.result={}/other.json", "other.json"),
        ("deepep.baseline={}/other.json", "other.json"),
        ("deepep.num_sms=200", "200"),
        ("deepep.search.routing={}/missing.npz", "missing.npz"),
        ("deepep.search.routing={}/other.npz", "other.npz"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_job_that_would_fail_exits_2(override, cause, flags, tmp_path, capsys, caplog):
    full_result().save(tmp_path / "other.json")
    Recording(np.zeros((1, 1, 1, 1), np.int32), 4).save(tmp_path / "other.npz")
    assert main(["plan", str(B200), "--set", override.format(tmp_path), *flags]) == 2
    printed = capsys.readouterr()
    assert cause in caplog.text + printed.err and not printed.out


def test_files_that_the_start_does_not_read_do_not_fail_the_plan(plan, monkeypatch):
    assert "autotune" in plan("--set=deepep.autotune=false", "--set=deepep.search.routing=later.npz")["start_up"]
    monkeypatch.setenv("EPAUTOTUNE_DISABLE", "1")
    assert "EPAUTOTUNE_DISABLE" in plan("--set=deepep.result=missing.json")["start_up"]


def test_the_baseline_is_shown_where_it_is_not_the_default(plan, capsys):
    assert plan()["baseline"] is None and plan("--set=deepep.num_sms=20")["baseline"] is None
    found = plan("--set=deepep.num_sms=32")
    assert [found[side]["combine"]["num_sms"] for side in ("baseline", "default")] == [32, 20]
    assert main(["plan", str(B200), "--set=deepep.num_sms=32"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Baseline")]
    assert "32" in line


def test_v2_shows_the_bytes_for_the_most_tokens_that_a_call_may_carry(plan, capsys, tmp_path):
    config = tmp_path / "v2.toml"
    config.write_text(
        "[model]\ndim = 7168\nnum_experts = 256\ntop_k = 8\n[training]\nlocal_batch_size = 4\nseq_len = 4096\n"
        '[deepep]\nbackend = "deepep-v2"\nnum_tokens = 128\n[deepep.search]\nmax_buffer_mb = 100\n'
    )
    found = plan("--ranks", 16, config=config)
    assert (found["buffer_bytes"], found["token_capacity"], found["num_allocated_qps"]) == (4_756_340_736, 16384, 0)
    assert found["buffer"] is None
    assert [entry["values"] for entry in found["excluded"]] == [{"num_sms": [4], "num_qps": [65]}] * 2  # as automatic
    assert main(["plan", str(config), "--ranks", "16", "--set", "deepep.search.num_qps=[0, 200]"]) == 0
    text = capsys.readouterr().out
    assert all(figure in text.partition("Buffer")[2] for figure in ("4,756,340,736", "16384", "200"))


def test_v2_accepts_a_result_with_more_queue_pairs_than_deepep_allocates(plan, tmp_path):
    path, knobs = tmp_path / "result.json", {"num_sms": 16, "num_qps": 200}
    path.write_text(json.dumps({"format": 1, "backend": "deepep-v2", "dispatch": knobs, "combine": knobs}))
    assert str(path) in plan("--backend", "deepep-v2", "--set", f"deepep.result={path}")["start_up"]


def test_it_says_what_follows_in_steps_only_if_something_does(plan):
    steps = plan("--set=deepep.search.objective=step", "--set=deepep.search.max_steps=40", "--set=deepep.num_sms=24")
    assert "40 steps" in steps["steps"] and "24 SMs" in steps["steps"]
    for unguarded in ("deepep.mode=inference", "deepep.search.max_sms=16"):
        assert plan("--set=deepep.search.objective=step", "--set", unguarded)["steps"] is None
    assert plan("--set", "deepep.autotune=false")["steps"] is None
    assert plan("--set", "deepep.search.objective=transfer")["steps"] is None


@pytest.mark.parametrize(
    ("backend", "ranks", "cost"),
    [("deepep-v1", 8, (None, 0)), ("deepep-v2", 8, (14, 24)), ("deepep-v2", 16, (22, 48)), ("hybrid-ep", 8, (24, 49))],
)
def test_the_trials_and_compiles_are_counted(plan, capsys, backend, ranks, cost):
    args = ["--backend", backend, "--ranks", str(ranks)]
    found = plan(*args, config=CONFIGS / "starter.toml")
    assert (found["trials"], found["compiles"]) == cost
    assert main(["plan", str(CONFIGS / "starter.toml"), *args]) == 0
    assert (f"{cost[1]} compiles" in capsys.readouterr().out) == bool(cost[1])


def test_the_forecast_grows_with_the_work(plan, capsys):
    usual = plan()["forecast_s"]
    assert plan(*FEW_CHUNKS)["forecast_s"] < usual < plan("--backend", "hybrid-ep")["forecast_s"]
    assert plan("--set=deepep.search.strategy=grid")["forecast_s"] > 3 * usual
    assert main(["plan", str(B200)]) == 0
    assert f"{usual} s" in capsys.readouterr().out
