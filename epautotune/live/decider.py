"""The job's one decider, which times the steps and posts each shape's plan, and the groups' leads, which read it."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from epautotune.cluster.channel import Notices
from epautotune.cluster.guest import passing_signals
from epautotune.live.steps import Moment, StepCounter
from epautotune.results.format import Gain, StepPoint, Steps
from epautotune.search.guard import WARMUP_STEPS, Estimate, Guard

_STALE_READS = 3  # of one plan, a step or more apart, after which the decider is taken to have stopped


class Shape(NamedTuple):
    """What the decider must know of a shape. Finalists are counted as in its result."""

    key: str
    num_sms: list[int]
    transfer_s: list[float]  # in a step, by the times at start-up
    home: int
    reallocates: bool  # between the baseline and home, so that home is the control
    head_start: int | None
    max_steps: int
    slow_starts: bool


class Verdict(NamedTuple):
    choice: int
    home: int
    leader: int  # the finalist that a restart should prove first
    comparison: int  # how many have begun
    steps: str  # `Steps`, as JSON


class Plan(NamedTuple):
    finalist: int
    steps: int  # for which that holds, this one included
    verdict: Verdict


class _Guarded:
    """A shape's guard, in the result's numbering of finalists."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self.first = shape, int(shape.reallocates)
        home, head_start = shape.home - self.first, shape.head_start - self.first if shape.head_start else None
        control = home if shape.reallocates else 0
        self.guard = Guard(shape.num_sms[self.first :], control, home, shape.max_steps, head_start, shape.slow_starts)
        self.weight_s = shape.transfer_s[0]
        self._shown: tuple[object, str] = None, ""

    def verdict(self) -> Verdict:
        guard = self.guard
        if self._shown[0] is not (source := guard.comparing or guard.estimates):
            self._shown = source, (Steps() if guard.comparing else self._steps()).model_dump_json(exclude_none=True)
        choice, home, leader = (self.first + place for place in (guard.choice, guard.home, guard.leader))
        return Verdict(choice, home, leader, guard.comparisons, self._shown[1])

    def _steps(self) -> Steps:
        guard, shape = self.guard, self._shape
        step_s, value, low, high, rounds = guard.estimates[guard.choice]
        estimates = [estimate._asdict() for estimate in [Estimate()] * self.first + guard.estimates]
        transfer_s = shape.transfer_s[self.first + guard.choice]
        gain = {"value": value, "low": low, "high": high, "rounds": rounds}
        return Steps(
            final=True,
            count=guard.steps + WARMUP_STEPS,
            step_s=step_s,
            baseline_step_s=guard.estimates[guard.control].step_s,
            gain=Gain.model_validate(gain) if guard.proof else None,
            transfer_share=min(transfer_s / step_s, 1) if transfer_s and step_s else None,
            points=[StepPoint(num_sms=sms, **one) for sms, one in zip(shape.num_sms, estimates, strict=True)],
        )


class Decider:
    """Plans one step ahead, so that no lead has to wait for it. One shape at a time takes turns."""

    def __init__(self, board: Notices, device: torch.device, step: int) -> None:
        self._board, self._device, self._step = board, device, step
        self._shapes: dict[str, _Guarded] = {}
        self._plans: dict[int, dict[str, int]] = {step: {}}  # by step: the finalists that guards have asked for
        self._unread = deque[tuple[Moment, Moment, int, dict[str, bool]]]()
        self._began = Moment(device)

    def begin(self, step: int, tokens: int, ran: dict[str, set[int]]) -> None:
        """Take the times that the device has by now, and plan the step after this. `ran` is of the step before."""
        now = Moment(self._device)
        for ended in range(self._step, step):
            plan = self._plans.pop(ended, {})
            usable = {key: step == self._step + 1 and ran.get(key, {one}) == {one} for key, one in plan.items()}
            self._unread.append((self._began, now, tokens, usable))
        self._step, self._began = step, now
        while self._unread and self._unread[0][1].has_passed():
            start, end, tokens, usable = self._unread.popleft()
            for key, as_planned in usable.items():
                self._shapes[key].guard.record(end.since_s(start) if as_planned else None, max(tokens, 1))
        for shape in (Shape(*entry) for entry in self._board.entries("shapes")):
            if shape.key not in self._shapes:
                self._shapes[shape.key] = _Guarded(shape)
        for ahead in (step, step + 1):
            if ahead not in self._plans:
                self._plans[ahead] = self._plan()
        self._board.post("plan", [step, {key: self._posted(key, one) for key, one in self._shapes.items()}])

    def _plan(self) -> dict[str, int]:
        busy = [key for key, shape in self._shapes.items() if shape.guard.busy]
        asked = [max(busy, key=lambda key: self._shapes[key].weight_s)] if busy else self._shapes
        return {key: self._shapes[key].first + self._shapes[key].guard.next() for key in asked}

    def _posted(self, key: str, shape: _Guarded) -> list[Any]:
        verdict = shape.verdict()
        finalists = [self._plans[step].get(key, verdict.choice) for step in (self._step, self._step + 1)]
        return [*finalists, shape.guard.quiet, verdict]


