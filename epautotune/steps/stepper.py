"""What every rank does while the finalists take turns: it counts its dispatches, and takes its lead's orders.

Ranks of a group with different settings in one call would trap, and their optimizers' hooks need not agree. So only
the lead looks for steps. Each of its orders names the next dispatch at which all listen, which is once a step when
the steps are regular. Nothing here waits for the device.
"""

import atexit
import contextlib
import json
from collections.abc import Callable

import torch
import torch.distributed as dist

from epautotune.log import logger
from epautotune.results.format import Result, Steps
from epautotune.results.steps import describe, with_choice
from epautotune.space.settings import Pair
from epautotune.steps.board import Order, stop
from epautotune.steps.lead import NO_BOUNDARIES, GroupLead
from epautotune.transports.patch import is_capturing

_CAPTURED = "DeepEP's calls are captured in a CUDA graph. Later starts use the transfer pick"


class Stepper:
    """Gives each step its finalist. `pair` is what a forward dispatch runs, and `result` what is found so far."""

    def __init__(
        self,
        tuned: Result,
        result: Result,
        store: dist.Store,
        device: torch.device,
        lead: GroupLead | None,
        save: Callable[[Result], object],
    ) -> None:
        self.tuned, self.result, self.pair, self.active = tuned, result, result.pair, True
        self._store, self._device, self._lead, self._save = store, device, lead, save
        self.orders = 0  # how often a step began on other settings
        self.turn = 0  # how many comparisons this process began before
        self.for_layer = False  # it counts the dispatches of `setup`'s buffer, and not a framework's
        self._forwards, self._after_backward = 0, False
        self._listen_at, self._unsure = 2, True  # while the lead is unsure, all listen after every backward pass too
        atexit.register(self.close)

    @property
    def step(self) -> int:
        """On a lead: the step to which the next forward dispatch belongs."""
        return self._lead.step + self._lead.boundaries.between_steps if self._lead else 0

    def mark(self) -> None:
        if self._lead and self.active:
            self._lead.boundaries.mark()

    def before_backward(self) -> None:
        """Note a dispatch of a backward pass or of a recomputation."""
        self._after_backward = True
        if self._lead:
            self._lead.boundaries.backward()

    def before_forward(self, num_tokens: int) -> None:
        """Note a forward dispatch, and set `pair` for it. Every rank of the group calls this for the same calls."""
        if is_capturing(self._device):
            self._freeze()
            return
        self._forwards += 1
        listens = self._forwards == self._listen_at or (self._unsure and self._after_backward)
        self._after_backward = False
        try:
            order = self._lead.forward(num_tokens, listens) if self._lead else None
            if listens:
                self._follow(self._exchange(order))
        except dist.DistNetworkError:  # training does not need the store
            self._end(Steps(final=True, stopped="the job's store was lost"), self.pair)

    def _exchange(self, order: Order | None) -> Order:
        key = f"order/{self._forwards}"
        if self._lead:
            self._listen_at, self._unsure = self._lead.boundaries.predict()
            self._store.set(key, json.dumps([order, self._listen_at, self._unsure]))
        else:
            order, self._listen_at, self._unsure = json.loads(self._store.get(key))
        return Order(*order or ())

    def _follow(self, order: Order) -> None:
        if order.finalist is not None:
            self.orders += self.pair != self.tuned.finalists[order.finalist].pair
            self.pair = self.tuned.finalists[order.finalist].pair
            self.result = self.tuned  # an earlier start's choice was another job's
        if order.verdict:
            steps = Steps.model_validate_json(order.verdict)
            self.pair = self.result.pair if order.finalist is None else self.pair
            self._end(steps, self.pair)

    def _freeze(self) -> None:
        """Stay on the settings that the capture began with."""
        order = stop(_CAPTURED)
        if self._lead and self._lead.decider:
            self._lead.decider.stop(order, for_good=True)
        self._end(Steps(final=True, stopped=_CAPTURED), self.pair)

    def _end(self, steps: Steps, pair: Pair) -> None:
        decider = self._lead.decider if self._lead else None
        self._release()
        if steps.stopped and self.result.steps:  # an earlier start's choice stands
            return
        self.result = with_choice(self.tuned, self.tuned.untried.index(pair), steps)
        if decider:
            path, say = self._save(self.result), logger.warning if steps.stopped else logger.info
            when = "as in an earlier start" if decider.recalled else f"step {self.step}"
            say("%s: %d SMs. %s Saved to %s", when, pair.num_sms, describe(steps), path or "no file")

    def _release(self) -> None:
        self.active = False
        atexit.unregister(self.close)
        if self._lead:
            self._lead.close()

    def close(self) -> None:
        """Leave a comparison that is not over, and say what became of it."""
        if not self.active:
            return
        lead, self.pair = self._lead, self.result.pair  # alike on all ranks, whatever the deciding one knows by now
        if lead and (decider := lead.decider):
            with contextlib.suppress(RuntimeError):  # the store may be gone by now
                decider.stop(stop("the rank that timed the steps has stopped"), for_good=False)
            if lead.boundaries.never_found:
                self._end(Steps(final=True, stopped=NO_BOUNDARIES), self.pair)
            elif (record := decider.record) and record.steps.final and not record.steps.stopped:
                self._end(record.steps, self.tuned.finalists[record.winner].pair)
            elif record and not record.steps.final:
                logger.info(
                    "the comparison of steps is not over after %d. A next start goes on from the cache", self.step
                )
        self._release()


def pair_for_framework(pair: Pair, result: Result) -> Pair | None:
    """Return the pair that a framework is given: None for the baseline, unless the user stated that."""
    return None if result.reference and pair == result.reference.pair and result.baseline_source != "config" else pair
