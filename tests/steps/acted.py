"""A job's real steppers, acted out rank after rank in one thread, on a clock that only the steps move."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from epautotune.config.schema import DeepEP
from epautotune.results.cache import Cache
from epautotune.steps import board, boundaries, decider
from epautotune.steps.lead import GroupLead
from epautotune.steps.stepper import Stepper
from tests.tuning.simulated import Workers, tune

SEARCH = {"objective": "step", "num_sms": [8, 32], "dispatch_nvl_chunk": [16], "combine_nvl_chunk": [8]}


@functools.cache
def tuned():
    """The baseline has 20 SMs, and the transfer pick 32."""
    return tune(Workers(), SEARCH, cache=False)


def overlapped(num_sms):
    return 1 + num_sms / 40


class Job:
    """Groups of two ranks. `ran` has the SMs of each step's forward dispatches, for each group."""

    def __init__(self, groups=1, cost_s=overlapped, max_steps=100, **deepep):
        self.now_s, self.cost_s, self.ran, self.saved = 0.0, cost_s, [], []
        self.store, self.groups, self.optimizers = mock.Mock(wraps=dist.HashStore()), [], []
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(
            mock.patch.object(decider, "time", SimpleNamespace(perf_counter=lambda: self.now_s))
        )
        self._patches.enter_context(mock.patch.object(board, "_PATIENCE_S", 0.05))
        result, cpu, plan = tuned(), torch.device("cpu"), board.Board(self.store, "plan")
        cache = Cache(DeepEP(**deepep), result.key)
        job = decider.Job(cache, "command", cache.step_records("command"), max_steps)
        for group in range(groups):
            self.optimizers.append(optimizer := torch.optim.Optimizer([torch.zeros(3)], {}))
            with mock.patch.object(boundaries, "register_optimizer_step_post_hook", optimizer.register_step_post_hook):
                lead = GroupLead(plan, None if group else decider.Decider(result, job, plan, cpu, 0), 0)
            store = mock.Mock(wraps=dist.HashStore())
            self.groups.append([Stepper(result, result, store, cpu, one, self.saved.append) for one in (lead, None)])
        self.ranks = [stepper for group in self.groups for stepper in group]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stepper in self.ranks:
            stepper.close()
        self._patches.close()

    def step(self, calls="ffbbo", without=None):
        """Run forward and backward dispatches, optimizers' hooks but for one group, and `epautotune.step()`."""
        self.ran.append(ran := [set() for _ in self.groups])
        for call in calls:
            for stepper in (stepper for stepper in self.ranks if stepper.active):
                {"f": lambda s=stepper: s.before_forward(8), "b": stepper.before_backward, "s": stepper.mark}.get(
                    call, lambda: None
                )()
            for group, optimizer in enumerate(self.optimizers):
                for hook in optimizer._optimizer_step_post_hooks.values() if call == "o" and group != without else ():
                    hook(optimizer, (), {})
            for seen, (lead, other) in zip(ran, self.groups, strict=True):
                assert lead.pair == other.pair, "the ranks of a group differ"
                seen |= {lead.pair.num_sms} if call == "f" else set()
            self.now_s += max(self.cost_s(stepper.pair.num_sms) for stepper in self.ranks) / 4 * (call in "fb")

    def run(self, calls=lambda step: "ffbbo", most=110):
        while any(stepper.active for stepper in self.ranks) and len(self.ran) < most:
            self.step(calls(len(self.ran)))
        return self

    @property
    def steps(self):
        return self.ranks[0].result.steps

    @property
    def ended_on(self):
        assert not any(stepper.active for stepper in self.ranks)
        (num_sms,) = {stepper.pair.num_sms for stepper in self.ranks}
        return num_sms
