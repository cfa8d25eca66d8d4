"""The strategies by name."""

from epautotune.search.adaptive import Adaptive
from epautotune.search.frugal import Frugal
from epautotune.search.grid import Grid
from epautotune.search.pick import conclude
from epautotune.search.problem import Outcome, OutOfTime, Problem, Timer

STRATEGIES: dict[str, type[Adaptive | Grid]] = {"adaptive": Adaptive, "grid": Grid}


def search(strategy: str, problem: Problem, timer: Timer) -> Outcome:
    """Run a strategy. The same samples always lead to the same requests, so stored samples can resume it."""
    kind = Frugal if problem.costly and strategy == "adaptive" else STRATEGIES[strategy]
    runners, finished = [kind(part, timer) for part in (problem.parts() if kind is Adaptive else [problem])], True
    try:
        for runner in runners:
            runner.run()
    except OutOfTime:
        finished = False
    return conclude(problem, {s: time_us for runner in runners for s, time_us in runner.times_us().items()}, finished)
