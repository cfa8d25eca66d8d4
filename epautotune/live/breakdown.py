"""Where a step's time goes: every rank times its DeepEP calls in a few steps, and its group's lead compares them.

A call ends for all ranks at about the same time, so the rank with the shortest call came last. That time is transfer,
and what the others take beyond it is waiting. No rank waits for another here, or for the device.
"""

import base64
import contextlib
import gc
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from epautotune.cluster.channel import Notices
from epautotune.cluster.guest import passing_signals
from epautotune.live.steps import Moment
from epautotune.log import logger
from epautotune.results.format import Breakdown
from epautotune.results.summary import describe_breakdown
from epautotune.transports.patch import is_capturing
from epautotune.tuning.deaths import start_name

T = TypeVar("T")

_EARLY_SAMPLES = {3: 16, 24: 32, 256: 32}  # steps, by the first of them
_PERIOD, _STEPS = 1024, 32  # of the later samples
_MOST_CALLS = 2048  # of a sample, which bounds its cost and its size in the store
_READ_AFTER = (2, 4, 8)  # steps from a sample's end, at which all ranks look for the job's answer
_PARTS, _HICCUPS = 16, 2  # of a sample, and the worst of them, which may be chance
_NOTABLE = 0.02  # of a step
_UNEVEN = 1.15  # rows, over the mean
_TRANSPORT_GAIN = 0.15  # of transfer time: about what published choices among transports gain
_CAUSES = ("gc", "link", "rows", "host")
_ROW_UNIT = 64  # so that half-precision holds any count


