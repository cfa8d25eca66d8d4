"""The one answer to "which settings does this dispatch get?", for our layer and for a framework's calls alike.

Ranks of a group with different settings in one call would trap, and their optimizers' hooks need not agree. So only
the group's lead looks for steps. Each of its orders names the dispatch at which all listen next. Nothing here waits
for the device.
"""

import functools
import statistics
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from epautotune.cluster.channel import Orders
from epautotune.live.breakdown import Sampler
from epautotune.live.decider import Lead, Shape, Verdict
from epautotune.live.steps import StepCounter
from epautotune.log import logger
from epautotune.results.cache import digest_of
from epautotune.results.format import Choice, Result, Steps
from epautotune.results.summary import describe
from epautotune.space.settings import Pair
from epautotune.transports.patch import is_capturing
from epautotune.tuning.deaths import MARK
from epautotune.tuning.session import Session
from epautotune.tuning.warmup import Warmup

_NO_STEPS = "no end of a step was seen. Call epautotune.step() on every rank after each optimizer step"
_LONG_STEP = "a step is taking far more calls than usual, as an evaluation does"
_UNHEARD = "a rank did not answer in time, or the job's store was lost"
_CAPTURED = "DeepEP's calls are captured in a CUDA graph. `epautotune compare` can time such steps"
_NO_TURNS = 'the winners would reallocate the buffer at each turn. Tune again with objective = "step"'
_MOST_FORWARDS = 2**14  # in a first step, after which the log says that none has ended
_RETRY_FORWARDS = 64  # after an order that failed, doubled each time


class Order(NamedTuple):
    finalist: int
    listen_at: int  # the forward dispatch at which the next order is given
    eager: bool = False  # or else at the first after a backward pass, if that comes sooner
    begins_step: bool = False  # so no pass is open
    verdict: Verdict | None = None
    doubt: str = ""  # why it is home, whatever the verdict


class Job:
    """What the selectors of one process share: its steps, the sample of its calls, and its part as a group's lead."""

    def __init__(self, device: torch.device, sampler: Sampler) -> None:
        self.counter, self.sampler = StepCounter(), sampler
        self.lead = Lead(device, self.counter)
        self.followers: weakref.WeakSet[Selector] = weakref.WeakSet()

    def forward(self, num_tokens: int, recorded: bool) -> None:
        if self.sampler.sampling:
            self.sampler.arrive()
        if (tokens := self.counter.forward(num_tokens, recorded)) is None:
            return
        self.lead.begin(tokens)
        if self.sampler.begin(self.counter.step):
            for selector in list(self.followers):
                selector.save()

    def close(self) -> None:
        for selector in list(self.followers):
            selector.close()
        self.counter.close()
        self.sampler.close()
        self.lead.notices.withdraw()


