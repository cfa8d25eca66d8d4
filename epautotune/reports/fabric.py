"""Bandwidth, and what per-rank timings can say about the fabric.

A collective makes fast ranks wait for slow ones, so a fault that holds everyone up names nobody. What shows is a
rank or node that finishes after the others, call after call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from epautotune.reports.report import duration, listed
from epautotune.results.format import RankTimes

FP8_SHARE = (1 + 4 / 128) / 2  # of the BF16 bytes: one byte a value, and a float32 scale for every 128
MIN_SAMPLES = 3
NOISY_SPREAD = 0.2  # interquartile range over median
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
    def symptom(self) -> str:
        who = f"Node {self.host}" if len(self.ranks) > 1 else f"Rank {self.ranks[0]} on {self.host}"
        return (
            f"{who} is consistently slower: {duration(self.time_us)} against {duration(self.others_us)} for the "
            f"others, late in {self.late} of {self.samples} samples"
        )

    @property
    def remedy(self) -> str:
        suspects = "NICs, cables and switch ports" if len(self.ranks) > 1 else "GPU clocks, NIC and CPU binding"
        return f"Check its {suspects}, and that it does not get more tokens than the others."


def gigabytes_per_s(num_bytes: float, time_us: float | None) -> float | None:
    return num_bytes / 1e3 / time_us if time_us and time_us > 0 and num_bytes > 0 else None


def quartiles(values: Sequence[float]) -> list[float]:
    return np.quantile(values, (0.25, 0.5, 0.75)).tolist()


def spread(samples: Sequence[float]) -> float:
    """Return the interquartile range as a share of the median."""
    low, middle, high = quartiles(samples)
    return (high - low) / middle if middle > 0 else 0.0


def _per_sample_median(ranks: Sequence[RankTimes]) -> list[float]:
    return [median(times) for times in zip(*(rank.samples_us for rank in ranks), strict=False)]


def _lagging(suspects: Sequence[RankTimes], others: Sequence[RankTimes], on_gpu: bool) -> Straggler | None:
    pairs = list(zip(_per_sample_median(suspects), _per_sample_median(others), strict=False))
    if len(pairs) < MIN_SAMPLES:
        return None
    own, usual = zip(*pairs, strict=True)
    lags = [mine - theirs for mine, theirs in pairs]
    # Healthy ranks differ too, by their place in the barrier that starts a call.
    levels = [median(rank.samples_us) for rank in others]
    middle = median(levels)
    share, margin_us = GPU_MARGIN if on_gpu else CPU_MARGIN
    least = max(share * middle, margin_us, 5 * median(abs(level - middle) for level in levels))
    late = sum(lag > least for lag in lags)
    # The fewer the samples, the further the lag must stand out of its own scatter.
    low, median_lag, high = quartiles(lags)
    if late <= 0.8 * len(lags) or median_lag * len(lags) < max(20, len(lags)) * (high - low):
        return None
    ranks = tuple(rank.rank for rank in suspects)
    return Straggler(ranks, suspects[0].host, median(own), median(usual), late, len(lags))


def find_stragglers(ranks: Sequence[RankTimes], on_gpu: bool) -> list[Straggler]:
    """Return the slow nodes, then slow ranks on the other nodes."""
    ranks = [rank for rank in ranks if len(rank.samples_us) >= MIN_SAMPLES]
    found = []
    for host in dict.fromkeys(rank.host for rank in ranks):
        node, others = [rank for rank in ranks if rank.host == host], [rank for rank in ranks if rank.host != host]
        # One slow rank of two moves their median, and must not get the node blamed.
        if (straggler := _lagging(node, others, on_gpu)) and sum(
            _lagging([rank], others, on_gpu) is not None for rank in node
        ) > len(node) / 2:
            found.append(straggler)
    rest = [rank for rank in ranks if all(rank.host != straggler.host for straggler in found)]
    singles = (_lagging([rank], [other for other in rest if other is not rank], on_gpu) for rank in rest)
    return [*found, *filter(None, singles)]


def fabric_warnings(ranks: Sequence[RankTimes], on_gpu: bool) -> list[str]:
    return [*(f"{slow.symptom}. {slow.remedy}" for slow in find_stragglers(ranks, on_gpu)), *noise_warnings(ranks)]


def noise_warnings(ranks: Sequence[RankTimes]) -> list[str]:
    slowest = [max(times) for times in zip(*(rank.samples_us for rank in ranks), strict=False)]
    if len(slowest) < MIN_SAMPLES or (share := spread(slowest)) <= NOISY_SPREAD:
        return []
    return [
        f"The run was noisy: the middle half of the samples spans {share:.0%} of their median. Use the nodes "
        "exclusively, or take more samples."
    ]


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
