"""The guard: which finalist each step runs, so that a job is never left slower than its own settings.

A search names a leader. Fresh steps must then prove it against the control, which is the job's own settings. It stays
for as long as audits and the level of step times agree with that proof. docs/contributing/search.md gives the method.
"""

import math
import random
from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from epautotune.search.problem import CONFIDENCE, EARLY_CONFIDENCE, LOOKS, paired_gain
from epautotune.search.step_model import SizeCurve, StepModel

WARMUP_STEPS = 2  # at home, before the guard is asked: one shows where steps end, and plans run one ahead
MAX_STEPS = 400
_SEARCH_SHARE = 0.35  # of a comparison's steps, at most. The rest are for the proof
_LEAST_STEPS = 2  # usable ones, before a finalist is dropped
_STEP_PRICE = 0.00003  # the expected regret that is worth one more step
_PERIODS = (2, 3, 4, 5, 10)  # of logging, garbage collection and the like
_LEAST_GAIN = 0.002  # that is worth leaving home for
_LIKELY = 0.8  # the confidence for a step towards the job's own settings, which can do no harm
_INTERVAL = 2.6  # in deviations, for the judge's confidence
_LEASE = 40  # the most steps for which a choice is promised, so that the ranks need not ask
_AUDIT_LEASES, _AUDIT_ROUNDS = 8, 8  # between two audits, and the most of one
_SUDDEN = 0.012  # a rise of step time, beyond half of the noise and of the gain, that sets off an audit
_RECENT, _EARLIER = 8, 32  # steps whose medians are compared to find a sudden change
_NEW_WORKLOAD = 0.25  # a change of step time, in the logarithm, after which another finalist may be the best


_Timed = tuple[float, float]  # a step's seconds, and its batch's size


class Estimate(NamedTuple):
    """One finalist against the control. `gain` is the share of the control's step time that it saves."""

    step_s: float | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    steps: int = 0  # usable ones


class _Search:
    """Gives turns to the finalists whose next steps could still change the leader."""

    def __init__(self, count: int, model: StepModel, rng: random.Random) -> None:
        self._model, self._random, self.usable = model, rng, [0] * count
        self._contenders = list(range(count))
        self._round: list[int] = []  # the contenders yet to have their turn
        self._turns = Counter[tuple[int, int, int]]()  # by finalist, period and phase

    def next(self, step: int) -> int:
        """Pick from the current round the contender that has least often had this place in any short cycle."""
        self._round = [finalist for finalist in self._round if finalist in self._contenders] or self._contenders[:]
        phases = [(period, step % period) for period in _PERIODS]

        def excess(finalist: int) -> float:
            turns = sum(self._turns[finalist, 2, phase] for phase in (0, 1))
            return sum(self._turns[finalist, period, phase] - turns / period for period, phase in phases)

        finalist = min(self._round, key=lambda finalist: excess(finalist) + self._random.random() / 2)
        self._round.remove(finalist)
        self._turns.update((finalist, *phase) for phase in phases)
        return finalist

    @property
    def leader(self) -> int:
        return int(self._model.effects().argmin())

    def is_over(self) -> bool:
        """Drop the finalists that are not worth a step, and tell whether only the leader is left. They can return."""
        leader = self.leader
        regrets = self._model.regrets(leader)
        self._contenders = [
            finalist
            for finalist, steps in enumerate(self.usable)
            if finalist == leader or steps < _LEAST_STEPS or regrets[finalist] > _STEP_PRICE * steps
        ]
        if len(self._contenders) == 1 and self.usable[leader] <= _LEAST_STEPS:
            # Steps of one finalist alone say nothing under drift.
            self._contenders += sorted(set(range(len(regrets))) - {leader}, key=regrets.__getitem__)[-1:]
        return len(self._contenders) == 1


class _Rounds:
    """Pairs of neighbouring steps, one on a finalist and one on the control, in random order."""

    def __init__(self, finalist: int, control: int, rng: random.Random) -> None:
        self.finalist, self._control, self._random = finalist, control, rng
        self.times_s = deque[tuple[_Timed, _Timed]](maxlen=LOOKS[-1])
        self.steps = 0  # that are recorded
        self._turns: list[int] = []
        self._open: list[tuple[int, _Timed | None]] = []

    def next(self, step: int) -> int:
        if not self._turns:  # each order once in two rounds, which cancels drift
            first, second = self._random.sample([self.finalist, self._control], 2)
            self._turns = [first, second, second, first]
        return self._turns.pop()

    def record(self, finalist: int, timed: _Timed | None) -> bool:
        """Take a step's time, and tell whether it completes a round."""
        self.steps += 1
        self._open.append((finalist, timed))
        if len(self._open) < 2:
            return False
        times_s, self._open = dict(self._open), []
        own_s, control_s = times_s[self.finalist], times_s[self._control]
        if own_s and control_s:
            self.times_s.append((own_s, control_s))
        return bool(own_s and control_s)


