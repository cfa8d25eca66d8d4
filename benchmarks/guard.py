"""Replays long runs under the guard, beside never tuning and beside deciding once.

python benchmarks/guard.py FOLDER

FOLDER has curves/ (num_sms,time_us) and traces/ (step,step_s). A trace repeats, without its first rows, for as long
as a run lasts. Each run is made twice: with no change, and with one after which the choice is 5% slower than home.
"""

import argparse
import random
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from epautotune.cli.options import positive
from epautotune.errors import InputError
from epautotune.search.guard import WARMUP_STEPS, Guard
from epautotune.sweeps.sweep import read_curve, read_trace

START_UP_ROWS, HARM, PATIENCE_STEPS = 16, 1.05, 60
Curve = Mapping[int, float]


class Run(NamedTuple):
    """Times are the curve's, as shares of a whole run on the job's own setting."""

    guarded: float
    once: float  # had the first choice been kept for good
    trials: float  # what steps on other settings than the last choice cost
    regret: float  # of the last choice
    first_steps: int  # of the first comparison
    comparisons: int
    claimed: bool  # a gain was reported at some time
    left_after: int | None  # steps from the change until another choice was in force; None if it was at home


def replay(
    curve: Curve, trace_s: Sequence[float], own_sms: int, start: int, args: argparse.Namespace, change: int
) -> Run:
    counts, cost = sorted(curve), {num_sms: time / curve[own_sms] for num_sms, time in curve.items()}
    guard, unread = Guard(counts, counts.index(own_sms), counts.index(own_sms)), deque[float]()
    guarded = once = float(WARMUP_STEPS)
    first, chosen, first_steps, claimed, spoilt, left_after = 0, own_sms, 0, False, 0, None
    for step in range(WARMUP_STEPS, args.steps):
        if step == change and chosen != own_sms:
            spoilt, cost[chosen], left_after = chosen, HARM, args.steps
        num_sms = counts[guard.next()]
        if not guard.comparing:
            chosen, claimed = counts[guard.choice], claimed or guard.proof is not None
            first, first_steps = first or chosen, first_steps or step
        if spoilt and counts[guard.choice] != spoilt and not guard.quiet and guard.comparing:
            spoilt, left_after = 0, step - change
        guarded, once = guarded + cost[num_sms], once + cost[first or num_sms]
        row = start + step
        row = row if row < len(trace_s) else START_UP_ROWS + (row - len(trace_s)) % (len(trace_s) - START_UP_ROWS)
        unread.append(trace_s[row] * cost[num_sms])
        if len(unread) > args.ahead:
            guard.record(unread.popleft())
    guarded, regret = guarded / args.steps, cost[chosen] / min(cost.values()) - 1
    trials = guarded / cost[chosen] - 1
    return Run(guarded, once / args.steps, trials, regret, first_steps, guard.comparisons, claimed, left_after)


def print_row(name: str, pairs: Sequence[tuple[Run, Run]]) -> None:
    steady, changed = zip(*pairs, strict=True)
    waits = [run.left_after for run in changed if run.left_after is not None]
    left = f"{fmean(wait <= PATIENCE_STEPS for wait in waits):.0%}" if waits else "-"

    def mean(runs: Sequence[Run], field: str) -> float:
        return fmean(getattr(run, field) for run in runs)

    print(
        f"{name:32}{mean(steady, 'once'):8.2%}{mean(steady, 'guarded'):9.2%}{mean(steady, 'trials'):8.3%}"
        f"{mean(steady, 'regret'):8.3%}{mean(steady, 'first_steps'):7.0f}{mean(steady, 'comparisons'):10.1f}"
        f"{mean(steady, 'claimed'):8.1%} |{mean(changed, 'once'):8.2%}{mean(changed, 'guarded'):9.2%}{left:>6}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--baseline-sms", type=positive, default=24)
    parser.add_argument("--runs", type=positive, default=100, help="of each curve on each trace")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ahead", type=int, default=2, help="by how many steps times are read late")
    args, rng, rows = parser.parse_args(), random.Random(0), {}
    try:
        curves = {path.stem: read_curve(path) for path in sorted(args.folder.glob("curves/*.csv"))}
        traces = {path.stem: read_trace(path) for path in sorted(args.folder.glob("traces/*.csv"))}
    except InputError as error:
        sys.exit(str(error))
    if not curves or not traces or any(args.baseline_sms not in curve for curve in curves.values()):
        sys.exit(f"{args.folder}: needs CSVs in traces/, and in curves/ with a row for {args.baseline_sms} SMs.")
    for curve_name, curve in curves.items():
        for trace_name, trace_s in traces.items():
            for start in range(args.seed, args.seed + args.runs):
                changes = args.steps, rng.randrange(args.steps // 4, 3 * args.steps // 4)
                pair = tuple(replay(curve, trace_s, args.baseline_sms, start, args, change) for change in changes)
                for group in ("all", f"curve {curve_name}", f"trace {trace_name}"):
                    rows.setdefault(group, []).append(pair)
    print("Run time as a share of never tuning. Left of the bar: no change. Right: after one.")
    steady = "    once  guarded  trials  regret  steps  compared  a gain"
    print(f"{'':32}{steady} |    once  guarded  left in {PATIENCE_STEPS}")
    for group in sorted(rows):
        print_row(group, rows[group])


if __name__ == "__main__":
    main()
