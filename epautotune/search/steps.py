"""Chooses among a few finalists by the time of the job's own steps. docs/search.md gives the method."""

import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from epautotune.search.step_model import StepModel

WARMUP_STEPS = 2  # of each run of the job
_LEAST_STEPS = 2  # usable ones, before a finalist is dropped
_LEAST_STEPS_TO_STOP = 4  # of the leader and the baseline
_LEAST_GAIN = 0.001  # that is worth leaving the baseline for
_STEP_PRICE = 0.00005  # the expected regret that is worth one more step
_INTERVAL = 2.4  # in deviations; more than the usual 2, as the best of several is reported
_EARLY_PROOF = 3.5  # a stricter test while steps remain, as it is tried after every one
_PROOF_WORTH = 0.5  # the chance that more steps prove a gain
_PERIODS = (2, 3, 4, 5, 10)  # of logging, garbage collection and the like


class Step(NamedTuple):
    """One step of the job. `time_s` is None if it cannot be used, and `size` is its tokens."""

    finalist: int
    time_s: float | None
    size: float = 1.0


RESTART = Step(-1, None)  # in a history, between two runs of the job


class Estimate(NamedTuple):
    """One finalist against the baseline. `gain` is the share of the baseline's step time saved."""

    step_s: float | None
    gain: float | None
    low: float | None
    high: float | None
    steps: int  # usable ones


class StepOutcome(NamedTuple):
    winner: int  # the baseline, unless it is beaten beyond noise
    final: bool
    steps: int
    estimates: list[Estimate]  # by finalist