class Selector:
    """Holds one shape's settings on one rank. Every rank of the group tells it of the same calls."""

    def __init__(self, device: torch.device, result: Result | None = None, pair: Pair | None = None) -> None:
        self.result = result  # with the settings that hold between trials, and what they gain
        self.pair = self._wanted = pair  # None: the framework's own, before anything is known of them
        self.state = "home"
        self.forwards = self.calls = 0  # dispatches: forward ones, and all
        self._device = device
        self.open = 0  # passes that autograd has recorded and not yet run backward
        self._noted: object = None  # the pair in this process's mark, or False if that is out of date
        self._recomputes: bool | None = None  # not known before the first backward pass
        self._after_backward = self._blamed = False
        self._orders: Orders | None = None
        self._planner: _Planner | None = None
        self._job: Job | None = None
        self._session: Session | None = None
        self.warmup: Warmup | None = None

    def fix(self, result: Result | None, pair: Pair | None) -> None:
        """Run `pair` for good, from the first dispatch at which no pass can be recomputed."""
        self.retire()
        self.result, self._wanted = result, pair
        self.state = "away" if result and pair and pair.num_sms != (result.reference or result).pair.num_sms else "home"
        self.pair = self.pair if self.forwards else pair

    def follow(self, job: Job, session: Session) -> None:
        """Tell the job of this shape's calls, and keep its breakdown with the result."""
        job.followers.add(self)
        self._job, self._session = job, session

    def save(self) -> Path | None:
        """Rewrite the result's file, on the one rank that speaks for this shape."""
        assert self._job and self._session
        if not self.result or not (self._planner.speaks if self._planner else self._session.announced):
            return None
        return self._session.save(self.result.model_copy(update={"breakdown": self._job.sampler.breakdown}))

    def guard(self, tuned: Result, orders: Orders) -> None:
        """Start at home, and obey the guard of the job that it follows."""
        assert self._job and self._session
        self._tuned, self._home = tuned, home_of(tuned)
        self._pairs = [finalist.pair for finalist in tuned.finalists]
        self._heard: tuple[Verdict | None, str] = None, ""
        self._finalist, self._failures = self._home, 0
        self.fix(with_choice(tuned, self._home, Steps()), self._pairs[self._home])
        if len(self._pairs) == 1:
            self.result = with_choice(tuned, 0, Steps(final=True, stopped=_NO_TURNS))
            return
        self._orders, self._order = orders, Order(self._home, self.forwards + 2)
        self._planner = _Planner(self._session, tuned, self._job.lead, self.save) if orders.leads else None
        self.warmup = Warmup(self._session, tuned, self._pairs[self._home]) if tuned.transport.compiles else None

    def retire(self) -> None:
        """Stop taking orders, and drop what would keep this selector alive."""
        if self.warmup:
            self.warmup.close()
        self._orders = self._planner = self.warmup = None

    def backward(self, recomputes: bool) -> None:
        """Count a dispatch of a backward pass, or of a recomputation."""
        self.calls += 1
        self._recomputes, self._after_backward = self._recomputes or recomputes, True
        self.open = max(self.open - (not recomputes), 0)
        if self._job:
            self._job.counter.backward(recomputes)
        if self._planner:
            self._planner.calls += 1

    def forward(self, num_tokens: int, recorded: bool) -> None:
        """Count a forward dispatch, and set `pair` for it. `recorded` says that autograd may run it backward."""
        self.forwards += 1
        self.calls += 1
        if self._job and is_capturing(self._device):  # where even a look at an event is an error
            self._freeze()
        elif self._job:
            self._job.forward(num_tokens, recorded)
        if self._planner:
            self._planner.forward(self._after_backward)
        if self._orders and (self.forwards >= self._order.listen_at or (self._order.eager and self._after_backward)):
            self._listen(self._orders)
        if self.pair is not self._wanted and (not self.open or self._recomputes is False):
            self.pair = self._wanted
        if self.pair is not self._noted or MARK.failed:
            self._note()
        if self._planner:
            self._planner.ran(self._finalist if self.pair is self._wanted else -1)
        self.open += recorded
        self._after_backward = False

    def _note(self) -> None:
        """Name what a death would be blamed on. A trap may surface late, so one turn of the control clears nothing."""
        own, self._noted = self.result and self.result.reference, self.pair
        if self.pair and own and self.pair != own.pair:
            self._blamed = True
            MARK.note(str(self.pair))
        else:
            MARK.note("" if self._blamed and self.state == "home" else None)

    def failed(self) -> None:
        """Take back the count of a forward dispatch that raised, as the other ranks may not have made it."""
        self.forwards -= 1

    def _listen(self, orders: Orders) -> None:
        given = orders.agree(self._planner and self._planner.order(self.forwards, self._finalist, self._home))
        if given:
            order, self._failures = Order(*given), 0
        else:  # on all ranks alike
            listen_at, self._failures = self.forwards + (_RETRY_FORWARDS << self._failures), self._failures + 1
            order = Order(self._home, listen_at, verdict=self._heard[0], doubt=_UNHEARD)
        if self.warmup and not self.warmup.ready(self._pairs[order.finalist]):
            order = order._replace(finalist=self._home)
        self._order, self._finalist, self._wanted = order, order.finalist, self._pairs[order.finalist]
        self.open *= not order.begins_step
        self._hear(order.verdict and Verdict(*order.verdict), order.doubt)

    def _freeze(self) -> None:
        """Capture at home. A graph's replays are not seen, and cannot be changed."""
        if self._orders:
            self._hear(self._heard[0], _CAPTURED)
            self.pair = self._wanted = self._pairs[self._home]
        self.retire()

    def _hear(self, verdict: Verdict | None, doubt: str) -> None:
        if (verdict, doubt) == self._heard:
            return
        self._heard, self._home = (verdict, doubt), verdict.home if verdict else self._home
        self._noted = False
        if verdict and not doubt:
            self.result, self.state = judged(self._tuned, verdict)
        else:
            steps = Steps(final=bool(doubt), stopped=doubt or None)
            self.result, self.state = with_choice(self._tuned, self._home, steps), "home"
        if self._planner:
            self._planner.report(self.result, None if doubt else verdict)

    def close(self) -> None:
        """Go home for good, and say what became of a comparison that is not over."""
        if self._orders:
            if self._planner and (reason := self._planner.close(self.state == "trying")):
                self._hear(None, reason)
            self._wanted = self._pairs[self._home]
            self.retire()
        self._job = self._session = None  # which would keep the job's store alive


