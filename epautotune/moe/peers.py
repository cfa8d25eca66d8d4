"""What the ranks of a group tell each other about their dispatches, through the job's store and never on the device.

A rank that waits inside DeepEP cannot be interrupted, and the counts that its host receives have no room for a mark.
So a rank that refuses a call posts why, lets `LOOK_EVERY_S` pass, and then takes part with no tokens. No peer's call
ends before that, so each is due for a look at the store when it does.
"""

import contextlib
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from epautotune.cluster.channel import open_channel
from epautotune.errors import InputError, RunError
from epautotune.log import logger
from epautotune.space.settings import round_up
from epautotune.transports.protocol import Backend

LOOK_EVERY_S = 2.0
_LINGER_S = 10
_REVIEWS = (1, 4, 16, 64, 256, 1024)  # calls without `num_experts`, after which the ranks compare what was named
_CLEAR_CALLS = 8  # that name all of a smaller layer's experts and no others. Fewer may be a passing imbalance
_CHANCE = 1e-9  # below which an even router does not miss the upper experts


class Peers:
    """One back end's group. Its ranks make the same dispatches in the same order."""

    def __init__(self, backend: Backend) -> None:
        group, work = backend.group, backend.target.workload
        self.last_call = work.hidden, work.top_k, torch.get_default_dtype()
        self._ranks = dist.get_process_group_ranks(group) if group and group.size() > 1 else []
        self._store: dist.Store | None = None
        self._calls, self._looked_s = 0, -math.inf
        self._counts: list[list[int]] = []
        self._warned = False
        if self._ranks:
            with open_channel(members=self._ranks) as channel:  # whose keys no earlier start can have used
                self._store = channel.store

    def refuse(self, problem: str, take_part: Callable[[], object]) -> NoReturn:
        """Raise on this rank, once the others are out of their dispatch and know why."""
        if self._store is not None:
            self._calls += 1
            problem = f"on rank {dist.get_rank()}: {problem}"
            logger.error("%s", problem)  # now, in case the others make no call
            with contextlib.suppress(RuntimeError):  # a lost store or peer must not hide the cause
                self._store.compare_set(f"refused/{self._calls}", "", problem)
                time.sleep(1.05 * LOOK_EVERY_S)
                try:
                    take_part()
                finally:
                    self._part(self._store)
        raise InputError(problem) from None

    def hear(self, failed: bool = False) -> None:
        """After each dispatch that this rank did not refuse: raise if another did."""
        self._calls += 1
        now_s = time.monotonic()
        if self._store is None or not (failed or now_s - self._looked_s >= LOOK_EVERY_S):
            return
        self._looked_s, problem = now_s, None
        with contextlib.suppress(RuntimeError):  # training does not need the store
            if self._store.check([key := f"refused/{self._calls}"]):
                problem = self._store.get(key).decode()
                self._part(self._store)
        if problem:
            raise InputError(problem)

    def _part(self, store: dist.Store) -> None:
        """Wait until all have heard, as the first rank to end may take the store with it."""
        key, deadline_s = f"heard/{self._calls}", time.monotonic() + _LINGER_S
        store.add(key, 1)
        while store.add(key, 0) < len(self._ranks) and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def review_experts(self, counts: list[int]) -> None:
        """Raise on all ranks if the calls that state no `num_experts` keep looking like those of a layer with fewer."""
        if not self._ranks or len(self._counts) >= _REVIEWS[-1]:
            return
        self._counts.append(counts)
        if len(self._counts) not in _REVIEWS:
            return
        with contextlib.suppress(RunError), open_channel(members=self._ranks) as channel:  # training needs no store
            calls = [list(itertools.chain(*call)) for call in zip(*channel.gather(self._counts), strict=True)]
            doubtful = [call[:fewer] for call in calls if (fewer := suspected_experts(call, len(self._ranks)))]
            if doubtful:
                problem = (
                    f"dispatch: {len(doubtful)} calls named only the first {len(doubtful[-1])} of the {len(calls[0])} "
                    "experts of setup(). A layer with fewer would send its tokens to the wrong experts. Pass dispatch "
                    "the layer's num_experts, even if its routing is only uneven."
                )
                if sum(map(all, doubtful)) >= _CLEAR_CALLS:
                    raise InputError(problem)
                if not self._warned:
                    logger.warning("%s", problem)
                self._warned = True
            channel.barrier()


def suspected_experts(counts: list[int], num_ranks: int) -> int:
    """Return the smaller expert count that a call's rows for each expert point to, or 0."""
    named = [expert for expert, rows in enumerate(counts) if rows]
    fewer = round_up(named[-1] + 1, num_ranks) if named else len(counts)
    return fewer if (fewer / len(counts)) ** sum(counts) < _CHANCE else 0


_PEERS: weakref.WeakKeyDictionary[Backend, Peers] = weakref.WeakKeyDictionary()


def peers_of(backend: Backend) -> Peers:
    """The first use for a back end is collective over its group."""
    if backend not in _PEERS:
        _PEERS[backend] = Peers(backend)
    return _PEERS[backend]
