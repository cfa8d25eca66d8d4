"""Prints the regret and the trials of the search for transports that compile, on DeepEP 2.x's SM counts.

python benchmarks/compiles.py [FOLDER]

The curves are made up. FOLDER adds recorded sweeps: on their own SM counts, and interpolated onto the built-in ones,
of which the search can try only some.

python -m benchmarks.compiles --stages 8

This times a pipeline's restart on the test double of Hybrid-EP instead, against the same job without the switch.
"""

import argparse
import contextlib
import math
import random
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import numpy as np

from epautotune.cli.options import positive
from epautotune.search.problem import Problem
from epautotune.search.replay import ReplayTimer, recorded_problem
from epautotune.search.strategies import search
from epautotune.space.settings import OPS, Setting
from epautotune.sweeps.sweep import read_sweep

SM_COUNTS, BASELINES, TOLERANCE = (4, 8, 12, 16, 24, 32, 48, 64), (6, 10, 14, 20, 22, 28, 40, 64), 0.03
# Of the SM count over the one where the curve turns, and of a steepness from 0.1 to 0.6.
SHAPES: dict[str, Callable[[float, float], float]] = {
    "levels off at once": lambda x, steep: max(1, 1 / x),
    "levels off slowly": lambda x, steep: (1 + x ** (-1 / steep)) ** steep,
    "valley": lambda x, steep: 1 + steep * abs(math.log(x)),
    "still rising": lambda x, steep: x**-steep,
}
Case = tuple[Problem, dict[Setting, float]]


def made_up(shape: str, seed: int) -> Case:
    chance = random.Random(seed)
    turn, steep, baseline = 4 * 15 ** chance.random(), chance.uniform(0.1, 0.6), chance.choice(BASELINES)
    return on_built_in_counts(lambda num_sms: SHAPES[shape](num_sms / turn, steep), baseline)


def interpolated(times_us: dict[Setting, float], seed: int) -> Case:
    """Join a sweep's points in log-log. Above them it is level, and below them half the SMs take twice as long."""
    counts, logs = np.log(sorted((setting.num_sms, time_us) for setting, time_us in times_us.items())).T

    def curve(num_sms: int) -> float:
        return math.exp(np.interp(math.log(num_sms), counts, logs) + max(counts[0] - math.log(num_sms), 0))

    return on_built_in_counts(curve, BASELINES[seed % len(BASELINES)])


def on_built_in_counts(curve: Callable[[int], float], baseline: int) -> Case:
    candidates = {op: [Setting(op, num_sms) for num_sms in sorted({*SM_COUNTS, baseline})] for op in OPS}
    times_us = {s: curve(s.num_sms) for op in OPS for s in candidates[op]}
    return Problem(candidates, {op: Setting(op, baseline) for op in OPS}, None, TOLERANCE, costly=True), times_us


def print_row(label: str, cases: Iterable[Case]) -> None:
    regrets, trials = [], []
    for seed, (problem, times_us) in enumerate(cases):
        timer = ReplayTimer(times_us, seed)
        pick = search("adaptive", problem, timer).pick
        assert pick
        regrets.append(fmean(times_us[setting] for setting in pick.settings.values()) / min(times_us.values()) - 1)
        trials.append(timer.trials // len(problem.candidates))
    over = fmean(regret > TOLERANCE for regret in regrets)
    print(f"{fmean(regrets):8.2%}{max(regrets):8.2%}{over:8.0%}{max(trials):8}  {label}", flush=True)


def time_restart(stages: int, kernel_s: float, steps: int = 12) -> None:
    """Fill a cache, in which home has another chunk than the job and three finalists have other SM counts."""
    from tests.support.deep_ep_env import CallLog, double_env
    from tests.support.pipeline import keys, plant_finalists, train
    from tests.support.ranks import Ranks

    one_stage, ranks = (Ranks(size, double_env() | {"TEST_GROUP_TIMEOUT_S": "600"}) for size in (2, 2 * stages))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(ranks.stop)
        stack.callback(one_stage.stop)
        one_stage.run(train, "hybrid", {}, keys(folder), 1)
        plant_finalists("hybrid", folder, (16, 32, 48), kernel_s)
        print(f"| {steps} steps | Step 1, s | Longest later step, s | All, s | Kernels a rank |\n|---|---|---|---|---|")
        for label, deepep in (("restart under the switch", keys(folder)), ("the job alone", None)):
            env = (log := CallLog(folder)).env | {"DEEP_EP_STANDIN_COMPILE_S": str(kernel_s)}
            pid, times = ranks.run(train, "hybrid", env, deepep, steps, timeout_s=3600)[0]
            first, *later = (step.ended - step.began for step in times)
            kernels = len(log.events("compile", pid=pid))
            print(f"| {label} | {first:.0f} | {max(later):.0f} | {first + sum(later):.0f} | {kernels} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path, nargs="?")
    parser.add_argument("--seeds", type=positive, default=100, help="for each row (default: %(default)s)")
    parser.add_argument("--stages", type=positive, help="of the pipeline, with two ranks each")
    parser.add_argument("--kernel-s", type=float, default=7, help="that a compile takes (default: %(default)s)")
    args = parser.parse_args()
    if args.stages:
        time_restart(args.stages, args.kernel_s)
        return
    print("  regret   worst over 3%  counts")
    for path in sorted(args.folder.glob("*.csv")) if args.folder else ():
        times_us = dict(read_sweep(path).times_us)
        print_row(path.stem, [(recorded_problem(times_us, None, TOLERANCE, costly=True), times_us)] * args.seeds)
        print_row(f"{path.stem}, interpolated", (interpolated(times_us, seed) for seed in range(args.seeds)))
    for shape in SHAPES:
        print_row(f"made up: {shape}", (made_up(shape, seed) for seed in range(args.seeds)))


if __name__ == "__main__":
    main()