class Lead:
    """Follows the job's steps and plans, in a process that is the first rank of one or more expert-parallel groups."""

    def __init__(self, device: torch.device, counter: StepCounter) -> None:
        self.counter, self.notices, self._device = counter, Notices("steps"), device
        self.ran: defaultdict[str, set[int]] = defaultdict(set)  # by shape: this step's finalists
        self.failure = ""  # why there is no plan
        self._board: Notices | None = None
        self._decider: Decider | None = None
        self._shapes: dict[str, Callable[[], Shape]] = {}  # by key, until they are on the board
        self._own: set[str] = set()  # the shapes that this process speaks for
        self._offset = 0  # from this process's count of steps to the decider's
        self._read: tuple[int, int, dict[str, Any]] = -1, -1, {}  # at which step, and what was posted
        self._stale = 0

    def offer(self, key: str, shape: Callable[[], Shape]) -> None:
        """Have a shape compared from the next step on. `shape()` is called then, when a step's calls are known."""
        self._shapes[key] = shape

    def speaks_for(self, key: str) -> bool:
        return key in self._own

    def begin(self, tokens: int) -> None:
        """Note the start of a step, and the tokens of the one before."""
        ran, self.ran = self.ran, defaultdict(set)
        if self._shapes or self._decider or (ran and not self._board):  # another group may have offered its shape
            self._decide(tokens, ran)

    @passing_signals()
    def _decide(self, tokens: int, ran: dict[str, set[int]]) -> None:
        try:
            self._join()
            if self._decider:
                self._decider.begin(self.counter.step, tokens, ran)
        except (RuntimeError, ArithmeticError, ValueError) as error:  # training needs no comparison
            self._decider, self.failure = None, f"the comparison failed ({str(error).partition(chr(10))[0]})"

    def _join(self) -> None:
        if self._board is None:
            name, decides = self.notices.claim("decider")
            self._board = self.notices.under(name)
            if decides:
                self._decider, self._offset = Decider(self._board, self._device, self.counter.step), 0
        while self._shapes:
            key, shape = self._shapes.popitem()
            if self._board.claim(key)[1]:
                self._board.append("shapes", shape())
                self._own.add(key)

    @passing_signals()
    def plan(self, key: str) -> Plan | None:
        """Return what this step should run, if the decider has said so. Where it has stopped, `failure` says why."""
        counted = self.counter.step
        if self._board and self._read[0] != counted:
            try:
                now, shapes = self._board.read("plan") or (-1, {})
            except RuntimeError:
                now, shapes = self._read[1], {}
            self._stale = self._stale + 1 if now == self._read[1] else 0
            self._read = counted, now, shapes
        _, now, shapes = self._read
        if self._stale >= _STALE_READS:
            self.failure = self.failure or "the rank that times the steps has stopped"
        if key not in shapes or self._stale >= _STALE_READS:
            return None
        self.failure = ""
        # Ranks in lockstep are at most a step ahead of the decider, so any other count is wrong.
        step = min(max(counted + self._offset, now), now + 1)
        if not self.counter.overdue:  # or else the counter may yet mend itself, as after a skipped update
            self._offset = step - counted
        this, following, quiet, verdict = shapes[key]
        if step == now and this != following:
            return Plan(this, 1, Verdict(*verdict))
        return Plan(following, now + 2 + quiet - step, Verdict(*verdict))


def posted_verdict(key: str) -> Verdict | None:
    """Read a shape's verdict, on a rank that has no dispatches to hear of it at."""
    notices = Notices("steps")
    with contextlib.suppress(RuntimeError):  # the store may be gone by now
        posted = notices.under(str(notices.read("decider"))).read("plan")
        return Verdict(*posted[1][key][-1]) if posted and key in posted[1] else None
    return None