class _Planner:
    """On a group's lead: turns the decider's plans into orders, and keeps the log and the files up to date."""

    def __init__(self, session: Session, tuned: Result, lead: Lead, save: Callable[[], Path | None]) -> None:
        self._save, self._stopped = save, False
        self._session, self._tuned, self._lead, self._key = session, tuned, lead, shape_key(tuned)
        self._step = lead.counter.step
        self._lengths = deque[int](maxlen=9)  # of the latest steps, in forward dispatches
        self._forwards = self.calls = self._turns = 0  # so far in this step; turns are from backward to forward
        self._ends_on_backward = False
        self._said: set[object] = set()
        self._last: Verdict | None = None
        if session.cache:
            lead.offer(self._key, functools.partial(self._shape, session.cache.head_start(tuned)))

    def _shape(self, head_start: int | None) -> Shape:
        tuned, home = self._tuned, home_of(self._tuned)
        return Shape(
            self._key,
            [finalist.pair.num_sms for finalist in tuned.finalists],
            [(finalist.time_us or 0) / 1e6 * self.calls / 2 for finalist in tuned.finalists],
            home,
            not tuned.transport.switches_freely(tuned.finalists[0].pair, tuned.finalists[home].pair),
            head_start,
            max(self._session.config.deepep.search.max_steps - 2, 0),
            tuned.transport.compiles,
        )

    @property
    def speaks(self) -> bool:
        """Tell whether this is the job's one rank that logs and saves what becomes of the shape."""
        return bool(self._session.cache) and (self._lead.speaks_for(self._key) or self._stopped)

    def forward(self, after_backward: bool) -> None:
        if self._step != self._lead.counter.step and self._forwards:
            self._lengths.append(self._forwards)
            self._forwards, self.calls, self._ends_on_backward = 0, 0, after_backward
        self._step = self._lead.counter.step
        self._forwards += 1
        self.calls += 1
        self._turns += after_backward

    def ran(self, finalist: int) -> None:
        self._lead.ran[self._key].add(finalist)

    def order(self, now: int, running: int, home: int) -> Order:
        """Say what the forward dispatch `now` runs. Only home may begin in the middle of a step."""
        so_far, later = self._forwards, now + self._forwards // 8 + 1
        if not self._lengths:
            return Order(home, later, doubt=_NO_STEPS * (so_far > _MOST_FORWARDS))
        plan, bound = self._lead.plan(self._key), 3 * statistics.median_low(self._lengths) + 2
        verdict, first = plan and plan.verdict, now - so_far + 1
        home = verdict.home if verdict else home
        if so_far > bound:
            return Order(home, later, so_far < 64 * bound, False, verdict, _LONG_STEP)
        finalist = plan.finalist if plan and (so_far == 1 or running == plan.finalist) else home
        steps = plan.steps if plan and finalist == plan.finalist else 1
        listen_at, eager = first + steps * min(self._lengths), False
        if listen_at <= now:  # steps differ in length, so look wherever this one may end
            listen_at, eager = (first + bound, True) if self._ends_on_backward else (now + 1, False)
        return Order(finalist, listen_at, eager, so_far == 1, verdict, "" if plan else self._lead.failure)

    def report(self, result: Result, verdict: Verdict | None) -> None:
        """Log and save what has changed. One rank of the job does that for a shape."""
        session, steps, last = self._session, result.steps, self._last
        assert steps is not None
        if verdict and (verdict == last or not self._lead.speaks_for(self._key)):
            return
        where = f"step {self._lead.counter.step + 1}: {result.pair.sms_text}"
        if verdict and session.cache:
            self._last = verdict
            if steps.final or not last or verdict.leader != last.leader:
                session.cache.store_head_start(verdict.leader, steps)
            path = self._save() if steps.final or verdict.comparison > 1 else None
            if steps.final and self._is_news(verdict.comparison):
                logger.info("%s. %s Saved to %s", where, describe(steps), path or "no file")
            elif verdict.comparison > 1 and self._is_news(-verdict.comparison):
                logger.info("%s, while comparing again. Steps have changed, so earlier figures no longer hold", where)
        elif steps.stopped and self._is_news(steps.stopped) and self._lead.notices.is_first(steps.stopped):
            say = logger.info if steps.stopped == _LONG_STEP else logger.warning
            say("%s, the job's own count, until steps can be timed: %s", where, steps.stopped)
            if not last and steps.stopped != _LONG_STEP:
                self._stopped = True  # before any rank came to speak for the shape
                self._save()

    def _is_news(self, what: object) -> bool:
        news = what not in self._said
        self._said = {said for said in self._said if isinstance(said, str)} | {what}
        return news

    def close(self, trying: bool) -> str:
        """Return why steps were never compared, if that has not been said."""
        if trying and self._lead.speaks_for(self._key):
            logger.info("the comparison of steps is not over after %d steps", self._lead.counter.step + 1)
        several = self._turns > 1 or self._forwards > 32  # passes, unlike a job that stopped in its first step
        return _NO_STEPS * (several and not self._lengths and not self._lead.counter.marked)