def break_down(samples: np.ndarray, elapsed_s: float, ranks: Sequence[int], hosts: Sequence[str]) -> Breakdown:
    """Explain a group's calls. `samples[rank]` has each call's seconds, the collector's before it, and its rows."""
    took_s, collected_s, rows = samples.transpose(1, 0, 2)
    ordered, last, calls = np.sort(took_s, axis=0), took_s.argmin(0), np.arange(took_s.shape[1])
    waits = (np.median(ordered[1:], axis=0) - ordered[0]) / elapsed_s if len(ranks) > 1 else 0.0 * calls
    half_s = waits * elapsed_s / 2
    held_s = np.roll(took_s - np.median(took_s, axis=0), 1, axis=1)  # in the call before
    held_rows = rows[:, np.maximum.accumulate(calls * rows.any(0))]  # of the latest dispatch
    busiest = held_rows[last, calls] >= np.maximum(held_rows.max(0), np.maximum(_UNEVEN * held_rows.mean(0), 1))
    causes = np.select([collected_s[last, calls] > half_s, held_s[last, calls] > half_s, busiest], [0, 1, 2], 3)
    blame = np.zeros((len(ranks), len(_CAUSES), _PARTS))
    np.add.at(blame, (last, causes, calls * _PARTS // len(calls)), waits)

    def lasting(parts: np.ndarray) -> Any:
        return np.sort(parts)[..., :-_HICCUPS].sum(-1)

    found: dict[str, Any] = {"transfer_share": min(ordered[0].sum() / elapsed_s, 1), "wait_share": min(waits.sum(), 1)}
    if rows.any():
        found["imbalance"] = rows.max(0).sum() / rows.mean(0).sum()
    by_rank, by_cause = blame.sum((1, 2)), dict(zip(_CAUSES, blame.sum(0), strict=True))
    steps = {"compare": found["transfer_share"], "gc": 0.0, "router": 0.0, "node": 0.0}
    if lasting(by_cause["gc"]) >= _NOTABLE / 2:
        steps["gc"] = by_cause["gc"].sum()
    if lasting(by_cause["rows"]) >= max(_NOTABLE, waits.sum() / 2):
        steps["router"] = by_cause["rows"].sum()
    late = int((steady := lasting(blame.sum(1))).argmax())
    others = np.delete(by_rank, late)
    if steady[late] >= _NOTABLE and steady[late] >= max(3 * others.mean(), others.max() / 2):
        cause = _CAUSES[blame[late].sum(1).argmax()]
        found |= {"late_rank": ranks[late], "late_host": hosts[late], "cause": cause}
        step = {"gc": "gc", "rows": "router"}.get(cause, "node")
        steps[step] = max(steps[step], by_rank[late])
    worth = steps | {"compare": _TRANSPORT_GAIN * steps["compare"]}
    if worth[best := max(worth, key=worth.__getitem__)] >= _NOTABLE / 2:
        found |= {"advice": best, "advice_share": min(steps[best], 1)}
    return Breakdown(**found)


class Sampler:
    """Times this process's calls in its expert-parallel group of `ranks`, and hears the whole job's breakdown."""

    def __init__(self, device: torch.device, ranks: Sequence[int], rank: int, start: str) -> None:
        self.breakdown: Breakdown | None = None
        self.sampling = False
        self._device, self._ranks, self._rank = device, ranks, rank
        self._board = Notices(f"breakdown/{start}")
        self._calls: list[tuple[Moment, Moment, float, int]] = []
        self._edges: list[Moment] = []  # of the sample that is not yet posted
        self._first = self._end = 0  # of the latest sample's steps
        self._unexplained = 0  # the first step of a sample that this lead has posted and not yet broken down
        self._posted_at = -_PERIOD
        self._arrived: Moment | None = None
        self._collected_s = 0.0

    def begin(self, step: int) -> bool:
        """Note the start of a step, and tell whether there is a new breakdown."""
        if self.sampling and step >= self._end:
            self._stop()
        elif not self._edges and (steps := _EARLY_SAMPLES.get(step) or _STEPS * (step % _PERIOD == 0)):
            self.sampling, self._first, self._end, self._edges = True, step, step + steps, [Moment(self._device)]
            self._collected_s, self._arrived = 0.0, None
            gc.callbacks.append(self._collecting)
        before = self.breakdown
        if self._edges[1:] or step <= self._posted_at + _READ_AFTER[-1]:
            with passing_signals(), contextlib.suppress(RuntimeError):  # training needs no store and no breakdown
                self._exchange(step)
        return self.breakdown != before

    def _collecting(self, phase: str, _: object) -> None:
        self._collected_s += time.perf_counter() if phase == "stop" else -time.perf_counter()

    def arrive(self) -> None:
        """Begin the next call now. What its rank then waits for a group's order, it would have waited in DeepEP."""
        self._arrived = Moment(self._device)

    def timed(self, make: Callable[[], T], buffer: Any, rows: Callable[[T], int]) -> T:
        """Make a call while `sampling`. It is timed to its end on the `buffer`'s own stream, where it has one."""
        if is_capturing(self._device):
            self.close()
            return make()
        start, collected_s, self._arrived = self._arrived or Moment(self._device), self._collected_s, None
        outputs = make()
        stream = None
        with contextlib.suppress(AttributeError):
            stream = buffer.get_comm_stream() if self._device.type == "cuda" else None
        end = Moment(self._device, stream)
        self._calls.append((start, end, collected_s, rows(outputs)))
        if len(self._calls) == _MOST_CALLS:
            self._stop()
        return outputs

    def _stop(self) -> None:
        self.sampling = False
        self._edges.append(Moment(self._device))
        gc.callbacks.remove(self._collecting)

    def _exchange(self, step: int) -> None:
        if self._unexplained and step < self._posted_at + _READ_AFTER[-1]:
            self._explain()
        if self._edges[1:] and self._edges[1].has_passed() and all(call[1].has_passed() for call in self._calls):
            self._posted_at, self._unexplained = step, self._first * (self._rank == self._ranks[0])
            self._post()
        if step - self._posted_at in _READ_AFTER and (posted := self._board.read("worst")):
            self._hear(Breakdown(**posted[-1]))

    def _post(self) -> None:
        (origin, end), calls, self._edges, self._calls = self._edges, self._calls, [], []
        if calls:
            columns = [(start.since_s(origin), stop.since_s(origin), *rest) for start, stop, *rest in calls]
            starts_s, ends_s, collected_s, rows = np.array(columns).T
            # Calls queue on one stream, and one that waits only for an earlier event may end before its start.
            took_s = (ends_s - np.maximum(starts_s, [0, *ends_s[:-1]])).clip(0)
            sample = np.array([took_s, np.diff(collected_s, prepend=0), rows / _ROW_UNIT], np.float16)
            text = base64.b64encode(sample.tobytes()).decode()
            self._board.post(str(self._rank), [self._first, end.since_s(origin), socket.gethostname(), text])

    def _explain(self) -> None:
        """On a lead: break the group's sample down once all have posted it, and keep the worst group's for the job."""
        posts = [self._board.read(str(rank)) or [0] * 4 for rank in self._ranks]
        firsts, elapsed_s, hosts, texts = zip(*posts, strict=True)
        if set(firsts) != {self._unexplained} or len(set(map(len, texts))) > 1:
            return
        first, self._unexplained = self._unexplained, 0
        samples = np.array([np.frombuffer(base64.b64decode(text), np.float16).reshape(3, -1) for text in texts], float)
        found = break_down(samples * [[1], [1], [_ROW_UNIT]], max(*elapsed_s, 1e-9), self._ranks, hosts)
        # A pipeline hands a delay on, so a rank that is late for no reason seen may only be another's victim.
        certainty = bool(found.cause) + (found.cause not in (None, "host"))
        mine = [first, certainty, found.wait_share, found.model_dump(exclude_none=True)]
        while (seen := self._board.read("worst")) is None or seen[:-1] < mine[:-1]:
            if self._board.swap("worst", seen, mine):
                break

    def _hear(self, breakdown: Breakdown) -> None:
        self.breakdown = breakdown
        finding = f"{breakdown.late_rank} {breakdown.cause} {breakdown.advice}"
        if self._rank == self._ranks[0] and self._board.is_first(finding):
            logger.info("%s", describe_breakdown(breakdown))

    def close(self) -> None:
        if self.sampling:
            gc.callbacks.remove(self._collecting)
        self.sampling, self._edges, self._calls = False, [], []


def posted_breakdown() -> Breakdown | None:
    """Read the job's breakdown, on a rank that makes no DeepEP call."""
    with contextlib.suppress(RuntimeError):  # the store may be gone by now
        posted = Notices(f"breakdown/{start_name()}").read("worst")
        return Breakdown(**posted[-1]) if posted else None
    return None
