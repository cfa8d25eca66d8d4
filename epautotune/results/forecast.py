"""How long a tune will take, from its counts of rounds and compiles."""

from typing import NamedTuple

from epautotune.search.problem import Problem
from epautotune.search.strategies import most_counts, most_trials
from epautotune.space.settings import OPS
from epautotune.space.target import Target

HOOK_BUDGET_S = 300  # of a tune that a job waits for, unless its config gives one
_LAST_ROUNDS = 100  # to confirm and soak


class Forecast(NamedTuple):
    trials: int  # at most, unless some fail
    compiles: int  # likewise, on each rank
    rounds: int  # of an op's checked calls. On simulated workers it is within about a factor of 2

    @classmethod
    def of(cls, problem: Problem, target: Target, strategy: str) -> "Forecast":
        candidates = problem.candidates
        trials = most_trials(problem) if problem.costly else {op: len(candidates[op]) for op in OPS}
        counts = {op: len({setting.num_sms for setting in candidates[op]}) for op in OPS}
        counts = {op: most_counts(problem, op) for op in OPS} if problem.costly else counts
        compiles = sum(target.transport.kernels(target, op).total(trials[op], counts[op]) for op in OPS)
        # The adaptive search walks along the axes, so its cost grows with their lengths and not with their product.
        values = {(op, item) for op in OPS for setting in candidates[op] for item in setting.axes.items()}
        timed = sum(trials.values()) if strategy == "grid" else min(sum(trials.values()), len(values))
        return cls(sum(trials.values()), compiles, _LAST_ROUNDS + timed * (problem.warmup + problem.repeat))

    def seconds(self, round_s: float, compile_s: float) -> float:
        return self.rounds * round_s + self.compiles * compile_s

    def __str__(self) -> str:
        return f"about {self.rounds:,} rounds of calls" + f" and up to {self.compiles} compiles" * bool(self.compiles)
