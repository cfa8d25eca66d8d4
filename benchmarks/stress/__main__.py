"""Plants faults, pauses and restarts in jobs on the test double, and counts what must never happen. Linux only.

Run from the repository's root: python -m benchmarks.stress [--runs 100] [--seed 0]
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.stress.processes import adopt_orphans
from benchmarks.stress.run import NEVER, Run
from tests.support.deep_ep_env import double_env


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each later run takes the next")
    parser.add_argument("--hang-s", type=float, default=90, help="a start that takes longer counts as a hang")
    args = parser.parse_args()
    os.environ.update(double_env())
    multiprocessing.set_forkserver_preload(["benchmarks.stress.rank", "deep_ep"])
    adopt_orphans()
    total = Counter[str]()
    for seed in range(args.seed, args.seed + args.runs):
        folder, began = Path(tempfile.mkdtemp(prefix=f"stress-{seed}-")), time.monotonic()
        tally = +Run(seed, folder, args.hang_s).play()
        print(f"seed {seed} ({time.monotonic() - began:.0f} s): {'; '.join(tally)}", file=sys.stderr)
        if violations := [name for name in NEVER if tally[name]]:
            print(f"  FAILED: {'; '.join(violations)}. The logs and the cache are in {folder}", file=sys.stderr)
        else:
            shutil.rmtree(folder)
        total.update(tally)
    for name in [*sorted(total.keys() - NEVER), *NEVER]:
        print(f"{total[name]:4d}  {name}")
    return int(any(total[name] for name in NEVER))


if __name__ == "__main__":
    sys.exit(main())
