"""Take an unmodified DeepEP training loop from its own setting to faster steps, on a simulated GPU.

python examples/demo.py [FOLDER]

The result and its report are left in FOLDER, or in a new temporary one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated_gpu import SCENARIO

HERE = Path(__file__).resolve().parent
LOOP = str(HERE / "train_loop.py")
LABEL = """\
SIMULATED: no GPU and no DeepEP run here. Two CPU ranks use a test double of deep_ep with planted delays, in which
more SMs make transfers faster and the compute beside them slower. The tuner is the real one; the times are made up."""
# The switch needs no config. This one shortens the search and the comparison, and names the result.
CONFIG = """
[deepep]
save_to = "demo.json"

[deepep.search]
num_sms = [8, 16, 24, 32, 48, 64]
dispatch_nvl_chunk = [2, 8, 24, 28]
combine_nvl_chunk = [2, 10, 28]
max_steps = 40
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def show(folder: Path, scratch: Path) -> None:
    config, scenario = scratch / "demo.toml", scratch / "delays.json"
    config.write_text(CONFIG.replace('"demo.json"', json.dumps(str(folder / "demo.json"), ensure_ascii=False)))
    scenario.write_text(json.dumps(SCENARIO))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("EPAUTOTUNE_", "DEEP_EP_"))} | {
        "PYTHONPATH": os.pathsep.join([str(HERE.parent / "tests" / "double"), str(HERE.parent)]),
        "DEEP_EP_STANDIN_SCENARIO": str(scenario),
        "EPAUTOTUNE_CACHE_DIR": str(scratch),  # an empty cache, so that every run shows the tuning too
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }

    def run(heading: str, *words: str) -> list[str]:
        print(f"\n{heading}", flush=True)
        done = subprocess.run([sys.executable, *words], env=env, cwd=folder, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}The demo stopped, as that command ended with {done.returncode}.")
        return done.stdout.rstrip().split("\n\n")

    switch = ["-m", "epautotune", "run", "--config", str(config)]
    report = ["-m", "epautotune", "report", "demo.json", "--html", str(folder / "demo.html")]
    print(LABEL)
    print(*run("1. The loop as it is: torchrun train_loop.py", *TORCHRUN, LOOP, "6"))
    print(*run("2. With the switch: torchrun -m epautotune run train_loop.py", *TORCHRUN, *switch, LOOP, "50"))
    print(*run("3. How its report begins: epautotune report demo.json", *report)[:2], sep="\n\n")
    print("\nSIMULATED: these times say nothing about any GPU.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="where to leave the result and its report")
    folder = parser.parse_args().folder or Path(tempfile.mkdtemp(prefix="epautotune-demo-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{folder}: cannot be made ({error.strerror}). Name another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        show(folder.resolve(), Path(scratch))
