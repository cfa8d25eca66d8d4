"""What a start asks of the job's store, by the number of ranks.

Run from the repository's root: python -m benchmarks.scale [RANKS ...]

Each rank is a thread that runs the product's channel, grouping and worker pool against one TCPStore on loopback.
The threads take turns on a simulated clock, so the counts are those of a store that keeps up. No kernel runs.
"""

import argparse
import contextlib
import gc
import heapq
import itertools
import os
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from epautotune.cluster import channel as channels
from epautotune.cluster import processes
from epautotune.cluster.job import agree_on_degree
from epautotune.config.load import load_config
from epautotune.hook import share_result
from epautotune.tuning import group as groups
from epautotune.tuning.session import Session, build_result
from epautotune.workers.pool import WorkerPool
from epautotune.workers.worker import Measure, Measured, Reply

GROUP_SIZE = 8  # and ranks on a node
TRIALS, TRIAL_S = 36, 0.5
SETTLED_S = 6  # by when an idle rank has reached its slowest pace


class Clock:
    """Runs one thread at a time, and moves on to the next one's waking time when it sleeps."""

    def __init__(self) -> None:
        self.now_s, self.rank = 0.0, 0
        self._due: list[tuple[float, int, int, Callable[[], bool | None]]] = []
        self._order = itertools.count()

    def monotonic(self) -> float:
        return self.now_s

    def after(self, delay_s: float, rank: int, action: Callable[[], bool | None]) -> None:
        """Plan an action. One that returns True has not woken a thread."""
        heapq.heappush(self._due, (self.now_s + delay_s, next(self._order), rank, action))

    def hand_over(self) -> None:
        while self._due:
            self.now_s, _, self.rank, action = heapq.heappop(self._due)
            if not action():
                return

    def sleep(self, seconds: float) -> None:
        gate = threading.Lock()
        gate.acquire()
        self.after(seconds, self.rank, gate.release)
        self.hand_over()
        gate.acquire()


class Heart:
    """Stands for a channel's heartbeat thread, as a process cannot have twice as many threads."""

    def __init__(self, clock: Clock, target: Any) -> None:
        self._clock, self._channel, self.ident = clock, target.__self__, None

    def start(self) -> bool:
        self.ident = 1
        if not self._channel._stop.is_set():
            self._channel._beat()
            self._clock.after(channels.SILENCE_S / channels._BEATS, self._channel.rank, self.start)
        return True

    def join(self) -> None:
        pass


class Counted:
    """A prefix of the store, which reports each operation and the bytes of its keys and values."""

    def __init__(self, prefix: str, store: Any, report: Callable[[int], None]) -> None:
        self._store, self._report = dist.PrefixStore(prefix, getattr(store, "_store", store)), report

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            answer = getattr(self._store, name)(*args)
            self._report(_size([*args, answer]))
            return answer

        return call


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else len(value) if isinstance(value, str | bytes) else 8


