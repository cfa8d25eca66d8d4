"""Programs written against release 92e4835 keep working: its names, commands, flags, keys and entry points."""

import dataclasses
import importlib.metadata
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import epautotune
from epautotune.cli.main import main
from tests.released import job, program
from tests.support import command
from tests.support.deep_ep_env import CallLog, double_env

EVERY_KEY = Path(__file__).with_name("every_key.toml")
SMALL = """
model = {dim = 64, num_experts = 4, top_k = 2, n_layers = 2, moe_inter_dim = 16}
training = {local_batch_size = 2, seq_len = 8}
deepep = {autotune_warmup = 1, autotune_repeat = 2}
"""
SCRIPT = """
import sys, deep_ep, epautotune
print(epautotune.metrics()["epautotune/num_sms"], *sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(job.FILES / "result-v1.json", "v1.json")
    shutil.copy(EVERY_KEY, "every_key.toml")
    shutil.copy(EVERY_KEY.with_name("hf_config.json"), ".")
    Path("small.toml").write_text(SMALL)


@pytest.fixture
def cli(capsys):
    def run(line, code=0):
        assert main(shlex.split(line)) == code, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_a_training_script(ranks, tmp_path):
    ranks(2).run(program.train, tmp_path)
    assert (tmp_path / "routing.npz").exists()
    program.handle_errors(tmp_path)


def test_a_script_that_patches_its_framework(ranks, tmp_path):
    log = CallLog(tmp_path)
    ranks(2).run(program.patch_a_framework, log.env)
    winner = json.loads(Path("v1.json").read_text())["dispatch"]
    used = [(call["num_sms"], call["nvl_chunk"]) for call in log.events("dispatch", rank=0)]
    assert used == [(winner["num_sms"], winner["nvl_chunk"]), (10, 6)]


def test_a_star_import_gives_every_name():
    names = """SAVED_OPS EpautotuneError InputError MoE Result RunError apply combine dispatch load_result
        record_routing selective_contexts setup shutdown"""
    assert set(names.split()) <= set(epautotune.__all__)


@pytest.mark.parametrize("name", ["v1", "v2", "torch"])
def test_the_pair_has_every_knob_and_0_for_those_that_the_back_end_lacks(name):
    path = job.FILES / f"result-{name}.json"
    stored, result = json.loads(path.read_text()), epautotune.load_result(path)
    dispatch, combine = result.pair
    assert (dispatch, combine) == (result.pair.dispatch, result.pair.combine)
    assert result.pair.num_sms == stored["dispatch"]["num_sms"]
    assert result.default.pair.num_sms == stored["default"]["dispatch"]["num_sms"]
    assert f"dispatch num_sms={dispatch.num_sms}" in str(result.pair)
    for op, setting in (("dispatch", dispatch), ("combine", combine)):
        assert setting.op == op
        for knob in ("num_sms", "nvl_chunk", "nvl_buffer", "rdma_chunk", "rdma_buffer", "num_qps"):
            assert getattr(setting, knob, None) == stored[op].get(knob)
            assert getattr(getattr(result, op), knob) == stored[op].get(knob)


def test_every_config_key_is_known(cli):
    # `plan` refuses a job that must fail, as one does whose result is missing.
    winner = {"num_sms": 20, "nvl_chunk": 6, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
    Path("tuned.json").write_text(
        json.dumps({"format": 1, "backend": "deepep-v1", "dispatch": winner, "combine": winner})
    )
    plan = cli("plan every_key.toml --json")
    assert json.loads(plan)
    # --set refuses a key that it does not know, where a file's other tables may hold another program's.
    table, overrides = "", []
    for line in EVERY_KEY.read_text().splitlines():
        if line.startswith("["):
            table = line.strip("[]")
        elif " = " in line:
            overrides += ["--set", f"{table}.{line.replace(' = ', '=')}"]
    assert cli(f"plan every_key.toml --json {shlex.join(overrides)}") == plan
    cli("plan every_key.toml --set training.no_such_key=1", code=2)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("model.score_func", "softmax sigmoid"),
        ("training.mixed_precision_param", "bfloat16 float32"),
        ("activation_checkpoint.mode", "none selective full"),
        ("deepep.backend", "auto deepep deepep-v1 deepep-v2 torch"),
        ("deepep.mode", "training inference"),
        ("deepep.on_failure", "warn raise"),
        ("deepep.search.strategy", "adaptive grid"),
        ("deepep.search.objective", "transfer overlap"),
        ("deepep.search.routing", "round-robin skewed"),
    ],
)
def test_every_choice_of_a_key_is_accepted(cli, key, values):
    for value in values.split():
        assert json.loads(cli(f"plan every_key.toml --json --set deepep.result= --set {key}={value}"))


def test_init_and_plan(cli):
    for line in ("init", "init --force", "init mine.toml", "init --examples examples"):
        cli(line)
    assert Path("mine.toml").read_text() == Path("train.toml").read_text()
    assert Path("examples/slurm/tune.sbatch").exists()
    assert "H100" in cli("plan train.toml --gpu H100 --sms 120 --ranks 16 --ranks-per-node 8")
    for release in ("1.2.1", "1", "2.1", "2.5"):
        assert cli(f"plan train.toml --release {release} --backend deepep-v{release[0]}")
    for backend in ("auto", "deepep", "torch"):
        assert cli(f"plan examples/configs/cpu_demo.toml --backend {backend}")


def test_import_and_replay(cli):
    times_us = {(sms, chunk): 900 - 10 * sms + 20 * abs(chunk - 8) for sms in (16, 24) for chunk in (4, 8, 12)}
    lines = []
    for sms in (16, 24):
        for chunk in (4, 8, 12):
            lines.append(f"[tuning] SMs {sms}, NVL chunk {chunk}: 300.00 GB/s (NVL), {times_us[sms, chunk]}.00 us")
        lines.append(f"[tuning] Best combine: SMs {sms}, NVL chunk 8: 300.00 GB/s (NVL), t: {times_us[sms, 8]}.00 us")
    Path("test.log").write_text("\n".join(lines) + "\n")
    cli("import test.log -o sweeps")
    cli("import test.log --output again")
    assert "nvl_chunk=8" in cli("replay again/combine.csv --strategy adaptive")
    flags = "--strategy grid --runs 2 --seed 5 --noise 0 --max-sms 16 --sm-tolerance 0.01 --json"
    replay = json.loads(cli(f"replay sweeps/combine.csv {flags}"))
    assert {"strategy", "points", "mean_regret", "mean_calls", "grid_calls", "best"} <= set(replay)
    picks = [(run["seed"], run["num_sms"], run["nvl_chunk"], run["time_us"], run["regret"]) for run in replay["runs"]]
    assert picks == [(5, 16, 8, 740, 0), (6, 16, 8, 740, 0)]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"epautotune {epautotune.__version__}\n"


def entry_point(group):
    (point,) = importlib.metadata.entry_points(group=group, name="epautotune")
    return point.load()


def test_the_console_script_and_the_sbatch_scripts_preflight():
    script = "from epautotune.cli.main import program; program()"  # what an installed script holds
    assert callable(entry_point("console_scripts"))
    assert epautotune.__version__ in command.finish(command.start_python("-c", script, "--version")).stdout
    preflight = ["-m", "epautotune.cli.preflight", "a,b", 2, "tune", "small.toml", "--set", "deepep.backend=torch"]
    command.finish(command.start_python(*preflight, "-o", "tuned.json"))
    refused = command.finish(command.start_python(*preflight, "--set", "parallelism.expert_parallel_degree=3"), code=2)
    assert "expert_parallel_degree" in refused.stderr


def test_the_vllm_plugin():
    from epautotune.frameworks.vllm import register

    assert entry_point("vllm.general_plugins") is register
    vllm = SimpleNamespace(envs=SimpleNamespace())
    with job.installation("deepep-v1", {"EPAUTOTUNE_VLLM_RESULT": "v1.json"}), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", vllm)
        try:
            register()
            assert os.environ["VLLM_DBO_COMM_SMS"] == str(epautotune.load_result("v1.json").dispatch.num_sms)
        finally:
            epautotune.shutdown()


def test_the_torchtitan_module():
    from epautotune.frameworks.torchtitan import DeepEP, JobConfig, with_deepep

    @dataclasses.dataclass(kw_only=True)
    class Config:
        model_spec: str = "spec"
        _owner = object

    assert JobConfig(deepep=DeepEP(autotune=True)).deepep.search.strategy == "adaptive"
    table = with_deepep(config=Config(), autotune=True, search={"max_sms": 32}).deepep
    assert (table.autotune, table.search.max_sms) == (True, 32)


@pytest.mark.slow
def test_the_commands_that_start_ranks():
    lines = [
        "tune small.toml -o first.json",
        "tune small.toml --output tuned.json --force",
        "train small.toml --set training.steps=2 --metrics metrics.jsonl --record-routing routing.npz",
        "verify small.toml --layers 1 --loss-scale 1024",
        "bench small.toml -o bench.json --html bench.html --result tuned.json --tokens 4,8 --rounds 5 --no-layer",
        "bench small.toml --output again.json --tokens 16",
    ]
    # One rank in one process, which imports torch once. Only doctor's code depends on this machine.
    script = """if True:
        import sys
        from epautotune.cli.main import main
        common = ["--nproc", "1", "--set", "deepep.backend=torch"]
        for line in sys.argv[1:]:
            assert main(line.split() + common) == 0, line
        assert main(["doctor"]) in (0, 1) and main(["doctor", "small.toml", *common]) in (0, 1)
    """
    done = command.finish(command.start_python("-c", script, *lines, env={"CUDA_VISIBLE_DEVICES": ""}))
    assert "loss scale 1024" in done.stdout and "a combine takes" in done.stdout
    assert [epautotune.load_result(name).source for name in ("first.json", "tuned.json")] == ["tuned", "tuned"]
    steps = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == [1, 2] and {"loss", "grad_norm", "step_ms"} <= set(steps[0])
    benchmark = json.loads(Path("bench.json").read_text())
    assert ([point["num_tokens"] for point in benchmark["points"]], benchmark["rounds"]) == ([4, 8, 16], 5)
    assert all(Path(name).stat().st_size for name in ("routing.npz", "bench.html", "again.json"))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["script.py", "-m script"])
def test_run(script):
    Path("script.py").write_text(SCRIPT)
    done = command.epautotune("run", "--result", "v1.json", *script.split(), "--lr", "3", env=double_env())
    assert done.stdout.split() == ["32", "--lr", "3"]
