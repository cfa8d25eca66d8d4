"""Bandwidth, and what per-rank timings can say about the fabric.

A collective makes fast ranks wait for slow ones, so a fault that holds everyone up names nobody. What shows is a
rank or node that finishes after the others, call after call.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from epautotune.reports.report import duration, listed
from epautotune.results.format import MIN_SAMPLES, RankTimes, noise_warnings

FP8_SHARE = (1 + 4 / 128) / 2  # of the BF16 bytes: one byte a value, and a float32 scale for every 128
MAX_DESCRIBED = 16  # further stragglers are only named
POOR_LINK_SHARE = 0.4  # DeepEP's published figures lie above 0.75 of the link rate
# A lag that counts is larger than both this share of the others' time and these microseconds.
GPU_MARGIN = (0.1, 20)
CPU_MARGIN = (0.3, 3000)  # ranks that share cores leave a barrier in a fixed order, a time slice apart


@dataclass(frozen=True)
class Straggler:
    ranks: tuple[int, ...]  # one rank, or all of a node's
    host: str
    time_us: float
    others_us: float
    late: int
    samples: int

    @property
    def name(self) -> str:
        return f"Node {self.host}" if len(self.ranks) > 1 else f"Rank {self.ranks[0]} on {self.host}"

    @property
    def symptom(self) -> str:
        return (
            f"{self.name} is consistently slower: {duration(self.time_us)} against {duration(self.others_us)} for "
            f"the others, late in {self.late} of {self.samples} samples"
        )

    @property
    def remedy(self) -> str:
        suspects = "NICs, cables and switch ports" if len(self.ranks) > 1 else "GPU clocks, NIC and CPU binding"
        return f"Check its {suspects}, and that it does not get more tokens than the others."


def gigabytes_per_s(num_bytes: float, time_us: float | None) -> float | None:
    return num_bytes / 1e3 / time_us if time_us and time_us > 0 and num_bytes > 0 else None


def quartiles(values: Sequence[float]) -> list[float]:
    return np.quantile(values, (0.25, 0.5, 0.75)).tolist()


def _median_without(ordered: np.ndarray, gone: np.ndarray) -> np.ndarray:
    """Return the median of each sorted column less its values in `gone`, in time that grows with `gone` alone."""
    count, columns = len(ordered) - len(gone), np.arange(ordered.shape[1])
    places = np.array([[(count - 1) // 2], [count // 2]])
    for row in np.sort(gone, axis=0):
        places = places + (row <= ordered[places, columns])
    low, high = ordered[places, columns]
    return (low + high) / 2


class _Others(NamedTuple):
    usual_us: np.ndarray  # their median in each sample
    least_lag_us: float


class _Crowd:
    """Two or more ranks' times, sorted once, so that leaving a few ranks out is cheap."""

    def __init__(self, ranks: Sequence[RankTimes], on_gpu: bool) -> None:
        self._ranks, self._margin = ranks, GPU_MARGIN if on_gpu else CPU_MARGIN
        samples = min(len(rank.samples_us) for rank in ranks)
        # A row holds a rank's median, its level, and then its samples.
        self._table = np.array([[median(rank.samples_us), *rank.samples_us[:samples]] for rank in ranks])
        self._ordered = np.sort(self._table, axis=0)
        self._distances = functools.cache(lambda middle: np.sort(abs(self._table[:, :1] - middle), axis=0))

    def suspects(self) -> list[int]:
        """Return the rows that may lag behind all the others, whose medians are at least these."""
        lowest, (share, margin_us) = self._ordered[len(self._ordered) // 2 - 1], self._margin
        late = self._table[:, 1:] - lowest[1:] > max(share * lowest[0], margin_us)
        return np.flatnonzero(late.any(axis=1)).tolist()

    def without(self, rows: list[int]) -> _Others:
        gone = self._table[rows]
        medians = _median_without(self._ordered, gone)
        middle, (share, margin_us) = medians[0], self._margin
        # Healthy ranks differ too, by their place in the barrier that starts a call.
        scatter = _median_without(self._distances(middle), abs(gone[:, :1] - middle))[0]
        return _Others(medians[1:], max(share * middle, margin_us, 5 * scatter))

    def lagging(self, rows: list[int], others: _Others) -> Straggler | None:
        own = np.median(self._table[rows, 1:], axis=0) if rows[1:] else self._table[rows[0], 1:]
        lags = own - others.usual_us
        late = int(np.count_nonzero(lags > others.least_lag_us))
        if late <= 0.8 * len(lags):
            return None
        # The fewer the samples, the further the lag must stand out of its own scatter.
        low, median_lag, high = quartiles(lags.tolist())
        if median_lag * len(lags) < max(20, len(lags)) * (high - low):
            return None
        ranks, host = tuple(self._ranks[row].rank for row in rows), self._ranks[rows[0]].host
        return Straggler(ranks, host, median(own.tolist()), median(others.usual_us.tolist()), late, len(lags))


def _slow_nodes(ranks: Sequence[RankTimes], on_gpu: bool) -> list[Straggler]:
    nodes, found = defaultdict[str, list[int]](list), []
    for row, rank in enumerate(ranks):
        nodes[rank.host].append(row)
    if len(nodes) < 2:
        return []
    crowd = _Crowd(ranks, on_gpu)
    for rows in nodes.values():
        others = crowd.without(rows)
        straggler = crowd.lagging(rows, others)
        # One slow rank of two moves their median, and must not get the node blamed.
        if straggler and sum(crowd.lagging([row], others) is not None for row in rows) > len(rows) / 2:
            found.append(straggler)
    return found


def _slow_ranks(ranks: Sequence[RankTimes], on_gpu: bool) -> list[Straggler]:
    if len(ranks) < 2:
        return []
    crowd = _Crowd(ranks, on_gpu)
    return [slow for row in crowd.suspects() if (slow := crowd.lagging([row], crowd.without([row])))]


def find_stragglers(ranks: Sequence[RankTimes], on_gpu: bool) -> list[Straggler]:
    """Return the slow nodes, then slow ranks on the other nodes."""
    ranks = [rank for rank in ranks if len(rank.samples_us) >= MIN_SAMPLES]
    nodes = _slow_nodes(ranks, on_gpu)
    hosts = {node.host for node in nodes}
    return [*nodes, *_slow_ranks([rank for rank in ranks if rank.host not in hosts], on_gpu)]


def fabric_warnings(ranks: Sequence[RankTimes], on_gpu: bool) -> list[str]:
    stragglers = find_stragglers(ranks, on_gpu)
    lines = [f"{slow.symptom}. {slow.remedy}" for slow in stragglers[:MAX_DESCRIBED]]
    if rest := stragglers[MAX_DESCRIBED:]:
        names = listed(slow.name for slow in rest)
        lines.append(f"{len(rest):,} more are consistently slower (`report --json` lists all): {names}.")
    return [*lines, *noise_warnings(ranks)]


def link_warning(link: str, crossing_gbs: float, link_gbs: float) -> str | None:
    """Warn of a link far below its rate. `crossing_gbs` leaves out the bytes that stay on their own GPU or node."""
    if crossing_gbs >= POOR_LINK_SHARE * link_gbs:
        return None
    suspects = ["the NIC that each GPU uses", "congestion", "routing"] if link == "RDMA" else ["links that are down"]
    return (
        f"{link} carries {crossing_gbs:.3g} GB/s, {crossing_gbs / link_gbs:.0%} of its link rate of {link_gbs:.3g} "
        f"GB/s. Small batches and few SMs explain that; otherwise run `epautotune doctor` and look at "
        f"{listed(suspects)}."
    )
