"""Which experts the benchmark's tokens go to: made up, the same on every run, or recorded in an .npz of integers."""

import functools
import hashlib
import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epautotune.config.schema import Search
from epautotune.errors import InputError
from epautotune.files import MB, write_atomically
from epautotune.space.target import NVLINK_DOMAIN, Workload

FORMAT = 1
MAX_UNPACKED_MB = 1024
_REMEDY = "Record it with `epautotune train --record-routing FILE` or epautotune.record_routing(FILE)"


@dataclass(frozen=True)
class Recording:
    topk_idx: np.ndarray  # [calls, ranks, tokens, top_k]; -1 is no expert, and pads ranks with fewer tokens
    num_experts: int

    @classmethod
    def of(cls, calls_by_rank: Sequence[Sequence[np.ndarray]], num_experts: int) -> "Recording":
        tokens, top_k = (max(call.shape[axis] for calls in calls_by_rank for call in calls) for axis in (0, 1))
        table = np.full((len(calls_by_rank[0]), len(calls_by_rank), tokens, top_k), -1, dtype=np.int32)
        for rank, calls in enumerate(calls_by_rank):
            for index, call in enumerate(calls):
                table[index, rank, : len(call), : call.shape[1]] = call
        # Frameworks pad with ids that are no expert's, or with one expert in every slot, on which a transport may trap.
        table[(table < 0) | (table >= num_experts)] = -1
        for slot in range(1, top_k):
            table[..., slot][(table[..., :slot] == table[..., slot, None]).any(-1)] = -1
        return cls(table, num_experts)

    def save(self, path: str | os.PathLike[str]) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, format=FORMAT, topk_idx=self.topk_idx, num_experts=self.num_experts)
        write_atomically(path, content.getvalue())

    @classmethod
    def load(cls, path: str) -> "Recording":
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_MB * MB:
                    raise ValueError(f"it unpacks to more than {MAX_UNPACKED_MB} MB")
            with np.load(path, allow_pickle=False) as arrays:
                if int(arrays["format"]) != FORMAT:
                    raise ValueError(f"it has format {arrays['format']}, and this version reads {FORMAT}")
                table, num_experts = arrays["topk_idx"], int(arrays["num_experts"])
            if table.ndim != 4 or table.dtype.kind not in "iu" or not table.size:
                raise ValueError("topk_idx is not an integer array of [calls, ranks, tokens, top_k]")
            if table.min() < -1 or table.max() >= num_experts:
                raise ValueError(f"it names experts outside 0 to {num_experts - 1}")
        except Exception as error:  # zipfile, zlib and numpy each have errors of their own
            raise InputError(
                f'[deepep.search] routing = "{path}" is neither "round-robin", "skewed" nor a readable recording '
                f"({error}). {_REMEDY}."
            ) from None
        return cls(table.astype(np.int32, copy=False), num_experts)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.topk_idx.tobytes()).hexdigest()[:12]

    def routing(self, workload: Workload, rank: int, origin: str) -> np.ndarray:
        """The call of median imbalance, with its tokens and ranks repeated or cut to fit the workload."""
        _, ranks, _, top_k = self.topk_idx.shape
        if (self.num_experts, top_k) != (workload.num_experts, workload.top_k):
            raise InputError(
                f"{origin}: was recorded with {self.num_experts} experts and top_k = {top_k}, but the config has "
                f"{workload.num_experts} and {workload.top_k}. {_REMEDY} on this model."
            )
        busiest = [np.bincount(call[call >= 0] // workload.local_experts, minlength=1).max() for call in self.topk_idx]
        call = self.topk_idx[np.argsort(busiest, kind="stable")[len(busiest) // 2]]
        if (used := np.flatnonzero((call >= 0).any((0, 2)))).size:
            call = call[:, : used[-1] + 1]  # the rest is padding to the longest call
        ordered = np.sort(call)
        if ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
            raise InputError(f"{origin}: a token names one expert twice, which no top-k router does. {_REMEDY}.")
        return np.resize(call[rank % ranks], (workload.num_tokens, top_k)).astype(np.int64)


_SKEW = 0.5  # spread of the experts' popularity, in units of a token's own score noise
_TRAFFIC_TOLERANCE = 0.02
_TOKENS_TO_TRY = 65536


def make_routing(workload: Workload, search: Search, rank: int) -> np.ndarray:
    """One rank's topk_idx, [num_tokens, top_k] int64."""
    if search.routing == "round-robin":
        return round_robin(workload, rank)
    if search.routing == "skewed":
        return skewed(workload, rank, search.routing_seed)
    return Recording.load(search.routing).routing(workload, rank, search.routing)


def skewed(workload: Workload, rank: int, seed: int) -> np.ndarray:
    """A router that favours some experts, the same ones on every rank."""
    popularity = _SKEW * np.random.default_rng(seed).standard_normal(workload.num_experts)
    noise = np.random.default_rng([seed, rank + 1]).standard_normal((workload.num_tokens, workload.num_experts))
    return route(workload, 1 / (1 + np.exp(-popularity - noise)))


def route(workload: Workload, scores: np.ndarray) -> np.ndarray:
    """Top-k of positive `scores`, within the groups whose two best experts score highest, as in DeepSeek-V3."""
    groups, kept = workload.num_expert_groups, workload.num_limited_groups
    if kept < groups:
        grouped = scores.reshape(len(scores), groups, -1)
        place = np.argsort(np.argsort(-np.sort(grouped)[:, :, -2:].sum(-1)))
        scores = np.where(place[:, :, None] < kept, grouped, 0).reshape(scores.shape)
    return np.argpartition(-scores, workload.top_k - 1)[:, : workload.top_k].astype(np.int64)


def round_robin(workload: Workload, rank: int) -> np.ndarray:
    """Experts take turns, so their load is even, but in shuffled order, so that traffic is a uniform router's.

    In plain order a token's experts would all sit on one rank, and it would cross the links once, not five times.
    """
    return _deal(workload, rank * workload.num_tokens, workload.num_tokens, _typical_shuffle(workload))


def destinations(topk_idx: np.ndarray, experts_per_place: int) -> np.ndarray:
    """How many distinct ranks, or nodes, each token goes to."""
    places = np.sort(topk_idx // experts_per_place, axis=-1)
    return (np.diff(places, axis=-1, prepend=-1) != 0).sum(-1)


@functools.cache
def _typical_shuffle(workload: Workload) -> int:
    """With few tokens one shuffle can stray from the expected traffic by chance, so a typical one is chosen."""
    total = workload.num_ranks * workload.num_tokens
    tries = min(_TOKENS_TO_TRY // max(total, workload.num_experts), 256)
    if tries < 2:
        return 0
    uniform = route(workload, np.random.default_rng(0).random((8192, workload.num_experts), dtype=np.float32))
    widths = workload.local_experts, workload.local_experts * NVLINK_DOMAIN
    expected = np.array([destinations(uniform, width).mean() for width in widths])
    errors: list[float] = []
    while len(errors) < tries and min(errors, default=1) > _TRAFFIC_TOLERANCE:
        dealt = _deal(workload, 0, total, len(errors)).reshape(workload.num_ranks, workload.num_tokens, -1)
        by_rank = np.array([destinations(dealt, width).mean(1) for width in widths]) / expected[:, None] - 1
        errors.append(max(abs(by_rank).max() / 2, abs(by_rank.mean(1)).max()))
    return int(np.argmin(errors))


def _deal(workload: Workload, first: int, count: int, shuffle: int) -> np.ndarray:
    """Tokens `first` to `first + count` of one endless deal that all ranks share, so their total load is even too."""
    size = workload.num_experts
    rounds = range(first // size, -(-(first + count) // size))
    tokens = [token for index in rounds for token in _round(workload, np.random.default_rng([shuffle, index]))]
    return np.array(tokens[first % size :][:count], dtype=np.int64)


def _round(workload: Workload, rng: np.random.Generator) -> list[list[int]]:
    """As many tokens as there are experts, which use every expert exactly top_k times."""
    limited = workload.num_limited_groups < workload.num_expert_groups
    groups = workload.num_expert_groups if limited else 1
    size = workload.num_experts // groups
    decks = [_Deck(range(group * size, (group + 1) * size), rng) for group in range(groups)]
    if not limited:
        return [decks[0].draw(workload.top_k) for _ in range(size)]
    tokens = []
    # A real router says how many experts a token takes from each group, and that pattern visits every group in turn.
    for picks in route(workload, rng.random((size, workload.num_experts))):
        pattern = [(group, count) for group, count in enumerate(np.bincount(picks // size).tolist()) if count]
        for turn in range(groups):
            tokens.append([expert for group, count in pattern for expert in decks[(group + turn) % groups].draw(count)])
    return tokens


class _Deck:
    """Deals every expert once, then shuffles."""

    def __init__(self, experts: range, rng: np.random.Generator) -> None:
        self._experts, self._rng = np.array(experts), rng
        self._left: list[int] = []

    def draw(self, count: int) -> list[int]:
        hand, self._left = self._left[:count], self._left[count:]
        if len(hand) < count:
            shuffled = self._rng.permutation(self._experts).tolist()
            extra = [expert for expert in shuffled[:count] if expert not in hand][: count - len(hand)]
            self._left = [expert for expert in shuffled if expert not in extra]
            hand += extra
        return hand
