"""How expert-parallel groups that start one by one, as pipeline stages do, share a tune and the time that it may take.

They meet only in the job's store, and a group waits only for one that is tuning already, so no order can deadlock.
"""

import contextlib
import json
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.channel import job_store
from epautotune.cluster.processes import STARTED
from epautotune.results.cache import Cache, digest_of
from epautotune.results.format import Result

FAR_OFF = 4  # times as many tokens, for which it is worth tuning again
_SHARE_OF_TIMEOUT = 0.5  # the rest is for the step that the other ranks were waiting for anyway
_POLL_S, _GRACE_S = 0.2, 20
_BEGAN = STARTED  # what is older was left in the store by an attempt that torchrun has restarted
_SPANS = "spans"  # a line for each tune's start and latest end, and another with its real end


def shape_digest(key: dict[str, Any]) -> str:
    """Name a cache key's shape. Groups that happen to begin with other token counts still share a tune."""
    return digest_of({name: value for name, value in key.items() if name != "num_tokens"})


def timeout_s(group: dist.ProcessGroup, device: torch.device) -> float:
    """Return the shortest time for which this rank's process groups let a peer wait."""
    timeouts: list[timedelta] = []
    for one in {group, *dist.distributed_c10d._world.pg_map}:
        backends = (one._get_backend(kind) for kind in one._device_types if kind.type in (device.type, "cpu"))
        timeouts += [options._timeout for backend in backends if (options := getattr(backend, "options", None))]
    return min(timeouts, default=dist.constants.default_pg_timeout).total_seconds()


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
        self._store, self._timeout_s = dist.PrefixStore("epautotune/shared", job_store()), timeout_s
        self._written: list[str] = []
        self.budget_s = 0.0
        self.claimed = False

    def claim(self, cache: Cache, budget_s: float) -> Result | None:
        """Wait for the group that is tuning this shape, if there is one. None if it falls to this group."""
        self._name, self._tokens, seen = shape_digest(cache.key), cache.key["num_tokens"], ""
        rank = dist.get_rank()  # a turn in this rank's own name is from before a restart
        while True:
            self._start = time.time()
            self.budget_s = max(min(budget_s, self._left_s(self._start)), 1e-3)
            mine = json.dumps({"rank": rank, "since": self._start, "budget_s": self.budget_s})
            if (found := self._store.compare_set(self._name, seen, mine).decode()) == mine:
                self.claimed = True
                self._written += [self._name, _SPANS]
                self._note_end(self._start + self.budget_s)
                return None
            theirs = json.loads(found) if found != seen else {}  # an absent key gives back what was expected
            if theirs.get("rank", rank) != rank and time.time() < theirs["since"] + theirs["budget_s"] + _GRACE_S:
                time.sleep(_POLL_S)
            elif "result" not in theirs or theirs["since"] < _BEGAN or self._tokens >= FAR_OFF * theirs["tokens"]:
                seen = found if theirs else ""
            else:
                result = Result.model_validate_json(theirs["result"])
                if theirs["stored"] and not cache.entry_path.exists():  # another disk, or another token count
                    cache.store(result.model_copy(update={"key": cache.key}))
                return result

    def publish(self, result: Result, stored: bool) -> None:
        """End this group's turn. `stored` says that the result is fit for the cache."""
        brief = result.model_copy(update={"trials": [], "ranks": []}).to_json()
        self._note_end(now := time.time())
        self._store.set(
            self._name, json.dumps({"since": now, "tokens": self._tokens, "stored": stored, "result": brief})
        )

    def _left_s(self, now: float) -> float:
        """Stages of different shapes tune one after another, while a rank of the last one waits for them all."""
        lines = self._store.compare_set(_SPANS, "", "\n").decode().split()  # a read that cannot block
        spans = dict(map(json.loads, lines))
        return _SHARE_OF_TIMEOUT * self._timeout_s - _covered_s(spans.items(), max(now - self._timeout_s, _BEGAN), now)

    def _note_end(self, end: float) -> None:
        self._store.append(_SPANS, f"[{self._start},{end}]\n")  # type: ignore[attr-defined]

    def first_to(self, what: str) -> bool:
        """Tell whether no other group has done this, so that a job of many says a thing once."""
        key, rank = f"first/{digest_of(what)}", str(dist.get_rank())  # which holds after a restart too
        if first := self._store.compare_set(key, "", rank).decode() == rank:
            self._written.append(key)
        return first

    def claim_steps(self, turn: int, finalists: str) -> tuple[dist.Store, str, bool] | None:
        """Join the job's one comparison in steps, unless that is of other finalists.

        Returns the store and key of its plan, and whether this rank decides. `turn` counts the group's earlier ones.
        """
        key, seen = f"steps/{turn}", ""
        mine = json.dumps([dist.get_rank(), time.time(), finalists])
        while (found := self._store.compare_set(key, seen, mine).decode()) != mine:
            if found != seen and json.loads(found)[1] >= _BEGAN:
                break
            seen = found if found != seen else ""
        self._written += [key] * (found == mine)
        return (self._store, f"plan/{digest_of(found)}", found == mine) if json.loads(found)[2] == finalists else None

    def forget(self) -> None:
        """Take back what this group has told the others, so that a later `enable` starts afresh."""
        with contextlib.suppress(RuntimeError):  # the rank that served the store may have left
            while self._written:
                self._store.delete_key(self._written.pop())
