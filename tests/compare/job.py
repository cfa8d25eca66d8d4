"""A job that never ends: `job.py KIND MODE`, with the variable SMS. Each process notes itself in the working folder.

KIND `torch` trains. KIND `listed` starts at once, as it only writes the times that its steps would have.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# Neither value of the winner gains alone.
STEP_S = {("a", "16"): 0.10, ("a", "32"): 0.13, ("b", "16"): 0.12, ("b", "32"): 0.05}
kind, mode = sys.argv[1:3]
folder = Path(os.environ["EPAUTOTUNE_COMPARE"])


def note(pid):
    with open("started.jsonl", "a") as file:
        seen = {
            "pid": pid,
            "argv": sys.argv[2:],
            "sms": os.environ.get("SMS"),
            "node": os.environ.get("SLURMD_NODENAME"),
        }
        file.write(json.dumps(seen) + "\n")


for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda *_: Path("saved").touch())
note(os.getpid())
note(int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, env={}, start_new_session=True)))
if mode == "crash":
    raise ValueError("no such transport")
if mode == "oom":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB")
if mode == "hang" or Path(f"hang-{folder.name}").exists():
    time.sleep(600)
step_s = STEP_S.get((mode, os.environ.get("SMS", "16")), 0.1)

if kind == "listed":
    if os.environ.get("SLURM_NODEID", "1") == "1":
        time.sleep(0.3 * ("SLURM_NODEID" in os.environ))  # for the other node to start
        (folder / "steps").write_text(f"{step_s}\n" * (9 if mode == "short" else 60))
    if mode != "short":
        time.sleep(600)
else:
    import torch

    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    optimizers = [torch.optim.SGD([torch.zeros(1, requires_grad=True)]) for _ in range(2)]
    for step in itertools.count():
        time.sleep(step_s if step > 1 else 0.04 / step_s)  # the winner warms up longest
        for optimizer in optimizers:
            optimizer.step()
