"""epautotune replay: scores the shipped search on a recorded sweep, or the step comparison on recorded steps."""

import argparse
import json
from collections import Counter
from statistics import fmean
from typing import Any

from epautotune.cli.options import positive
from epautotune.errors import InputError
from epautotune.search.problem import edges
from epautotune.search.replay import NOISE, WORSE, ReplayTimer, recorded_problem, replay_steps, score
from epautotune.search.strategies import STRATEGIES, search
from epautotune.space.settings import Setting
from epautotune.sweeps.sweep import read_curve, read_sweep, read_trace

_PICKS_SHOWN = 5
_MOST_SM_COUNTS = 32  # 100 steps cannot compare more
_SEARCH_DEFAULTS = {"strategy": "adaptive", "noise": NOISE, "sm_tolerance": 0.0, "compiles": False}


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to below 1, such as 0.03")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP.csv", help="recorded timings, as `import` writes them")
    parser.add_argument("--strategy", choices=list(STRATEGIES), help="(default: %(default)s)")
    parser.add_argument("--runs", type=positive, default=1, help="searches, each with fresh noise (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each later run adds 1 (default: 0)")
    parser.add_argument("--noise", type=share, help="of one call (default: %(default)s)")
    parser.add_argument("--max-sms", type=positive, help="pick under this cap (default: none)")
    parser.add_argument("--sm-tolerance", type=share, help="the time that fewer SMs may cost (default: 0)")
    parser.add_argument("--compiles", action="store_true", help="search as where each new setting costs a compile")
    parser.add_argument("--json", action="store_true", help="print JSON, with every run")
    parser.add_argument("--step-times", metavar="TRACE.csv", help="compare steps on these; SWEEP.csv has whole steps")
    parser.add_argument("--baseline-sms", type=positive, help="the job's own SM count, with --step-times")
    parser.set_defaults(**_SEARCH_DEFAULTS)


def run(args: argparse.Namespace) -> int:
    if (args.step_times is None) != (args.baseline_sms is None):
        raise InputError("--step-times and --baseline-sms go together. Give both or neither.")
    return _replay_search(args) if args.step_times is None else _replay_steps(args)


def _replay_search(args: argparse.Namespace) -> int:
    times_us, timed = read_sweep(args.sweep)
    problem = recorded_problem(times_us, args.max_sms, args.sm_tolerance, args.compiles and args.strategy != "grid")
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
        runs.append({"seed": seed, **describe(pick.settings[best.op]), "calls": timer.calls, "trials": timer.trials})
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
    if args.compiles:
        print(f"tried   at most {max(entry['trials'] for entry in runs)} settings")
    for sentence in edges(problem, {best.op: picks.most_common(1)[0][0]}, lambda op, axis: axis):
        print(f"note    {sentence}")
    return 0


def _curve(args: argparse.Namespace) -> dict[int, float]:
    """Return the step time of each SM count that takes part. The baseline does, whatever the cap."""
    curve = read_curve(args.sweep)
    if args.baseline_sms not in curve:
        counts = ", ".join(map(str, curve))
        raise InputError(f"{args.sweep}: no row has the baseline's {args.baseline_sms} SMs. Choose one of {counts}.")
    curve = {sms: curve[sms] for sms in curve if sms <= (args.max_sms or sms) or sms == args.baseline_sms}
    if not 2 <= len(curve) <= _MOST_SM_COUNTS:
        raise InputError(
            f"{args.sweep}: a comparison needs 2 to {_MOST_SM_COUNTS} SM counts, not {len(curve)}. "
            "Change the rows or --max-sms."
        )
    return curve


def _replay_steps(args: argparse.Namespace) -> int:
    for name, default in _SEARCH_DEFAULTS.items():
        if getattr(args, name) != default:
            raise InputError(f"--{name.replace('_', '-')} has no meaning with --step-times. Leave it out.")
    if args.seed < 0:
        raise InputError("with --step-times, --seed is the trace's first row to use. Give 0 or more.")
    curve, trace_s = _curve(args), read_trace(args.step_times)
    seeds = range(args.seed, args.seed + args.runs)
    try:
        runs = [replay_steps(curve, trace_s, args.baseline_sms, seed) for seed in seeds]
    except InputError as error:
        raise InputError(f"{args.step_times}: {error}") from None
    scores = [score([(curve, entry)], args.baseline_sms) for entry in runs]
    total = score([(curve, entry) for entry in runs], args.baseline_sms)
    gains = {num_sms: 1 - time_us / curve[args.baseline_sms] for num_sms, time_us in curve.items()}
    best = min(curve, key=curve.__getitem__)
    if args.json:
        entries = [
            {"seed": seed, "regret": own.mean_regret, "steps": own.most_steps, "lost": own.mean_lost, **entry._asdict()}
            for seed, entry, own in zip(seeds, runs, scores, strict=True)
        ]
        summary = {"points": len(curve), "baseline_sms": args.baseline_sms, **total._asdict()}
        print(json.dumps({**summary, "best": {"num_sms": best, "gain": gains[best]}, "runs": entries}, indent=2))
        return 0
    print(f"{len(curve)} SM counts against a baseline of {args.baseline_sms}, replayed on recorded step times")
    print(f"best    {best} SMs, gain {gains[best]:.2%}")
    for num_sms, count in Counter(entry.num_sms for entry in runs).most_common(_PICKS_SHOWN):
        print(f"picked  {num_sms} SMs in {count} of {args.runs} runs, gain {gains[num_sms]:.2%}")
    print(f"mean    regret {total.mean_regret:.2%} after {total.mean_steps:.0f} steps, {total.mean_lost:.1f} lost")
    print(f"worse   more than {WORSE:.1%} slower than the baseline in {total.worse:.0%} of runs")
    print(f"covered the reported interval held the true gain in {total.covered:.0%} of runs")
    return 0


def _knobs(setting: Setting) -> str:
    return str(setting).removeprefix(f"{setting.op} ")