class Job:
    def __init__(self, num_ranks: int, trials: int = TRIALS) -> None:
        self.num_ranks, self.trials, self.clock = num_ranks, trials, Clock()
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.config = load_config(
            {"model": {"dim": 256, "num_experts": 64, "top_k": 2}, "deepep": {"backend": "torch"}}
        )
        self.measuring: set[int] = set()
        self.counts: Counter[str] = Counter()
        self.idle_ops: Counter[int] = Counter()
        self.began_s = self.ended_s = float("inf")
        self.gather_s = 0.0
        self.finished, self._done = 0, threading.Semaphore(0)

    def measure(self) -> dict[str, float]:
        for rank in range(self.num_ranks):
            self.clock.after(0, rank, threading.Thread(target=self._thread, args=(rank,), daemon=True).start)
        with self._emulated():
            self.clock.hand_over()
            for _ in range(self.num_ranks):
                self._done.acquire()
        assert self.finished == self.num_ranks, "a rank failed"
        return {
            "ranks": self.num_ranks,
            "ranks that measure": len(self.measuring),
            "their operations a trial": self.counts["trial"] / self.trials,
            "an idle rank's operations a second, at most": max(self.idle_ops.values(), default=0)
            / (self.ended_s - self.began_s - SETTLED_S),
            "operations of a start, a rank": self.counts["operations"] / self.num_ranks,
            "bytes of a start, a rank": self.counts["bytes"] / self.num_ranks,
            "real seconds for the lead to read the largest gather": self.gather_s,
        }

    def _count(self, num_bytes: int) -> None:
        self.counts["operations"] += 1
        self.counts["bytes"] += num_bytes
        rank, now_s = self.clock.rank, self.clock.now_s
        if self.began_s <= now_s < self.ended_s:
            if rank in self.measuring:
                self.counts["trial"] += 1
            elif now_s >= self.began_s + SETTLED_S:
                self.idle_ops[rank] += 1

    @contextlib.contextmanager
    def _emulated(self) -> Iterator[None]:
        clock, take, device = self.clock, channels.Channel._take, torch.device("cpu")

        def timed_take(channel: channels.Channel, keys: list[str]) -> list[Any]:
            began = time.perf_counter()
            values = take(channel, keys)
            if len(keys) > 1:
                self.gather_s = max(self.gather_s, time.perf_counter() - began)
            return values

        def node() -> str:
            return f"node{clock.rank // GROUP_SIZE}"

        def open_pool(channel: channels.Channel, assignment: Any, _: Any, __: bool, budget: Any, ___: Any) -> Any:
            return contextlib.nullcontext(WorkerPool(channel, self, assignment, budget))

        target = groups._target(self.config, GROUP_SIZE, device)
        stores = SimpleNamespace(PrefixStore=lambda *args: Counted(*args, self._count), DistError=dist.DistError)
        hearts = SimpleNamespace(Event=threading.Event, Thread=lambda target, daemon: Heart(clock, target))
        with (
            mock.patch.multiple(channels, time=clock, dist=stores, threading=hearts),
            mock.patch.object(processes, "time", clock),
            mock.patch.object(channels.Channel, "_take", timed_take),
            mock.patch.multiple(
                groups,
                dist=SimpleNamespace(get_process_group_ranks=lambda group: group.ranks),
                socket=SimpleNamespace(gethostname=node),
                node_name=node,
                open_pool=open_pool,
                _target=lambda *_: target,
            ),
        ):
            yield

    def run(self, request: Any, channel: channels.Channel) -> Reply:
        """Answer in place of a rank's worker."""
        assert isinstance(request, Measure)
        self.clock.sleep(TRIAL_S)
        return Measured([[100.0] * request.count] * 2)

    def _thread(self, rank: int) -> None:
        try:
            self._start(rank)
            self.finished += 1
        finally:
            self._done.release()
            self.clock.hand_over()

    def _start(self, rank: int) -> None:
        config, first = self.config, rank - rank % GROUP_SIZE
        own: Any = SimpleNamespace(ranks=list(range(first, first + GROUP_SIZE)), rank=lambda: rank - first)
        with channels.open_channel(self.store, rank, self.num_ranks) as channel:
            agree_on_degree(channel, config)
            group = groups.form_group(channel, config, own, torch.device("cpu"))
            assert group is not None
            group.channel.broadcast()  # the cache has no entry
            if group.measures:
                self.measuring.add(rank)
                with group.open_pool(config) as pool:
                    if channel.leads:
                        self._lead(pool, group)
                    else:
                        pool.follow()
            group.channel.broadcast(self.result.to_json() if channel.leads else None)
            share_result(channel, Session(group, config), self.result)

    def _lead(self, pool: WorkerPool, group: groups.TuningGroup) -> None:
        setting = group.target.untuned(self.config.deepep)[0]
        pool.trial(setting, 1, 10)  # by its end every rank has its plan
        self.began_s = self.clock.now_s
        for _ in range(self.trials):
            pool.trial(setting, 1, 10)
        self.ended_s = self.clock.now_s
        pool.dismiss()
        self.result = build_result(group, group.target, self.config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[256, 16384], help=f"multiples of {GROUP_SIZE}")
    sizes, began = parser.parse_args().ranks, time.perf_counter()
    if any(size <= 0 or size % GROUP_SIZE for size in sizes):
        parser.error(f"each number of ranks must be a positive multiple of {GROUP_SIZE}")
    threading.stack_size(512 * 1024)
    gc.disable()  # each collection would walk every rank's objects
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # one thread runs at a time, and wakes sooner on one core
    columns = [Job(size).measure() for size in sizes]
    for name in columns[0]:
        print(f"{name:55}", *(f"{column[name]:12,.2f}" for column in columns))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.perf_counter() - began:.0f} s ({time.process_time():.0f} s of CPU), {peak_mb:,.0f} MB")


if __name__ == "__main__":
    main()
