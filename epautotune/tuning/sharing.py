"""How expert-parallel groups that start one by one, as pipeline stages do, share a tune and the time that it may take.

They meet only in the job's store, and a group waits only for one that is tuning already, so no order can deadlock.
"""

import json
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from epautotune.cluster.channel import job_store
from epautotune.results.cache import digest_of
from epautotune.results.format import Result

_SHARE_OF_TIMEOUT = 0.5  # the rest is for the step that the other ranks were waiting for anyway
_POLL_S, _GRACE_S = 0.2, 20
_BEGAN = time.time()  # what is older was left in the store by an attempt that torchrun has restarted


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


class SharedTunes:
    """Used by a group's lead. It gets another group's result, or else the turn and a budget of its own."""

    def __init__(self, timeout_s: float) -> None:
        self._store = dist.PrefixStore("epautotune/shared", job_store())
        self._allowed_s = _SHARE_OF_TIMEOUT * timeout_s
        self.budget_s = 0.0
        self.claimed = False

    def claim(self, key: dict[str, Any], budget_s: float) -> Result | None:
        """Wait for the group that is tuning this shape, if there is one. None if it falls to this group."""
        self._name, seen = shape_digest(key), ""
        # Stages of different shapes tune one after another, while the last stage waits for them all.
        until = self._store.compare_set("until", "", str(time.time() + self._allowed_s)).decode()
        if float(until) < time.time() - self._allowed_s:  # whoever waited for the earlier tunes has gone on
            self._store.set("until", until := str(time.time() + self._allowed_s))
        while True:
            self.budget_s = max(min(budget_s, float(until) - time.time()), 1e-3)
            mine = json.dumps({"rank": dist.get_rank(), "until": time.time() + self.budget_s + _GRACE_S})
            if (found := self._store.compare_set(self._name, seen, mine).decode()) == mine:
                self.claimed = True
                return None
            theirs = json.loads(found)
            if "result" in theirs and theirs["until"] > _BEGAN:
                return Result.model_validate_json(theirs["result"])
            if "result" in theirs or time.time() > theirs["until"]:
                seen = found
            else:
                time.sleep(_POLL_S)

    def publish(self, result: Result) -> None:
        brief = result.model_copy(update={"trials": [], "ranks": []})
        self._store.set(self._name, json.dumps({"until": time.time(), "result": brief.to_json()}))

    def first_to(self, what: str) -> bool:
        """Tell whether no other group has done this, so that a job of many says a thing once."""
        rank = str(dist.get_rank())  # which holds after a restart too
        return self._store.compare_set(f"first/{digest_of(what)}", "", rank).decode() == rank
