"""Prints how well the step comparison chooses, beside the block method of Horovod and Bagua.

python benchmarks/steps.py [FOLDER]

FOLDER has curves/ (num_sms,time_us) and traces/ (step,step_s). Without it, both are made up at random:
jobs with 2 to 7 finalists, noise from 0.3% to over 10%, drift, spikes and periodic work.
"""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from epautotune.cli.options import positive
from epautotune.errors import InputError
from epautotune.search.replay import StepRun, replay_steps, score
from epautotune.sweeps.sweep import read_curve, read_trace

STEPS = 100
BLOCK_WARMUP = 5
Curve = Mapping[int, float]
Method = Callable[[Curve, Sequence[float], int, int], StepRun]


class Case(NamedTuple):
    groups: tuple[str, ...]  # the table's rows that count it
    curve: Curve
    trace_s: Sequence[float]
    start: int


class Job(NamedTuple):
    """A kind of made-up job. Each figure is a share of a step."""

    noise: float  # normal
    delay: float = 0  # exponential
    drift: float = 0  # a random walk
    hump: float = 0  # a rise and fall in the first steps
    spikes: float = 0.03  # how often a step takes 1.1 to 10 times as long
    period: int = 1
    periodic: float = 0
    spread: float = 1  # scales the differences between SM counts


JOBS = {
    "quiet": Job(0.003),
    "normal noise of 1%": Job(0.01),
    "normal noise of 3%": Job(0.03),
    "delays of 3%": Job(0.003, delay=0.03),
    "random walk of 1% a step": Job(0.005, drift=0.01),
    "hump of 25%": Job(0.005, hump=0.25),
    "spikes in 20% of steps": Job(0.005, spikes=0.2),
    "5% more every 2nd step": Job(0.005, period=2, periodic=0.05),
    "20% more every 5th step": Job(0.005, period=5, periodic=0.2),
    "busy CPU, large gains": Job(0.05, delay=0.1, drift=0.02, spread=8),
}


def blocks(curve: Curve, trace_s: Sequence[float], baseline_sms: int, start: int) -> StepRun:
    """Run each setting in turn for an equal block of steps, and take the lowest median."""
    length = (STEPS - BLOCK_WARMUP) // len(curve)
    schedule = [baseline_sms] * BLOCK_WARMUP + [num_sms for num_sms in curve for _ in range(length)]
    if len(trace_s) < start + len(schedule):
        raise InputError(f"a trace has only {len(trace_s)} steps. Record more steps, or lower --runs or --seed.")
    rows = {num_sms: start + BLOCK_WARMUP + place * length for place, num_sms in enumerate(curve)}
    return StepRun(min(curve, key=lambda sms: curve[sms] * median(trace_s[rows[sms] : rows[sms] + length])), schedule)


def recorded(folder: Path, baseline_sms: int, seeds: range) -> Iterator[Case]:
    curves = {path.stem: read_curve(path) for path in sorted(folder.glob("curves/*.csv"))}
    traces = {path.stem: read_trace(path) for path in sorted(folder.glob("traces/*.csv"))}
    if not curves or not traces:
        raise InputError(f"{folder}: needs CSVs in curves/ and in traces/. Check the path.")
    for curve_name, curve in curves.items():
        if baseline_sms not in curve:
            raise InputError(f"the curve {curve_name} has no row for {baseline_sms} SMs. Set --baseline-sms.")
        for trace_name, trace_s in traces.items():
            yield from (Case((f"curve {curve_name}", f"trace {trace_name}"), curve, trace_s, seed) for seed in seeds)


def made_up_curve(rng: random.Random, baseline_sms: int, spread: float) -> tuple[str, Curve]:
    """Return a shape's name and 2 to 7 SM counts, with the baseline at any place among them."""
    points = rng.randint(2, 7)
    first, bottom = -rng.randrange(points), rng.uniform(-3, 3)
    scale = spread * rng.choice([0.005, 0.01, 0.02, 0.05])
    shapes: dict[str, Callable[[int], float]] = {
        "flat": lambda place: 0,
        "valley": lambda place: math.hypot(1, place - bottom),
        "slope": lambda place: math.copysign(1, bottom) * place / 2,
        "jagged": lambda place: rng.gauss(0, 1),
    }
    name = rng.choice(list(shapes))
    places = range(first, first + points)
    return name, {round(baseline_sms * 1.4**place): math.exp(scale * shapes[name](place)) for place in places}


def made_up_trace(rng: random.Random, job: Job) -> list[float]:
    trace_s, walk, peak, phase = [], 0.0, rng.uniform(5, 40), rng.randrange(job.period)
    for step in range(STEPS):
        walk += rng.gauss(0, job.drift)
        level = walk + job.hump * math.exp(-(((step - peak) / 10) ** 2)) + job.periodic * (step % job.period == phase)
        spike = 1 + 0.1 * 90 ** rng.random() if step == 0 or rng.random() < job.spikes else 1
        trace_s.append(spike * math.exp(level + rng.gauss(0, job.noise) + job.delay * rng.expovariate(1)))
    return trace_s


def made_up(baseline_sms: int, seeds: range) -> Iterator[Case]:
    for name, job in JOBS.items():
        for seed in seeds:
            rng = random.Random(f"{name} {seed}")
            shape, curve = made_up_curve(rng, baseline_sms, job.spread)
            yield Case((f"curve {shape}", f"trace {name}"), curve, made_up_trace(rng, job), 0)


def print_row(name: str, runs: Sequence[tuple[Curve, StepRun]], baseline_sms: int) -> None:
    total = score(runs, baseline_sms)
    switched = [(curve, run) for curve, run in runs if run.num_sms != baseline_sms]
    covered = [
        f"{score(some, baseline_sms).covered:.1%}" if any(run.low is not None for _, run in some) else "-"
        for some in (runs, switched)
    ]
    print(
        f"{name:34}{total.mean_regret:8.2%}{total.mean_steps:7.1f}{total.most_steps:6}{total.mean_lost:6.2f}"
        f"{total.worse:7.1%}{len(switched) / len(runs):10.1%}{covered[0]:>9}{covered[1]:>13}",
        flush=True,
    )


def compare(cases: Sequence[Case], baseline_sms: int, ahead: Sequence[int]) -> None:
    methods: dict[str, Method] = {"blocks": blocks}
    methods |= {f"ours, times read {steps} steps late": partial(replay_steps, ahead=steps) for steps in ahead}
    print(f"{'':34}  regret  steps  most  lost  worse  switched  covered  if switched")
    for name, method in methods.items():
        runs = [(case.curve, method(case.curve, case.trace_s, baseline_sms, case.start)) for case in cases]
        print_row(name, runs, baseline_sms)
        for group in sorted({group for case in cases for group in case.groups}):
            own = [run for run, case in zip(runs, cases, strict=True) if group in case.groups]
            print_row(f"  {group}", own, baseline_sms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path, nargs="?")
    parser.add_argument("--baseline-sms", type=positive, default=24)
    parser.add_argument("--runs", type=positive, default=100, help="of each curve on each trace, or each made-up job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ahead", type=int, nargs="+", default=[0, 3], help="by how many steps times are read late")
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.runs)
    try:
        cases = recorded(args.folder, args.baseline_sms, seeds) if args.folder else made_up(args.baseline_sms, seeds)
        compare(list(cases), args.baseline_sms, args.ahead)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
