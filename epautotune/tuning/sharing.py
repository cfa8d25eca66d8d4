"""How expert-parallel groups that start one by one, as pipeline stages do, share a tune and the time that it may take.

They meet only in the job's store, and a group waits only for one that is tuning already, so no order can deadlock.
"""

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Notices
from epautotune.cluster.guest import SHARE_OF_TIMEOUT, heartbeat_s
from epautotune.cluster.processes import STARTED
from epautotune.results.cache import Cache, digest_of
from epautotune.results.format import Result

FAR_OFF = 4  # times as many tokens, for which it is worth tuning again
_POLL_S, _GRACE_S = 0.2, 20
_SPANS = "spans"  # an entry for each tune's start and latest end, and another with its real end


def shape_digest(key: dict[str, Any]) -> str:
    """Name a cache key's shape. Groups that happen to begin with other token counts still share a tune."""
    return digest_of({name: value for name, value in key.items() if name != "num_tokens"})


def timeout_s(group: dist.ProcessGroup, device: torch.device) -> float:
    """Return the shortest time for which this rank's process groups and heartbeats let a peer wait."""
    timeouts: list[timedelta] = []
    for one in {group, *dist.distributed_c10d._world.pg_map}:
        backends = (one._get_backend(kind) for kind in one._device_types if kind.type in (device.type, "cpu"))
        timeouts += [options._timeout for backend in backends if (options := getattr(backend, "options", None))]
    return min(min(timeouts, default=dist.constants.default_pg_timeout).total_seconds(), heartbeat_s())


def _covered_s(spans: Iterable[tuple[float, float]], since: float, until: float) -> float:
    """Return for how long between two moments at least one span lasted."""
    covered_s = 0.0
    for start, end in sorted(spans):
        start, end = max(start, since), min(end, until)
        covered_s, since = covered_s + max(end - start, 0), max(since, end)
    return covered_s


class SharedTunes:
    """Used by a group's lead. It gets another group's result, or else the turn and a budget of its own."""

    def __init__(self, timeout_s: float) -> None:
        self.notices, self._timeout_s = Notices("shared"), timeout_s
        self.budget_s = 0.0
        self.claimed = False

    def claim(self, cache: Cache, budget_s: float) -> Result | None:
        """Wait for the group that is tuning this shape, if there is one. None if it falls to this group."""
        self._name, self._tokens = shape_digest(cache.key), cache.key["num_tokens"]
        rank = dist.get_rank()  # a turn in this rank's own name is from before a restart
        while True:
            theirs = (seen := self.notices.read(self._name)) or {}
            if theirs.get("rank", rank) != rank and time.time() < theirs["since"] + theirs["budget_s"] + _GRACE_S:
                time.sleep(_POLL_S)
            # What is older than this process was left by an attempt that torchrun has restarted.
            elif "result" not in theirs or theirs["since"] < STARTED or self._tokens >= FAR_OFF * theirs["tokens"]:
                self._start = time.time()
                self.budget_s = max(min(budget_s, self._left_s(self._start)), 1e-3)
                if self.notices.swap(self._name, seen, {"rank": rank, "since": self._start, "budget_s": self.budget_s}):
                    self.claimed = True
                    self.notices.append(_SPANS, [self._start, self._start + self.budget_s])
                    return None
            else:
                result = Result.model_validate_json(theirs["result"])
                if theirs["stored"] and not cache.entry_path.exists():  # another disk, or another token count
                    cache.store(result.model_copy(update={"key": cache.key}))
                return result

    def publish(self, result: Result, stored: bool) -> None:
        """End this group's turn. `stored` says that the result is fit for the cache."""
        brief = result.model_copy(update={"trials": [], "ranks": []}).to_json()
        self.notices.append(_SPANS, [self._start, now := time.time()])
        self.notices.post(self._name, {"since": now, "tokens": self._tokens, "stored": stored, "result": brief})

    def _left_s(self, now: float) -> float:
        """Stages of different shapes tune one after another, while a rank of the last one waits for them all."""
        spans = dict(self.notices.entries(_SPANS))
        return SHARE_OF_TIMEOUT * self._timeout_s - _covered_s(spans.items(), max(now - self._timeout_s, STARTED), now)
