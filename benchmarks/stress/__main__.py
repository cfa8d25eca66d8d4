"""Plants faults, pauses and restarts in jobs on the test double, and counts what must never happen. Linux only.

Run from the repository's root: python -m benchmarks.stress [--runs 300] [--seed 0]

Most runs train: a job of 2 ranks with a drawn loop, transport and way in meets a change of workload, a restart or a
setting that traps. It must not hang, give a wrong sum, keep dying, or end slower than on its own settings.

Every sixth run starts a job of 2 ranks, disturbs its isolated tune, and starts it again on the same cache.
It may get:
- one passing fault: a hang, trap, exception, lack of memory, corrupt or stale row, or a killed or stopped child;
- a pause of all processes, or a restart by signal, which may be elastic and leave ranks with unlike restart counts;
- a child that cannot start, or a Buffer build that fails;
- a setting that fails every time, or a winner whose output turns wrong between the two starts.

Ranks and children are real processes that get real signals. They are forked from one that has torch loaded, so a
child's interpreter start is not tested. Faults that come too late to fire are not counted, so counts move with timing.

The exit code is 1 for a hang, an orphan, ranks that disagree, a torn file, a ban of a healthy setting, a start that
ends on broken settings or on slower ones than its baseline, an unfinished tune, a pause taken for a failure, or an
error. One error is intended: all ranks refuse to start if a wrong row hits the baseline itself.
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

from benchmarks.stress import run, training
from benchmarks.stress.processes import adopt_orphans
from tests.support.deep_ep_env import double_env
from tests.support.ranks import Ranks

NEVER = (*run.NEVER, *training.NEVER)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each later run takes the next")
    parser.add_argument("--hang-s", type=float, default=90, help="a start that takes longer counts as a hang")
    args = parser.parse_args()
    os.environ.update(double_env())
    multiprocessing.set_forkserver_preload(["benchmarks.stress.rank", "deep_ep"])
    adopt_orphans()
    total, ranks, cache = Counter[str](), Ranks(2, double_env()), tempfile.TemporaryDirectory()
    for seed in range(args.seed, args.seed + args.runs):
        folder, began = Path(tempfile.mkdtemp(prefix=f"stress-{seed}-")), time.monotonic()
        if seed % 6:
            events = +training.play(seed, ranks, folder, Path(cache.name), args.hang_s)
        else:
            events = +run.Run(seed, folder, args.hang_s).play()
        print(f"seed {seed} ({time.monotonic() - began:.0f} s): {'; '.join(events)}", file=sys.stderr)
        if violations := [name for name in NEVER if events[name]]:
            print(f"  FAILED: {'; '.join(violations)}. The logs and the cache are in {folder}", file=sys.stderr)
        else:
            shutil.rmtree(folder)
        total.update(events)
    ranks.stop()
    cache.cleanup()
    for name in [*sorted(total.keys() - NEVER), *NEVER]:
        print(f"{total[name]:4d}  {name}")
    return int(any(total[name] for name in NEVER))


if __name__ == "__main__":
    sys.exit(main())
