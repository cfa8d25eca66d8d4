import json

import pytest

from epautotune.cli.main import main
from epautotune.results.format import load_result
from epautotune.results.summary import describe
from tests.support.command import epautotune
from tests.support.deep_ep_env import CallLog, double_env

SMALL = ["--set", "training.local_batch_size=2", "--set", "training.seq_len=16"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "train.toml"
    path.write_text("[model]\ndim = 256\nnum_experts = 16\ntop_k = 2\nmoe_inter_dim = 32\n")
    return path


def losses(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(list(record) == ["step", "loss", "grad_norm", "step_ms"] for record in records)
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    return [record["loss"] for record in records]


def test_train_learns_and_writes_metrics_and_routing(config, tmp_path, capsys):
    metrics, routing = tmp_path / "new" / "metrics.jsonl", tmp_path / "routing.npz"
    files = ["--metrics", str(metrics), "--record-routing", str(routing)]
    assert main(["train", str(config), *SMALL, "--set", "training.steps=12", *files]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(losses(metrics)) == 12
    assert losses(metrics)[-1] < losses(metrics)[0] - 1.5
    assert routing.stat().st_size > 0


def test_verify_prints_a_line_for_each_comparison(config, capsys):
    assert main(["verify", str(config), *SMALL, "--layers", "1"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 8 + ["skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "verify"])
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(config, command):
    done = epautotune(command, config, "--set", "model.moe_inter_dim=1000000000", code=2)
    assert "moe_inter_dim" in done.stderr


@pytest.mark.inductor
def test_a_missing_c_compiler_is_explained(config, tmp_path):
    env = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = epautotune("train", config, *SMALL, "--set", "compile.enable=true", env=env, code=1)
    assert "[compile] enable" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_verify_exits_with_1_and_names_the_parameter(config, tmp_path):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "cached": True, "rank": 1}, "kind": "corrupt"}])
    arguments = *SMALL, "--nproc", 2, "--set", "deepep.backend=deepep"
    done = epautotune("verify", config, *arguments, env=double_env() | log.env, code=1)
    assert "DIFFERS" in done.stdout
    assert done.stderr.count("layers.1.moe.experts.w2") == 1
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_metrics_path_that_only_the_lead_checks_stops_every_rank(config, tmp_path):
    done = epautotune("train", config, *SMALL, "--nproc", 2, "--metrics", tmp_path, code=2)
    assert done.stderr.count(f"{tmp_path}:") == 1
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("release", "nproc"),
    [
        pytest.param("1.2.1", 2, marks=pytest.mark.slow),
        pytest.param("2.1", 2, marks=pytest.mark.slow),
        pytest.param("1", 16, marks=pytest.mark.ranks16),
    ],
)
def test_train_on_deepep(config, tmp_path, release, nproc):
    log, metrics = CallLog(tmp_path), tmp_path / "metrics.jsonl"
    arguments = *SMALL, "--nproc", nproc, "--set", "deepep.backend=deepep", "--set", "training.steps=4"
    epautotune("train", config, *arguments, "--metrics", metrics, env=double_env(release) | log.env)
    assert losses(metrics)[-1] < losses(metrics)[0] - 1
    assert len(log.events("dispatch", "combine", rank=nproc - 1)) == 4 * 2 * 4
    assert not log.events("violation")


@pytest.mark.slow
def test_train_ends_with_the_settings_that_the_steps_chose(config, tmp_path):
    keys = [
        *("training.steps=20", "deepep.autotune=true", "deepep.backend=deepep", "deepep.save_to=final.json"),
        *("deepep.search.objective=step", "deepep.search.max_steps=14", "deepep.search.num_sms=[12, 20, 32]"),
        *("deepep.search.dispatch_nvl_chunk=[8]", "deepep.search.combine_nvl_chunk=[4]"),
    ]
    options = [word for key in keys for word in ("--set", key)]
    done = epautotune("train", config, "--nproc", 2, *SMALL, *options, env=double_env(), cwd=tmp_path)
    result = load_result(tmp_path / "final.json")
    assert result.steps.final and not result.steps.stopped
    assert done.stdout.splitlines()[-1] == f"ended on {result.pair}. {describe(result.steps)}"
