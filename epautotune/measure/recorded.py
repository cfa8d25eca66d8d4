"""Routing recorded from a real run: an .npz file of plain integer arrays."""

import hashlib
import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epautotune.errors import InputError
from epautotune.files import MB, write_atomically
from epautotune.space.target import Workload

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
