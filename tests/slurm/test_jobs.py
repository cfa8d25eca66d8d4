"""The sbatch scripts on a real Slurm of two nodes."""

import json
import re
from pathlib import Path

import pytest

from tests.bench.configs import write_config
from tests.support.command import epautotune
from tests.support.deep_ep_env import ROOT, CallLog, double_env

pytestmark = pytest.mark.slurm
SCRIPTS = ROOT / "slurm"


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_tune_bench_and_train_from_a_copy_of_the_examples(slurm, tmp_path):
    epautotune("init", "--examples", tmp_path / "my examples")
    with (tmp_path / "my examples/slurm/site.sh").open("a") as site:
        site.write("echo the site file was read\n")
    work = tmp_path / "work"
    work.mkdir()

    def run(command, *args, **how):
        config = tmp_path / "my examples/configs/cpu_demo.toml"
        code, output = slurm.finish(slurm.submit(f"../my examples/slurm/{command}.sbatch", config, *args, **how))
        assert code == 0, output
        assert "the site file was read" in output
        return output

    run("tune", "-o", "my result.json", cwd=work)
    result = json.loads((work / "my result.json").read_text())
    assert (result["backend"], result["source"]) == ("torch", "tuned")
    assert [rank["host"] for rank in result["ranks"]] == ["left", "right"]

    output = run("bench", "--result", "my result.json", "--html", "bench.html", "--nproc", 8, cwd=work)
    assert "Transfer time" in output and output.count("--nproc 8 is ignored") == 1
    benchmark = json.loads((work / "bench.json").read_text())
    assert [point["num_tokens"] for point in benchmark["points"]] == [16, 32, 64, 128, 256, 512]
    assert "<svg" in (work / "bench.html").read_text()

    arguments = "--set", "training.steps=3", "--metrics", "steps.jsonl"
    assert "source=cache" in run("train", *arguments, cwd=work, options=[f"--chdir={tmp_path}"])
    assert [json.loads(line)["step"] for line in (tmp_path / "steps.jsonl").read_text().splitlines()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no kernels for 6 ranks"),
        (["--set", "deepep.autotun=true"], "autotun"),
        (["--result", "no.json"], "no.json: cannot be read"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_input_fails_before_any_rank_starts(slurm, tmp_path, arguments, message):
    config = write_config(tmp_path, num_experts=24)
    job = slurm.submit(SCRIPTS / "bench.sbatch", config, *arguments, cwd=tmp_path, per_node=3, env=double_env())
    code, output = slurm.finish(job)
    assert code == 2
    assert message in output
    assert "meeting at" not in output and "Traceback" not in output


def test_plain_srun_with_a_task_for_each_gpu(slurm, tmp_path):
    config = write_config(tmp_path, backend="torch")
    sizes = "--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2"
    output = slurm.run("srun", *sizes, "python", "-m", "epautotune", "doctor", config, cwd=tmp_path).stdout
    assert output.count("Node left") == output.count("Node right") == 1
    assert "2 nodes x 2 ranks" in output
    assert "correctly on 4 ranks" in output


@pytest.mark.parametrize(
    ("options", "per_node"),
    [
        ([], 8),
        (["--gres=gpu:8"], 8),
        (["--gres=gpu:4"], 4),
        (["--gpus-per-node=2"], 2),
        (["--gpus=4"], 2),
        (["--gpus-per-task=4"], 4),
    ],
)
def test_every_way_of_asking_for_gpus(slurm, tmp_path, options, per_node):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$SLURMD_NODENAME sees $SLURM_GPUS_ON_NODE: $*"\n')
    python.chmod(0o755)
    how = {"cwd": tmp_path, "per_node": None, "options": options, "env": {"EPAUTOTUNE_PYTHON": str(python)}}
    code, output = slurm.finish(slurm.submit(SCRIPTS / "tune.sbatch", "job.toml", **how))
    started = re.findall(r"(\w+) sees (\d+): .*--node-rank=(\d) .*--nproc-per-node=(\d+)", output)
    assert code == 0, output
    assert {(node, rank, int(count)) for node, _, rank, count in started} == {
        ("left", "0", per_node),
        ("right", "1", per_node),
    }
    assert all(int(seen) >= per_node for _, seen, _, _ in started)


# What enroot's hook for PyTorch exports in an NGC image.
AS_IN_NGC = (
    "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=left "
    "MASTER_PORT=$((61000 + SLURM_JOB_ID));"
)


@pytest.mark.parametrize("exports", ["", AS_IN_NGC], ids=["plain", "ngc"])
def test_task_0_off_the_first_node(slurm, tmp_path, exports):
    """The nodes share an address, so the ranks would meet anyway. What tells is which of them listens there."""
    (tmp_path / "hosts").write_text("right\nleft\n")
    ask = "from epautotune.cluster.launch import find_rank_environment as find; print(find().listens)"
    task = f'{exports} echo listens $SLURMD_NODENAME $(python -c "{ask}"); python -m epautotune tune "$0"'
    srun = "srun", "--ntasks=2", "--distribution=arbitrary", f"--nodelist={tmp_path}/hosts", "bash", "-c", task
    output = slurm.run(*srun, write_config(tmp_path, backend="torch"), cwd=tmp_path).stdout
    assert "listens left True" in output and "listens right False" in output
    assert [rank["host"] for rank in json.loads((tmp_path / "tuned.json").read_text())["ranks"]] == ["right", "left"]


def test_one_task_in_an_ngc_image_starts_its_ranks(slurm, tmp_path):
    task = f'{AS_IN_NGC} exec python -m epautotune tune "$0" --nproc 2'
    slurm.run("srun", "--ntasks=1", "bash", "-c", task, write_config(tmp_path, backend="torch"), cwd=tmp_path)
    assert len(json.loads((tmp_path / "tuned.json").read_text())["ranks"]) == 2


def test_a_cancelled_tune_resumes(slurm, tmp_path):
    config = write_config(tmp_path, search='strategy = "grid"\nnum_sms = [20]\ndispatch_nvl_chunk = [2, 8, 10, 12, 14]')

    def submit(log):
        return slurm.submit(SCRIPTS / "tune.sbatch", config, cwd=tmp_path, env=double_env() | log.env)

    def tried(log):
        return list(dict.fromkeys(event["nvl_chunk"] for event in log.events("dispatch") if event["nvl_chunk"] != 24))

    # What the first job times is too slow to win, so only a lost journal could have it timed again.
    first, second = CallLog(tmp_path, [{"when": {"event": "dispatch"}, "ms": 150}]), CallLog(tmp_path)
    job = submit(first)
    slurm.wait_for(lambda: len(tried(first)) >= 3)
    slurm.run("scancel", job)
    slurm.finish(job)
    assert not (tmp_path / "tuned.json").exists()
    slurm.wait_for(lambda: not any(alive(event["pid"]) for event in first.events("buffer")))

    code, output = slurm.finish(submit(second))
    assert code == 0, output
    trials = json.loads((tmp_path / "tuned.json").read_text())["trials"]
    timed = {trial["nvl_chunk"] for trial in trials if trial["op"] == "dispatch" and trial["status"] == "ok"}
    assert timed >= {2, 8, 10, 12, 14}
    assert tried(second) and not {*tried(first)[:2]} & {*tried(second)}


def test_a_rank_killed_in_bench_fails_the_job(slurm, tmp_path):
    config = write_config(tmp_path)
    log = CallLog(tmp_path, faults=[{"when": {"event": "combine", "rank": 1, "tokens": 16}, "kind": "kill"}])
    code, output = slurm.finish(
        slurm.submit(SCRIPTS / "bench.sbatch", config, cwd=tmp_path, env=double_env() | log.env)
    )
    assert code != 0
    assert log.events("fault") and "benchmark 3 of 6" in output
    assert not (tmp_path / "bench.json").exists()
    slurm.wait_for(lambda: not any(alive(event["pid"]) for event in log.events("buffer")))
