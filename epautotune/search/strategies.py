"""The strategies by name."""

from epautotune.search.adaptive import Adaptive
from epautotune.search.grid import Grid
from epautotune.search.pick import conclude
from epautotune.search.problem import Outcome, OutOfTime, Problem, Timer

STRATEGIES: dict[str, type[Adaptive | Grid]] = {"adaptive": Adaptive, "grid": Grid}


def search(strategy: str, problem: Problem, timer: Timer) -> Outcome:
    """Run a strategy. The same samples always lead to the same requests, so stored samples can resume it."""
    runner = STRATEGIES[strategy](problem, timer)
    try:
        runner.run()
    except OutOfTime:
        return conclude(problem, runner.times_us(), finished=False)
    return conclude(problem, runner.times_us(), finished=True)
