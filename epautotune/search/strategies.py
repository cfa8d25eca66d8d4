"""The strategies by name."""

from collections.abc import Callable

from epautotune.search.adaptive import adaptive
from epautotune.search.grid import grid
from epautotune.search.problem import Outcome, Problem, Timer

STRATEGIES: dict[str, Callable[[Problem, Timer], Outcome]] = {"adaptive": adaptive, "grid": grid}


def search(strategy: str, problem: Problem, timer: Timer) -> Outcome:
    """The same samples always lead to the same requests, so stored samples can resume a search."""
    return STRATEGIES[strategy](problem, timer)
