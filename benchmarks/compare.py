"""Replays `epautotune compare` on recorded step times, beside three full rounds of every combination.

python benchmarks/compare.py FOLDER

FOLDER has curves/ (num_sms,time_us) and traces/ (step,step_s). The 12 combinations are three transports at four SM
counts of a curve. Each transport but the baseline's scales the curve by a random factor. In the row "no gain to find"
all 12 are equal. The launches of a run read the same stretch of a trace, each from up to --shift rows later, so they
share its drift but not its spikes. Each launch is also scaled by noise of its own.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from epautotune.cli.options import positive
from epautotune.compare.race import STEPS, WARMUP_STEPS, Steps, good_steps, is_slower, race, step_time
from epautotune.errors import InputError
from epautotune.sweeps.sweep import read_curve, read_trace

BASELINE_SMS, FULL_ROUNDS = 24, 3


class Run(NamedTuple):
    regret: float
    steps: float  # warm-up included, as a share of the full rounds'
    launches: int
    false_gain: bool  # a gain was reported for a combination that has none
    missed: bool  # a gain was reported, and its interval does not hold the true one
    full_regret: float  # of taking the lowest mean of the full rounds
    full_false_gain: bool


def replay(costs: Sequence[float], trace_s: Sequence[float], rng: random.Random, args: argparse.Namespace) -> Run:
    lengths = []

    def launch(index: int, rival_s: Steps) -> Steps:
        scale, times_s = costs[index] * rng.gauss(1, args.noise), []
        for step_s in trace_s[rng.randint(0, args.shift) :]:
            times_s.append(step_s * scale)
            if len(good := good_steps(times_s)) >= args.steps or is_slower(good, rival_s):
                break
        lengths.append(len(times_s))
        return good

    winner, gains = race(len(costs), launch)
    share, launches = sum(lengths) / (FULL_ROUNDS * len(costs) * (WARMUP_STEPS + args.steps)), len(lengths)
    full = min(range(len(costs)), key=lambda index: fmean(step_time(launch(index, ())) for _ in range(FULL_ROUNDS)))
    regret, full_regret = (costs[index] / min(costs) - 1 for index in (winner, full))
    false_gain, full_false_gain = (index > 0 and costs[index] >= costs[0] for index in (winner, full))
    missed = winner > 0 and not gains[winner][1] <= 1 - costs[winner] / costs[0] <= gains[winner][2]
    return Run(regret, share, launches, false_gain, missed, full_regret, full_false_gain)


def combinations(curve: dict[int, float], rng: random.Random, spread: float) -> list[float]:
    """Return 12 true step times, the baseline's first."""
    counts = [BASELINE_SMS, *[num_sms for num_sms in curve if num_sms != BASELINE_SMS][:3]]
    factors = 1, rng.gauss(1, spread), rng.gauss(1, spread)
    return [factor * curve[num_sms] / curve[BASELINE_SMS] for factor in factors for num_sms in counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--runs", type=positive, default=100, help="of each curve on each trace")
    parser.add_argument("--steps", type=positive, default=STEPS)
    parser.add_argument("--noise", type=float, default=0.01, help="between launches")
    parser.add_argument("--spread", type=float, default=0.05, help="between transports")
    parser.add_argument("--shift", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args, rows = parser.parse_args(), {}
    try:
        curves = {path.stem: read_curve(path) for path in sorted(args.folder.glob("curves/*.csv"))}
        traces = {path.stem: read_trace(path) for path in sorted(args.folder.glob("traces/*.csv"))}
    except InputError as error:
        sys.exit(str(error))
    if not curves or not traces or any(BASELINE_SMS not in curve for curve in curves.values()):
        sys.exit(f"{args.folder}: needs CSVs in traces/, and in curves/ with a row for {BASELINE_SMS} SMs.")
    rng = random.Random(args.seed)
    for trace_name, trace_s in traces.items():
        for start in range(args.seed, args.seed + args.runs):
            rows.setdefault("no gain to find", []).append(replay([1.0] * 12, trace_s[start:], rng, args))
            for curve_name, curve in curves.items():
                run = replay(combinations(curve, rng, args.spread), trace_s[start:], rng, args)
                for group in ("all curves", f"curve {curve_name}", f"trace {trace_name}"):
                    rows.setdefault(group, []).append(run)
    print(f"{'':32}  regret   steps  launches  false gain  interval missed | full rounds: regret  false gain")
    for group in sorted(rows):
        mean = Run(*map(fmean, zip(*rows[group], strict=True)))
        print(
            f"{group:32}{mean.regret:8.2%}{mean.steps:8.1%}{mean.launches:10.1f}{mean.false_gain:12.1%}"
            f"{mean.missed:17.1%} |{mean.full_regret:20.2%}{mean.full_false_gain:12.1%}"
        )


if __name__ == "__main__":
    main()
