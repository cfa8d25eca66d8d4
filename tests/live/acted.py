"""A job's real selectors, acted out group after group in one thread, on a clock that only the steps move."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from epautotune.cluster import channel
from epautotune.config.schema import DeepEP, Search
from epautotune.live import selector as selecting
from epautotune.live import steps
from epautotune.live.breakdown import Sampler
from epautotune.results.cache import Cache
from tests.tuning.simulated import Workers, tune

CPU = torch.device("cpu")
SEARCH = {"objective": "step", "num_sms": [8, 32], "dispatch_nvl_chunk": [16], "combine_nvl_chunk": [8]}


@functools.cache
def tuned(dim=2048):
    """The baseline has 20 SMs, and the transfer pick 32."""
    return tune(Workers(), SEARCH, cache=False, model={"dim": dim})


def overlapped(num_sms):
    return 1 + num_sms / 40


def exposed(num_sms):
    return 1 + 40 / num_sms


class Job:
    """Groups of one rank. `ran` has the SMs of each step's forward dispatches, for each group."""

    def __init__(self, groups=1, cost_s=overlapped, max_steps=400, **deepep):
        self.now_s, self.cost_s, self.ran, self.saved = 0.0, cost_s, [], []
        self.store, self.optimizers, self.jobs = dist.HashStore(), [], []
        self._deepep = DeepEP(search=Search(max_steps=max_steps), **deepep)
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(steps, "time", SimpleNamespace(perf_counter=lambda: self.now_s)))
        self._patches.enter_context(mock.patch.object(channel, "job_store", lambda: self.store))
        for _ in range(groups):
            self.optimizers.append(optimizer := torch.optim.Optimizer([torch.zeros(3)], {}))
            with mock.patch.object(steps, "register_optimizer_step_post_hook", optimizer.register_step_post_hook):
                self.jobs.append(selecting.Job(CPU, Sampler(CPU, [0], 0, "")))
        self.ranks = self.add_shape(tuned())
        self.others = []

    def add_shape(self, result):
        config, selectors = SimpleNamespace(deepep=self._deepep), []
        for job in self.jobs:
            cache = Cache(self._deepep, result.key)
            selectors.append(selecting.Selector(CPU))
            selectors[-1].follow(job, SimpleNamespace(config=config, cache=cache, save=self.saved.append))
            selectors[-1].guard(result, channel.Orders(self.store, True, 1))
        return selectors

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in (*self.ranks, *self.others, *self.jobs):
            one.close()
        self._patches.close()

    def step(self, calls="ffbbo", without=None):
        """Run a step: `f` is a forward dispatch, `n` one without gradients, `t` one of the other shape, `b` a backward
        one, `o` the optimizers' hooks (`without` one group's), and `s` is `epautotune.step()`."""
        self.ran.append(ran := [set() for _ in self.ranks])
        for call in calls:
            selectors = self.others if call == "t" else self.ranks
            for group, (selector, optimizer) in enumerate(zip(selectors, self.optimizers, strict=True)):
                if call in "fnt":
                    selector.forward(8, recorded=call == "f")
                    ran[group] |= {selector.pair.num_sms} if call != "t" else set()
                elif call == "b":
                    selector.backward(recomputes=False)
                elif call == "s":
                    self.jobs[group].counter.mark()
                elif group != without:
                    for hook in optimizer._optimizer_step_post_hooks.values():
                        hook(optimizer, (), {})
            cost_s = exposed if call == "t" else self.cost_s
            self.now_s += max(cost_s(selector.pair.num_sms) for selector in selectors) / 4 * (call in "fntb")

    def run(self, count=60, calls=lambda step: "ffbbo"):
        for _ in range(count):
            self.step(calls(len(self.ran)))
        return self

    @property
    def steps(self):
        return self.ranks[0].result.steps

    @property
    def now(self):
        """The guard's state and the SMs in force, on which all groups agree."""
        (found,) = {(selector.state, selector.pair.num_sms) for selector in self.ranks}
        return found
