"""`epautotune demo`: an unmodified DeepEP training loop, from its own setting to faster steps, on a simulated GPU."""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from epautotune.cli.options import shipped
from epautotune.errors import RunError
from epautotune.files import check_writable

_LABEL = """\
SIMULATED: no GPU and no DeepEP run here. Two CPU ranks use a test double of deep_ep with planted delays, in which
more SMs make transfers faster and the compute beside them slower. The tuner is the real one; the times are made up."""
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=".", help="where to leave demo.json and demo.html (default: here)"
    )


def run(args: argparse.Namespace) -> int:
    folder = Path(os.path.expanduser(args.folder)).absolute()
    result, page = folder / "demo.json", folder / "demo.html"
    for path in (result, page):
        check_writable(path)
    loop, config = (str(shipped("examples") / name) for name in ("train_loop.py", "demo.toml"))
    with tempfile.TemporaryDirectory() as scratch:
        env = _simulated_environment(Path(scratch))

        def python(heading: str, *words: str) -> list[str]:
            print(f"\n{heading}", flush=True)
            done = subprocess.run([sys.executable, *words], env=env, cwd=scratch, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                raise RunError(f"{done.stdout}The demo stopped, as that command ended with {done.returncode}.")
            return done.stdout.rstrip().split("\n\n")

        switch = ["-m", "epautotune", "run", "--config", config, "--set", f"deepep.save_to={result}"]
        report = ["-m", "epautotune", "report", str(result), "--html", str(page)]
        print(_LABEL)
        print(*python("1. The loop as it is: torchrun train_loop.py", *_TORCHRUN, loop, "6"))
        print(*python("2. With the switch: torchrun -m epautotune run train_loop.py", *_TORCHRUN, *switch, loop, "60"))
        print(*python("3. How its report begins: epautotune report demo.json", *report)[:2], sep="\n\n")
    print("\nSIMULATED: these times say nothing about any GPU.")
    return 0


def _simulated_environment(scratch: Path) -> dict[str, str]:
    """Return variables under which ranks import the test double as `deep_ep`, and see no GPU."""
    delays = scratch / "delays.json"
    delays.write_text(json.dumps(runpy.run_path(str(shipped("examples") / "simulated_gpu.py"))["SCENARIO"]))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("EPAUTOTUNE_", "DEEP_EP_"))}
    paths = [str(shipped("tests/double")), str(Path(__file__).parents[2]), kept.get("PYTHONPATH")]
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "DEEP_EP_STANDIN_SCENARIO": str(delays),
        "EPAUTOTUNE_CACHE_DIR": str(scratch),  # an empty cache, so that every run shows the tuning too
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
