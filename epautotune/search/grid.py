"""Times every candidate in full."""

from epautotune.search.lattice import Lattice, in_turns, sm_order
from epautotune.search.problem import Problem, Timer
from epautotune.search.statistic import estimate
from epautotune.space.settings import Setting


class Grid:
    def __init__(self, problem: Problem, timer: Timer) -> None:
        self._problem, self._timer = problem, timer
        self._samples: dict[Setting, list[float]] = {}

    def run(self) -> None:
        """Start with the defaults, then SM counts under the cap, so that a run is useful wherever it is cut."""
        problem = self._problem
        lattices = [Lattice(candidates) for candidates in problem.candidates.values()]
        order = list(problem.default.values())
        for num_sms in sm_order({num_sms for lattice in lattices for num_sms in lattice.at}, problem.allows):
            order += in_turns(lattice.at.get(num_sms, []) for lattice in lattices)
        for setting in dict.fromkeys(order):
            self._samples[setting] = self._timer.sample(setting, problem.warmup, problem.repeat)

    def times_us(self) -> dict[Setting, float]:
        return {setting: estimate(samples) for setting, samples in self._samples.items() if samples}
