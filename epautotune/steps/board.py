"""Where the one deciding rank posts which finalist each step takes, and the groups' leads read it."""

import json
import time
from typing import NamedTuple

import torch.distributed as dist

from epautotune.results.format import Steps

LEAD_IN = 2  # steps on the starting settings: the job is told from others after the first, and plans run one ahead
_PATIENCE_S = 10  # for a plan that a job in lockstep has posted a whole step earlier
OUT_OF_STEP = "the groups do not see the same steps. Call epautotune.step() on every rank after each optimizer step"


class Order(NamedTuple):
    """What a step runs."""

    finalist: int | None = None  # None: what the job started on
    verdict: str | None = None  # `Steps` as JSON, once the choice is final


class Board(NamedTuple):
    store: dist.Store
    key: str

    def post(self, first_step: int, plan: list[Order]) -> None:
        self.store.set(self.key, json.dumps([first_step, plan]))

    def read(self, step: int) -> Order:
        """Return a step's order. A group that is not in step with the deciding rank is told to leave."""
        deadline_s = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline_s:
            first_step, plan = self._posted()
            if step < first_step + len(plan) or plan[-1].verdict:
                return plan[min(max(step - first_step, 0), len(plan) - 1)]
            time.sleep(0.002)
        return stop(OUT_OF_STEP)

    def last(self) -> Order:
        return self._posted()[1][-1]

    def _posted(self) -> tuple[int, list[Order]]:
        text = self.store.compare_set(self.key, "", "")  # a read that cannot block
        first_step, plan = json.loads(text) if text else (0, [()])
        return first_step, [Order(*order) for order in plan]

    def join(self) -> None:
        self.store.add(f"{self.key}/groups", 1)

    def report(self, step: int, doubled: bool) -> None:
        """Say that this group has begun a step, and whether the one before looked like two."""
        self.store.add(f"{self.key}/began/{step}/{doubled}", 1)

    def all_agree(self, step: int) -> bool:
        reports = max(self.store.add(f"{self.key}/began/{step}/{doubled}", 0) for doubled in (False, True))
        return reports >= self.store.add(f"{self.key}/groups", 0)


def stop(reason: str) -> Order:
    return Order(None, Steps(final=True, stopped=reason).model_dump_json())
