"""Prints the regret and calls of the adaptive search, the plain grid, and random search and TPE at equal calls.

python benchmarks/search.py FOLDER

FOLDER holds sweep CSVs, or chunks/ and sms/ folders of them, from which joint landscapes are composed as well.
"""

import argparse
import importlib.util
import random
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from landscapes import Times, composed

from epautotune.cli.options import positive
from epautotune.errors import InputError
from epautotune.search.problem import estimate
from epautotune.search.replay import ReplayTimer, recorded_problem
from epautotune.search.strategies import search
from epautotune.space.settings import Setting
from epautotune.sweeps.sweep import read_sweep

SAMPLES = 2  # for each trial of random search and TPE


class Run(NamedTuple):
    times_us: Times
    timer: ReplayTimer
    seed: int
    calls: int  # what the adaptive search took with this seed


class Score(NamedTuple):
    regret: float
    calls: float


def adaptive(run: Run) -> Setting:
    pick = search("adaptive", recorded_problem(run.times_us), run.timer).pick
    assert pick
    return pick.settings["dispatch"]


def plain_grid(run: Run) -> Setting:
    return min(run.times_us, key=lambda setting: fmean(run.timer.sample(setting, 5, 10)))


def random_search(run: Run) -> Setting:
    """Time every setting once in random order, and then round again."""
    order = random.Random(run.seed).sample(sorted(run.times_us), len(run.times_us))
    samples: dict[Setting, list[float]] = {}
    while run.timer.calls < run.calls:
        order.append(setting := order.pop(0))
        samples.setdefault(setting, []).extend(run.timer.sample(setting, 0, SAMPLES))
    return min(samples, key=lambda setting: estimate(samples[setting]))


def tpe(run: Run) -> Setting:
    """Run Optuna's TPE with each axis as an ordered integer. A gap in the grid costs no calls."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = {axis: sorted({getattr(setting, axis) for setting in run.times_us}) for axis in min(run.times_us).axes}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=run.seed))
    samples: dict[Setting, list[float]] = {}
    while run.timer.calls < run.calls:
        trial = study.ask()
        knobs = {axis: values[trial.suggest_int(axis, 0, len(values) - 1)] for axis, values in axes.items()}
        setting = Setting.of("dispatch", **knobs)
        if setting in run.times_us:
            samples.setdefault(setting, []).extend(run.timer.sample(setting, 0, SAMPLES))
            study.tell(trial, estimate(samples[setting]))
        else:
            study.tell(trial, float("inf"))
    return min(samples, key=lambda setting: estimate(samples[setting]))


RIVALS: dict[str, Callable[[Run], Setting]] = {"grid": plain_grid, "random": random_search, "tpe": tpe}


def score(times_us: Times, seeds: int, rivals: Sequence[str]) -> list[Score]:
    """Score the adaptive search, then each rival."""
    best_us, scores, budgets = min(times_us.values()), [], [0] * seeds
    for method in [adaptive, *(RIVALS[name] for name in rivals)]:
        runs = [Run(times_us, ReplayTimer(times_us, seed), seed, budgets[seed]) for seed in range(seeds)]
        regret = fmean(times_us[method(run)] / best_us - 1 for run in runs)
        if method is adaptive:
            budgets = [run.timer.calls for run in runs]
        scores.append(Score(regret, fmean(run.timer.calls for run in runs)))
    return scores


def print_table(title: str, sweeps: Iterable[tuple[str, Times]], seeds: int, rivals: Sequence[str]) -> None:
    def line(label: str, points: int, scores: Sequence[Score]) -> None:
        cells = "".join(f"{regret:10.2%}{calls:8.0f}" for regret, calls in scores)
        print(f"{points:7}{cells}{15 * points / scores[0].calls:8.1f}x  {label}", flush=True)

    print(f"{title}: mean regret and calls over {seeds} seeds")
    print(" points" + "".join(f"{name:>18}" for name in ["adaptive", *rivals]) + "    fewer")
    rows, points = [], 0
    for name, times_us in sweeps:
        rows.append(score(times_us, seeds, rivals))
        points += len(times_us)
        line(name, len(times_us), rows[-1])
    totals = [
        Score(fmean(s.regret for s in column), sum(s.calls for s in column)) for column in zip(*rows, strict=True)
    ]
    line("all: mean regret, total calls", points, totals)
    print(
        f"{'':7}" + "".join(f"{max(s.regret for s in column):10.2%}{'':8}" for column in zip(*rows, strict=True)),
        end="",
    )
    print(f"{'':11}the worst sweep\n")


def read_folder(folder: Path) -> dict[str, Times]:
    return {path.stem: read_sweep(path).times_us for path in sorted(folder.glob("*.csv"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--seeds", type=positive, default=100, help="for each sweep (default: %(default)s)")
    parser.add_argument("--rivals", nargs="*", choices=list(RIVALS), default=list(RIVALS), help="(default: all)")
    parser.add_argument("--only", choices=["recorded", "composed"], help="print one of the two tables")
    args = parser.parse_args()
    try:
        sweeps = read_folder(args.folder) or read_folder(args.folder / "chunks")
        curves = read_folder(args.folder / "sms")
        if not sweeps or (args.only == "composed" and not curves):
            raise InputError(f"{args.folder}: holds neither sweep CSVs nor chunks/ and sms/ folders of them.")
    except InputError as error:
        parser.error(str(error))
    if "tpe" in args.rivals and not importlib.util.find_spec("optuna"):
        print("TPE is left out: it needs `pip install optuna`.", file=sys.stderr)
        args.rivals.remove("tpe")
    if args.only != "composed":
        print_table("Recorded sweeps", sweeps.items(), args.seeds, args.rivals)
    if args.only != "recorded" and curves:
        print_table("Composed landscapes, not measured jointly", composed(sweeps, curves), args.seeds, args.rivals)


if __name__ == "__main__":
    main()