def home_of(tuned: Result) -> int:
    """Return the finalist with the job's own SM count and the best chunks that were confirmed for it."""
    pairs = [finalist.pair for finalist in tuned.finalists]
    return pairs.index(tuned.home.pair) if tuned.home and tuned.home.pair in pairs else 0


def shape_key(tuned: Result) -> str:
    """Name a comparison. Groups that have the same shape and finalists take their turns together."""
    work = tuned.workload
    shape = work and [work.hidden, work.num_experts, work.top_k, work.num_ranks, work.fp8]
    return digest_of([shape, tuned.untried])


def judged(tuned: Result, verdict: Verdict) -> tuple[Result, str]:
    """Return the result and the guard's state that a verdict stands for."""
    steps = Steps.model_validate_json(verdict.steps)
    state = "trying" if not steps.final else "home" if verdict.choice == verdict.home else "away"
    return with_choice(tuned, verdict.choice, steps), state


def with_choice(tuned: Result, choice: int, steps: Steps | None) -> Result:
    """Return the result with a finalist as its winner. The transfer gain holds only for the transfer pick."""
    finalist = tuned.finalists[choice]
    if finalist.pair == tuned.pair:
        return tuned.model_copy(update={"steps": steps})
    chosen = {name: getattr(finalist, name) for name in Choice.model_fields}
    return tuned.model_copy(update=chosen | {"steps": steps, "gain": None, "ranks": []})
