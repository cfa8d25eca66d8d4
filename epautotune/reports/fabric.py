"""Bandwidth, and what per-rank timings can say about the fabric.

A collective makes fast ranks wait for slow ones, so a fault that holds everyone up names nobody. What shows is a
rank or node that finishes after the others, call after call.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from epautotune.reports.report import duration, listed
from epautotune.results.format import MIN_SAMPLES, RankTimes, noise_warnings

FP8_SHARE = (1 + 4 / 128) / 2  # of the BF16 bytes: one byte a value, and a float32 scale for every 128
MAX_DESCRIBED = 16  # further stragglers are only named
MAX_PEERS = 256  # that a rank is compared with, so that the cost does not grow with the square of the job
# A lag that counts is larger than both this share of the others' time and these microseconds.
GPU_MARGIN = (0.1, 20)
CPU_MARGIN = (0.3, 3000)  # ranks that share cores leave a barrier in a fixed order, a time slice apart


class Straggler(NamedTuple):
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


def _late_samples(lags_us: np.ndarray, least_us: float) -> int:
    """Count the samples that lag by more than `least_us`, or return 0 if they do not show a steady lag."""
    late, (low, middle, high) = int(np.count_nonzero(lags_us > least_us)), np.quantile(lags_us, (0.25, 0.5, 0.75))
    # The fewer the samples, the further the lag must stand out of its own scatter.
    steady = late > 0.8 * len(lags_us) and middle * len(lags_us) >= max(20, len(lags_us)) * (high - low)
    return late if steady else 0


def _stragglers(groups: list[list[RankTimes]], on_gpu: bool) -> Iterator[Straggler]:
    """Yield each group of ranks that lags behind the other groups."""
    if len(groups) < 2:
        return
    ranks, (share, margin_us) = [rank for group in groups for rank in group], GPU_MARGIN if on_gpu else CPU_MARGIN
    samples = min(len(rank.samples_us) for rank in ranks)
    times = np.array([rank.samples_us[:samples] for rank in ranks])
    levels, shuffled, end = np.median(times, axis=1), random.Random(0).sample(range(len(ranks)), len(ranks)), 0
    suspects = (times - times.min(axis=0) > max(share * levels.min(), margin_us)).any(axis=1)
    for group in groups:
        rows, end = range(end, end + len(group)), end + len(group)
        if not suspects[rows].any():
            continue
        peers = [row for row in shuffled[: MAX_PEERS + len(rows)] if row not in rows]
        own, usual, level = np.median(times[rows], axis=0), np.median(times[peers], axis=0), np.median(levels[peers])
        # Healthy ranks differ too, by their place in the barrier that starts a call.
        least_us = max(share * level, margin_us, 5 * np.median(abs(levels[peers] - level)))
        late = _late_samples(own - usual, least_us)
        # One slow rank of two moves their median, and must not get the node blamed.
        if late and sum(_late_samples(times[row] - usual, least_us) > 0 for row in rows) > len(rows) / 2:
            medians = float(np.median(own)), float(np.median(usual))
            yield Straggler(tuple(rank.rank for rank in group), group[0].host, *medians, late, samples)


def find_stragglers(ranks: Sequence[RankTimes], on_gpu: bool) -> list[Straggler]:
    """Return the slow nodes, then slow ranks on the other nodes."""
    ranks, by_host = [rank for rank in ranks if len(rank.samples_us) >= MIN_SAMPLES], defaultdict(list)
    for rank in ranks:
        by_host[rank.host].append(rank)
    nodes = {node.host: node for node in _stragglers(list(by_host.values()), on_gpu)}
    return [*nodes.values(), *_stragglers([[rank] for rank in ranks if rank.host not in nodes], on_gpu)]


def fabric_warnings(ranks: Sequence[RankTimes], on_gpu: bool) -> list[str]:
    stragglers = find_stragglers(ranks, on_gpu)
    lines = [f"{slow.symptom}. {slow.remedy}" for slow in stragglers[:MAX_DESCRIBED]]
    if rest := stragglers[MAX_DESCRIBED:]:
        names = listed(slow.name for slow in rest)
        lines.append(f"{len(rest):,} more are consistently slower (`report --json` lists all): {names}.")
    return [*lines, *noise_warnings(ranks)]
