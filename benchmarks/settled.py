"""What a job asks of its store once the guard has made its choice.

Run from the repository's root: python -m benchmarks.settled [RANKS ...]

Every rank has the product's selector, orders and sampler, on one store in memory and a simulated clock. There are no
threads: a rank that would wait runs the next rank of its group instead. No kernel runs.
"""

import argparse
import gc
import logging
import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch.distributed as dist

from epautotune.cluster import channel
from epautotune.config.schema import DeepEP
from epautotune.live import steps
from epautotune.live.breakdown import Sampler
from epautotune.live.selector import Job, Selector
from epautotune.results.cache import Cache
from tests.live.acted import CPU, exposed, tuned

GROUP_SIZE, SETTLED, STEPS, NOISE = 8, 60, 700, 0.005


class Emulation:
    def __init__(self) -> None:
        self.store, self.operations, self.now_s = dist.HashStore(), 0, 0.0
        self.due: list[tuple[Selector, Job]] = []  # the ranks of a group that are yet to make this step

    def run_due(self) -> None:
        while self.due:
            selector, job = self.due.pop()
            job.counter.mark()
            selector.forward(8, False)
            if job.sampler.sampling:
                job.sampler.timed(int, None, int)

    def measure(self, num_ranks: int) -> str:
        result, deepep, rng, groups = tuned(), DeepEP(cache=False), random.Random(0), []
        session: Any = SimpleNamespace(config=SimpleNamespace(deepep=deepep), save=lambda _: None)
        session.cache, session.announced = Cache(deepep, {}), False
        with (
            mock.patch.object(steps, "time", SimpleNamespace(perf_counter=lambda: self.now_s)),
            mock.patch.object(channel, "job_store", lambda: self.store),
            mock.patch.object(dist, "PrefixStore", lambda prefix, store: Counted(prefix, store, self)),
        ):
            for first in range(0, num_ranks, GROUP_SIZE):
                groups.append([])
                for rank in (ranks := range(first, first + GROUP_SIZE)):
                    selector, job = Selector(CPU), Job(CPU, Sampler(CPU, ranks, rank, ""))
                    selector.follow(job, session)
                    store: Any = dist.PrefixStore(str(first), self.store)
                    selector.guard(result, channel.Orders(store, rank == first, GROUP_SIZE))
                    groups[-1].append((selector, job))
            for step in range(STEPS):
                if step == SETTLED:
                    assert groups[-1][-1][0].state == "away"
                    self.operations, keys = 0, self.store.num_keys()
                for group in groups:
                    self.due = group[:]
                    self.run_due()
                self.now_s += exposed(groups[0][0][0].pair.num_sms) * rng.lognormvariate(0, NOISE)
            for _, job in (rank for group in groups for rank in group):
                job.counter.close()
        each = self.operations / (STEPS - SETTLED)
        return (
            f"{num_ranks:,} ranks: {each:,.1f} operations a step, {each / len(groups):.2f} a group. "
            f"{keys:,} keys at step {SETTLED}, {self.store.num_keys():,} at step {STEPS}"
        )


class Counted:
    """A prefix of the store that counts its operations."""

    _prefixed = dist.PrefixStore

    def __init__(self, prefix: str, store: Any, emulation: Emulation) -> None:
        self._store, self._emulation = self._prefixed(prefix, getattr(store, "_store", store)), emulation

    def __getattr__(self, name: str) -> Callable[..., Any]:
        self._emulation.operations += 1
        if name == "wait":
            self._emulation.run_due()
        return getattr(self._store, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ranks", nargs="*", type=int, default=[256, 16384], help=f"multiples of {GROUP_SIZE}")
    sizes = parser.parse_args().ranks
    if any(size <= 0 or size % GROUP_SIZE for size in sizes):
        parser.error(f"each number of ranks must be a positive multiple of {GROUP_SIZE}")
    logging.disable()
    gc.disable()  # each collection would call every rank's sampler
    for size in sizes:
        print(Emulation().measure(size), flush=True)


if __name__ == "__main__":
    main()