class Guard:
    """Gives each step a finalist, for as long as the job runs. `next` may run any number of steps ahead of `record`.

    Args:
        num_sms: Each finalist's SM count. Two may have the same.
        control: The finalist that every other is measured against.
        home: The finalist that runs when nothing has shown a gain.
        max_steps: The most steps of one comparison.
        head_start: An earlier start's choice, which is proved before anything is searched.
        slow_starts: Whether a finalist's first step loads or compiles kernels.
    """

    def __init__(
        self,
        num_sms: Sequence[int],
        control: int = 0,
        home: int = 0,
        max_steps: int = MAX_STEPS,
        head_start: int | None = None,
        slow_starts: bool = False,
    ) -> None:
        self._num_sms, self.control, self._max_steps = num_sms, control, max_steps
        self.home = self.choice = self._last = home
        self.quiet = 0  # further steps that are promised the finalist of the last
        self.comparisons = 0  # that have begun
        self.estimates = [Estimate() for _ in num_sms]
        self.proof: _Rounds | None = None  # of the choice's gain, to which audits add
        self._random = random.Random(0)
        self._cold = set(range(len(num_sms))) - {home} if slow_starts else set()
        self._pending = deque[tuple[int, _Search | _Rounds | None]]()
        self._trial: _Search | _Rounds | None = None
        self._audit: _Rounds | None = None
        self._level = deque[float](maxlen=_RECENT + _EARLIER)  # logarithms of the choice's latest step times
        self._step = self._rested = self._audited = self._audit_steps = self._least_rounds = 0
        self._usual, self._sizes = 0.0, SizeCurve()
        self._compare(head_start)

    @property
    def comparing(self) -> bool:
        return self._trial is not None

    @property
    def busy(self) -> bool:
        """Tell whether it needs steps in which nothing else changes."""
        return self.comparing or self._audit is not None

    @property
    def leader(self) -> int:
        """The finalist that is being proved, or else the choice."""
        return self._trial.finalist if isinstance(self._trial, _Rounds) else self.choice

    def next(self) -> int:
        """Return the finalist for the next step."""
        self._step += 1
        trial = None
        if self.quiet:
            self.quiet -= 1
        else:
            trial = self._next_trial()
            self._last = trial.next(self._step) if trial else self.choice
            if not (trial or self.busy):  # a young choice is the likeliest to need a second look
                self.quiet = min((self._step - self._rested) // 2, _LEASE - 1)
        self._pending.append((self._last, trial))
        return self._last

    def _next_trial(self) -> _Search | _Rounds | None:
        if self._trial and self.steps >= self._max_steps:
            self._run_out()
        if self._trial:
            self.steps += 1
            return self._trial
        if self.choice != self.control and self._step >= self._audited + _AUDIT_LEASES * _LEASE:
            self._start_audit(1)
        self._audited = self._step if self._audit else self._audited
        if self._audit and self._audit_steps:
            self._audit_steps -= 1
            return self._audit
        return None

    def record(self, time_s: float | None, size: float = 1.0) -> None:
        """Take the time of the oldest step not yet recorded: None if it cannot be used. `size` is its tokens."""
        finalist, trial = self._pending.popleft()
        if finalist in self._cold or not (time_s and 0 < time_s < math.inf and 0 < size < math.inf):
            time_s = None
        self._cold.discard(finalist)
        if trial and trial is self._trial:
            self._model.advance()
            if time_s:
                self._model.observe(finalist, time_s, size)
                self._timed.append((finalist, time_s))
                self._sizes = self._model.size_curve()
        timed = (time_s, size) if time_s else None
        if trial is None:
            if timed and finalist == self.choice and not self.comparing:
                self._watch(math.log(self._sizes.at_usual_s(*timed)))
        elif isinstance(trial, _Search):
            trial.usable[finalist] += time_s is not None
            most = max(_SEARCH_SHARE * self._max_steps, 2 * len(trial.usable))
            if trial is self._trial and (trial.is_over() or self.steps >= most):
                self._prove(trial.leader)
        elif trial is self._audit:
            self._audited_step(trial, finalist, timed)
        elif trial is self._trial and trial.record(finalist, timed) and len(trial.times_s) in LOOKS:
            self._judge(trial)

    def _gain(self, rounds: _Rounds, confidence: float = CONFIDENCE) -> tuple[float, float, float]:
        own_s, control_s = ([self._sizes.at_usual_s(*one[side]) for one in rounds.times_s] for side in (0, 1))
        return paired_gain(own_s, control_s, confidence)

    def _compare(self, head_start: int | None) -> None:
        """Go home, and begin a comparison."""
        self.comparisons += 1
        self.choice, self.proof, self._audit, self.steps = self.home, None, None, 0
        self._model, self._searched = StepModel(self._num_sms), False
        self._timed: list[tuple[int, float]] = []
        if head_start is None or head_start == self.control:
            self._search()
        else:
            self._prove(head_start)

    def _search(self) -> None:
        self._searched, self._trial = True, _Search(len(self._num_sms), self._model, self._random)
        for finalist, _ in self._timed:
            self._trial.usable[finalist] += 1

    def _prove(self, finalist: int) -> None:
        """Try a finalist against the control. With none left to try, home must at least not lose to it."""
        finalist = self.home if finalist == self.control else finalist
        if finalist == self.control:
            self._rest(None)
        else:
            self._trial = _Rounds(finalist, self.control, self._random)

    def _judge(self, rounds: _Rounds) -> None:
        gain, low, _ = self._gain(rounds, EARLY_CONFIDENCE)
        high = self._gain(rounds, _LIKELY)[2]
        if low > 0 and gain >= _LEAST_GAIN:
            self._rest(rounds)
        elif high < _LEAST_GAIN or len(rounds.times_s) == LOOKS[-1]:
            if rounds.finalist == self.home and high < 0:
                self.home = self.choice = self.control
            if not self._searched:
                self._search()
            elif rounds.finalist == self.home:
                self._rest(None)
            else:
                self._prove(self.home)

    def _run_out(self) -> None:
        """End a comparison that has had its steps."""
        rounds = self._trial if isinstance(self._trial, _Rounds) and self._trial.times_s else None
        gain, low, _ = self._gain(rounds, EARLY_CONFIDENCE) if rounds else (0, 0, 0)
        self._rest(rounds if low > 0 and gain >= _LEAST_GAIN else None)

    def _rest(self, proof: _Rounds | None) -> None:
        self._trial, self.proof, self.choice = None, proof, proof.finalist if proof else self.home
        self._rested = self._audited = self._step
        self._level.clear()
        # From the proof, or a change just as it ends would be taken for the usual level.
        self._level.extend(math.log(self._sizes.at_usual_s(*own)) for own, _ in (proof.times_s if proof else ()))
        self._usual = median(self._level) if proof else 0.0
        self._estimate()

    def _watch(self, log_s: float) -> None:
        """Compare again once steps have become slower at a stroke, or very different by any path."""
        self._level.append(log_s)
        if len(self._level) < 2 * _RECENT:
            if len(self._level) == _RECENT:
                self._usual = self._usual or median(self._level)
            return
        level = list(self._level)
        earlier, recent = median(level[:-_RECENT]), median(level[-_RECENT:])
        noise = median(abs(one - other) for one, other in pairwise(level))
        if abs(median(level[-2 * _RECENT :]) - self._usual) > _NEW_WORKLOAD + 2 * noise:
            self._compare(None)
        elif self.choice != self.control:
            gain = self.estimates[self.choice].gain if self.proof else 0
            if recent - earlier > _SUDDEN + ((gain or 0) + noise) / 2:
                self._start_audit(2)

    def _start_audit(self, rounds: int) -> None:
        if not self._audit:
            self._audit = _Rounds(self.choice, self.control, self._random)
            self._least_rounds, self._audit_steps = rounds, 2 * rounds

    def _audited_step(self, audit: _Rounds, finalist: int, timed: _Timed | None) -> None:
        """End an audit that agrees with the proof. One that does not goes on, until it is plain which is right."""
        audit.record(finalist, timed)
        if audit.steps % 2:
            return
        claimed, rounds = self._gain(self.proof)[0] if self.proof else 0.0, len(audit.times_s)
        last = audit.steps >= 2 * _AUDIT_ROUNDS
        gain, low, high = self._gain(audit, CONFIDENCE if last else _LIKELY) if rounds else (claimed, -1, 1)
        agrees = abs(gain - claimed) <= claimed / 4 + _LEAST_GAIN
        if gain < 0 and rounds > 1 and self._gain(audit, _LIKELY)[2] < claimed / 2:
            self._compare(None if self.proof else self.choice)
        elif not last and (rounds < self._least_rounds or not agrees):
            self._audit_steps += 0 if agrees and audit.steps < 2 * self._least_rounds else 2 + 2 * (not agrees)
        elif not agrees and (gain < 0 or not low <= claimed <= high):
            self._compare(self.choice)
        else:
            self._audit = None
            while self._least_rounds > 1 and len(self._level) > _RECENT:  # the rise was the machine's
                self._level.popleft()
            if self.proof:
                self.proof.times_s += audit.times_s
                self._estimate()

    def _estimate(self) -> None:
        """Give the search's figures to the finalists, and those of its proof to the choice."""
        counts = Counter(finalist for finalist, _ in self._timed)
        self.estimates = [Estimate(steps=counts[finalist]) for finalist in range(len(self._num_sms))]
        if not counts[self.control]:
            return
        savings, deviations = (figures.tolist() for figures in self._model.savings(self.control))
        control_s = median(time_s * math.exp(savings[finalist]) for finalist, time_s in self._timed)
        for finalist, steps in counts.items():
            margin = _INTERVAL * deviations[finalist]
            gain, low, high = (1 - math.exp(-savings[finalist] - side * margin) for side in (0, -1, 1))
            if self.proof and finalist == self.choice:
                # As wide as the one that ended the proof, since a proof ends at a lucky moment.
                (gain, low, high), steps = self._gain(self.proof, EARLY_CONFIDENCE), len(self.proof.times_s)
            self.estimates[finalist] = Estimate(control_s * (1 - gain), gain, low, high, steps)
