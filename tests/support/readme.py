"""Following the README's examples in their order, with the test double in place of a GPU node."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.deep_ep_env import LOOPBACK, ROOT, CallLog

# The shape of examples/train_loop.py, which stands in for the user's script, on a small grid.
SMALL = """model.dim=256 model.num_experts=8 model.top_k=2 training.seq_len=16 parallelism.expert_parallel_degree=2
deepep.isolate=false deepep.search.num_sms=16,32 deepep.search.dispatch_nvl_chunk=8 deepep.search.combine_nvl_chunk=8"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def commands():
    section = (ROOT / "README.md").read_text().partition("## From a config")[2]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    return [shlex.split(part) for block in blocks for part in re.split(r"&&|\n", block) if part]


def follow(python, folder, shipped):
    """Run the examples in `folder`. `shipped` is the folder that has examples/ and tests/double."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | LOOPBACK
    on_a_gpu_node = env | {"PYTHONPATH": str(shipped / "tests/double")}
    slow_default = [{"when": {"event": ["dispatch", "combine"], "num_sms": 20}, "ms": 50}]
    on_a_gpu_node |= CallLog(folder, slow_default).env
    logs = {}

    def run(name, words, env):
        done = subprocess.run([python, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stdout + done.stderr
        logs[name] = done.stderr

    for command in commands():
        match command:
            case ["cd", name]:
                folder = Path(folder, name)
            case ["epautotune", "tune", *_]:
                run("tune", ["-m", *command, *(f"--set={key}" for key in SMALL.split())], on_a_gpu_node)
            case ["epautotune", "train", *_]:
                run("train", ["-m", *command, "--metrics", "metrics.jsonl"], env)
            case ["epautotune", name, *_]:
                run(name, ["-m", *command], env)
            case ["torchrun", "--nproc-per-node", _, *switch, "train.py", "..."]:
                run("run", [*TORCHRUN, *switch, shipped / "examples/train_loop.py", "2"], on_a_gpu_node)
            case ["sbatch", _, script, config, *_]:  # tests/slurm submits them
                assert (folder / script).exists() and (folder / config).exists()
            case _:
                raise AssertionError(f"the README has a new kind of command: {command}")

    assert "the winners took effect" in logs["run"]
    assert json.loads((folder / "tuned.json").read_text())["source"] == "tuned"
    assert (folder / "tuned.html").exists()
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert max(losses[-3:]) < 0.7 * losses[0]
    return folder
