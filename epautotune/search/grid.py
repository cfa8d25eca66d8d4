"""Times every candidate in full."""

from epautotune.search.lattice import Lattice, in_turns, spread
from epautotune.search.pick import conclude
from epautotune.search.problem import Outcome, OutOfTime, Problem, Timer
from epautotune.search.statistic import estimate
from epautotune.space.settings import Setting


def grid(problem: Problem, timer: Timer) -> Outcome:
    times_us: dict[Setting, float] = {}
    try:
        for setting in _order(problem):
            if samples := timer.sample(setting, problem.warmup, problem.repeat):
                times_us[setting] = estimate(samples)
    except OutOfTime:
        return conclude(problem, times_us, finished=False)
    return conclude(problem, times_us, finished=True)


def _order(problem: Problem) -> list[Setting]:
    """Useful wherever it is cut: the defaults, then SM counts under the cap, with the ops taking turns."""
    lattices = [Lattice(candidates) for candidates in problem.candidates.values()]
    counts = sorted({num_sms for lattice in lattices for num_sms in lattice.at})
    allowed = [num_sms for num_sms in counts if problem.allows(num_sms)]
    order = list(problem.default.values())
    for num_sms in spread(allowed) + counts[len(allowed) :]:
        order += in_turns(lattice.at.get(num_sms, []) for lattice in lattices)
    return list(dict.fromkeys(order))