class StepComparison:
    """Gives each step a finalist until one is chosen. `next` may run any number of steps ahead of `record`.

    Args:
        num_sms: Each finalist's SM count. Two may have the same.
        baseline: The index of what the job would run untuned.
        max_steps: The most steps in all, those of `history` included.
        history: The `history` of an earlier run of the job, to go on from.
        slow_starts: Whether a finalist's first step in each run loads or compiles kernels.
    """

    def __init__(
        self,
        num_sms: Sequence[int],
        baseline: int,
        max_steps: int = 100,
        history: Sequence[Step] = (),
        slow_starts: bool = False,
    ) -> None:
        self.history: list[Step] = []
        self._finalists, self._baseline = range(len(num_sms)), baseline
        self._max_steps, self._slow_starts = max_steps, slow_starts
        self._model = StepModel(num_sms)
        self._random = random.Random(len(history))
        self._steps = 0  # handed out
        self._usable = [0] * len(num_sms)
        self._run: list[int] = []  # the finalist of each recorded step since the last restart
        self._latest: list[tuple[int, float]] = []  # the usable times of the last run that had any
        self._run_is_timed = False
        self._pending = deque[int]()
        self._contenders: list[int] = []
        self._round: list[int] = []  # the contenders yet to have their turn
        self._turns = Counter[tuple[int, int, int]]()  # by finalist, period and phase
        self._final: StepOutcome | None = None
        for entry in history:
            step = Step(*entry)
            if step != RESTART:
                self._steps += 1
            self._take(step)
        if self._run:
            self._take(RESTART)
        self._review()

    def next(self) -> int | None:
        """Return the finalist for the next step, or None once the choice is final."""
        if self._steps >= self._max_steps:
            self._finish()
        if self._final:
            return None
        position = len(self._run) + len(self._pending)
        self._pending.append(self._baseline if position < WARMUP_STEPS else self._take_turn(position))
        self._steps += 1
        return self._pending[-1]

    def record(self, time_s: float | None, size: float = 1.0) -> None:
        """Take the time of the oldest step not yet recorded: None if it cannot be used. `size` is its tokens."""
        finalist = self._pending.popleft()
        usable = time_s is not None and 0 < time_s < math.inf and 0 < size < math.inf
        self._take(Step(finalist, time_s, size) if usable else Step(finalist, None))
        if not self._final:
            self._review()

    def outcome(self) -> StepOutcome:
        """Return the choice so far. A final one no longer changes."""
        if self._final:
            return self._final
        estimates = self._estimates()
        proven = [
            (-gain, finalist)
            for finalist, (_, gain, low, _, steps) in enumerate(estimates)
            if gain and low and low > 0 and gain >= _LEAST_GAIN and steps >= _LEAST_STEPS
        ]
        return StepOutcome(min(proven)[1] if proven else self._baseline, False, self._steps, estimates)

    def _take(self, step: Step) -> None:
        self.history.append(step)
        if step == RESTART:
            self._model.restart()
            self._run, self._run_is_timed = [], False
            return
        finalist, time_s, size = step
        cold = len(self._run) < WARMUP_STEPS or (self._slow_starts and finalist not in self._run)
        self._run.append(finalist)
        self._model.advance()
        if cold or time_s is None or min(time_s, size) <= 0:
            return
        if not self._run_is_timed:
            self._latest, self._run_is_timed = [], True
        self._latest.append((finalist, time_s))
        self._usable[finalist] += 1
        self._model.observe(finalist, time_s, size)

    def _review(self) -> None:
        self._contenders = self._worth_a_step()
        if not self._contenders or self._steps - len(self._pending) >= self._max_steps:
            self._finish()

    def _finish(self) -> None:
        self._final = self.outcome()._replace(final=True)

    def _worth_a_step(self) -> list[int]:
        """Return the finalists whose next steps could still change the choice. A dropped one can come back."""
        baseline, usable = self._baseline, self._usable
        leader = int(self._model.effects().argmin())
        regrets = self._model.regrets(leader)
        rivals = {
            finalist
            for finalist in self._finalists
            if finalist != leader
            and (usable[finalist] < _LEAST_STEPS or regrets[finalist] > _STEP_PRICE * usable[finalist])
        }
        if leader != baseline:
            saving, deviation = (figures[leader] for figures in self._model.savings(baseline))
            unproven = saving < _EARLY_PROOF * deviation and _PROOF_WORTH * saving > _STEP_PRICE * usable[baseline]
            if unproven or usable[baseline] < _LEAST_STEPS_TO_STOP:
                rivals.add(baseline)
        if not rivals and usable[leader] < _LEAST_STEPS_TO_STOP:
            # Steps of one finalist alone say nothing under drift.
            rivals = set(sorted(set(self._finalists) - {leader}, key=regrets.__getitem__)[-1:])
        return sorted(rivals | {leader}) if rivals else []

    def _take_turn(self, position: int) -> int:
        """Pick from the current round the contender that has least often had this place in any short cycle."""
        self._round = [finalist for finalist in self._round if finalist in self._contenders] or self._contenders[:]
        phases = [(period, position % period) for period in _PERIODS]

        def excess(finalist: int) -> float:
            turns = sum(self._turns[finalist, 2, phase] for phase in (0, 1))
            return sum(self._turns[finalist, period, phase] - turns / period for period, phase in phases)

        finalist = min(self._round, key=lambda finalist: excess(finalist) + self._random.random() / 2)
        self._round.remove(finalist)
        self._turns.update((finalist, *phase) for phase in phases)
        return finalist

    def _estimates(self) -> list[Estimate]:
        if not self._latest:
            return [Estimate(None, None, None, None, 0) for _ in self._finalists]
        savings, deviations = (figures.tolist() for figures in self._model.savings(self._baseline))
        baseline_s = median(time_s * math.exp(savings[finalist]) for finalist, time_s in self._latest)
        estimates = []
        for saving, deviation, steps in zip(savings, deviations, self._usable, strict=True):
            if steps and self._usable[self._baseline]:
                gain, low, high = (1 - math.exp(-saving - side * _INTERVAL * deviation) for side in (0, -1, 1))
                estimates.append(Estimate(baseline_s * (1 - gain), gain, low, high, steps))
            else:
                estimates.append(Estimate(None, None, None, None, steps))
        return estimates
