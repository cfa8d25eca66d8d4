"""epautotune replay: scores the shipped search on a recorded sweep."""

import argparse
import json
from collections import Counter
from statistics import fmean
from typing import Any

from epautotune.cli.options import positive
from epautotune.errors import InputError
from epautotune.search.pick import edges
from epautotune.search.replay import NOISE, ReplayTimer, recorded_problem
from epautotune.search.strategies import STRATEGIES, search
from epautotune.space.settings import Setting
from epautotune.sweeps.sweep import read_sweep

_PICKS_SHOWN = 5


def _share(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to below 1, such as 0.03")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP.csv", help="recorded timings, as `import` writes them")
    parser.add_argument("--strategy", choices=list(STRATEGIES), default="adaptive", help="(default: %(default)s)")
    parser.add_argument("--runs", type=positive, default=1, help="searches, each with fresh noise (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each later run adds 1 (default: 0)")
    parser.add_argument("--noise", type=_share, default=NOISE, help="of one call (default: %(default)s)")
    parser.add_argument("--max-sms", type=positive, help="pick under this cap (default: none)")
    parser.add_argument(
        "--sm-tolerance", type=_share, default=0.0, help="the time that fewer SMs may cost (default: 0)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every run")


def run(args: argparse.Namespace) -> int:
    times_us, timed = read_sweep(args.sweep)
    problem = recorded_problem(times_us, args.max_sms, args.sm_tolerance)
    allowed = [setting for setting in sorted(times_us) if problem.allows(setting.num_sms)]
    if not allowed:
        raise InputError(f"{args.sweep}: no row has num_sms of {args.max_sms} or less. Raise --max-sms.")
    best = min(allowed, key=times_us.__getitem__)

    def describe(setting: Setting) -> dict[str, Any]:
        return {
            **{name: value or None for name, value in setting.knobs.items()},
            "time_us": times_us[setting] if timed else None,
            "regret": times_us[setting] / times_us[best] - 1,
        }

    runs, picks = [], Counter[Setting]()
    for seed in range(args.seed, args.seed + args.runs):
        timer = ReplayTimer(times_us, seed, args.noise)
        pick = search(args.strategy, problem, timer).pick
        assert pick, "a replay has no failures and no deadline"
        picks[pick.settings[best.op]] += 1
        runs.append({"seed": seed, **describe(pick.settings[best.op]), "calls": timer.calls})
    regret, calls = (fmean(entry[key] for entry in runs) for key in ("regret", "calls"))
    grid_calls = len(times_us) * (problem.warmup + problem.repeat)

    if args.json:
        summary = {"mean_regret": regret, "mean_calls": calls, "grid_calls": grid_calls, "best": describe(best)}
        print(json.dumps({"strategy": args.strategy, "points": len(times_us), **summary, "runs": runs}, indent=2))
        return 0
    print(f"{args.strategy}, replayed on {len(times_us)} recorded settings")
    print(f"best    {_knobs(best)}" + (f", {times_us[best]:g} us" if timed else ""))
    for setting, count in picks.most_common(_PICKS_SHOWN):
        print(f"picked  {_knobs(setting)} in {count} of {args.runs} runs, regret {describe(setting)['regret']:.2%}")
    print(f"mean    regret {regret:.2%} after {calls:.0f} calls; the grid takes {grid_calls / calls:.1f}x as many")
    for sentence in edges(problem, {best.op: picks.most_common(1)[0][0]}, lambda op, axis: axis):
        print(f"note    {sentence}")
    return 0


def _knobs(setting: Setting) -> str:
    return str(setting).removeprefix(f"{setting.op} ")
