"""The one rank that times the job's steps, plans the finalists' turns and keeps the record."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from epautotune.log import logger
from epautotune.results.cache import Cache
from epautotune.results.format import FORMAT, Gain, Result, StepPoint, Steps
from epautotune.results.steps import StepRecord
from epautotune.search.steps import Step, StepComparison
from epautotune.steps.board import LEAD_IN, OUT_OF_STEP, Board, Order, stop
from epautotune.steps.boundaries import CallCounts

_MOST_AHEAD = 2  # steps by which this host can lead another in a job whose devices are in lockstep


class _Moment:
    """When the device reaches this point. The host runs ahead, and its clock would blur a step into the next."""

    def __init__(self, device: torch.device) -> None:
        self._host_s = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def since_s(self, earlier: "_Moment") -> float:
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._host_s - earlier._host_s


class _Ended(NamedTuple):
    start: _Moment
    end: _Moment
    tokens: int
    usable: bool


class Job(NamedTuple):
    """What the deciding rank knows at the start."""

    cache: Cache
    command: str  # a digest of what started the job, and of the finalists
    records: list[StepRecord]  # of earlier starts by that command
    max_steps: int


class Decider:
    def __init__(self, result: Result, job: Job, board: Board, device: torch.device, first_step: int) -> None:
        self._result, self._job, self._board, self._device, self._first_step = result, job, board, device, first_step
        self._plan = [Order()] * LEAD_IN
        self._unread: deque[_Ended] = deque()
        self._comparison: StepComparison | None = None
        self._began: _Moment | None = None
        self._usual = CallCounts()  # the step with the fewest forward dispatches for each backward one
        self._writer = ThreadPoolExecutor(1)  # a slow disk must not count as step time
        self._writable = True
        self.record: StepRecord | None = None
        self.recalled = False  # the choice is an earlier start's
        board.post(first_step, self._plan)

    def step_ended(self, counts: CallCounts, as_planned: bool, parameters: int) -> None:
        """Take the times that the device has by now, and plan the step after the one that begins."""
        if self._plan[-1].verdict:
            return
        now, usual = _Moment(self._device), self._usual
        # A group that misses a step is on other settings, and the times would be of a mixture.
        due = len(self._plan) - 1 - _MOST_AHEAD
        if due >= LEAD_IN and not self._board.all_agree(self._first_step + due):
            self.stop(stop(OUT_OF_STEP), for_good=False)
            return
        evaluated = counts.forwards * usual.backwards > usual.forwards * counts.backwards
        self._usual = usual if evaluated else counts
        if self._began is None:
            self._begin(counts, parameters)
        elif len(self._plan) > LEAD_IN + 1:
            self._unread.append(_Ended(self._began, now, counts.tokens, as_planned and not evaluated))
        self._began = now
        self._plan.append(self._next())
        self._board.post(self._first_step, self._plan)

    def _begin(self, counts: CallCounts, parameters: int) -> None:
        job = {
            "command": self._job.command,
            "dispatches": counts.backwards or counts.forwards,
            "parameters": parameters,
        }
        fresh = StepRecord(format=FORMAT, key=self._job.cache.key, job=job)
        self.record = next((record for record in self._job.records if record.job == job), fresh)
        self.recalled = self.record.settles(self._job.max_steps)
        if self.recalled:
            return
        if self.record.history:
            logger.info("going on from step %d of an earlier start's comparison", len(self.record.history))
        self._comparison = StepComparison(
            [finalist.pair.num_sms for finalist in self._result.finalists],
            baseline=0,
            max_steps=max(self._job.max_steps - LEAD_IN, 0),
            history=[Step(*step) for step in self.record.history],
            slow_starts=self._result.transport.compiles,
        )

    def _next(self) -> Order:
        assert self.record is not None
        if comparison := self._comparison:
            while self._unread and self._unread[0].end.has_passed():
                start, end, tokens, usable = self._unread.popleft()
                comparison.record(end.since_s(start) if usable else None, max(tokens, 1))
            finalist = comparison.next()
            self._keep(self._progress(comparison, self.record, final=finalist is None))
            if finalist is not None:
                return Order(finalist)
        return Order(None if self.record.steps.stopped else self.record.winner, self.record.steps.model_dump_json())

    def _progress(self, comparison: StepComparison, record: StepRecord, final: bool) -> StepRecord:
        winner, _, count, estimates = comparison.outcome()
        finalists, (step_s, value, low, high, timed) = self._result.finalists, estimates[winner]
        transfer_us = finalists[winner].time_us  # of a forward and a backward pass
        transfer_s = transfer_us and transfer_us / 1e6 * (self._usual.forwards + self._usual.backwards) / 2
        steps = Steps(
            final=final,
            count=count + LEAD_IN,
            step_s=step_s,
            baseline_step_s=estimates[0].step_s,
            gain=Gain.model_validate({"value": value, "low": low, "high": high, "rounds": timed}) if winner else None,
            transfer_share=min(transfer_s / step_s, 1) if transfer_s and step_s else None,
            points=[
                StepPoint(num_sms=f.pair.num_sms, **e._asdict()) for f, e in zip(finalists, estimates, strict=True)
            ],
        )
        found = {"winner": winner, "steps": steps, "history": list(comparison.history)}
        return record.model_copy(update=found | {"cut_short": steps.count >= self._job.max_steps})

    def _keep(self, record: StepRecord) -> None:
        self.record = record
        self._writer.submit(self._write, record)

    def _write(self, record: StepRecord) -> None:
        self._writable = self._writable and self._job.cache.store_steps(record)  # which would warn at every step

    def stop(self, order: Order, for_good: bool) -> None:
        """End the comparison for all groups. `for_good` keeps later starts of the job from trying again."""
        if self._plan[-1].verdict:
            return
        self._plan.append(order)
        if for_good and self.record and order.verdict:
            self._keep(self.record.model_copy(update={"steps": Steps.model_validate_json(order.verdict)}))
        self._board.post(self._first_step, self._plan)

    def close(self) -> None:
        self._writer.shutdown()
