"""Payloads whose right answer is known. A token has a number in the group, and its content follows from that."""

import torch
from torch import Tensor

from epautotune.space.target import FP8_BLOCK, Workload
from epautotune.transports.protocol import Payload

_DISTINCT_ROWS = 1021
_ID_BITS = 27
_FIRST_WEIGHT = 0x30000000  # as float32 bits; all eight generations above it are normal numbers
_ROWS_PER_COMPARISON = 16384  # bounds the memory that a check takes


class Payloads:
    """Content changes with `renew`, because DeepEP never clears its buffers: a dropped row could show old bytes."""

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator("cpu").manual_seed(0)

        def table(columns: int) -> Tensor:
            # Small whole numbers, so that sums over 32 ranks are exact in BF16.
            return torch.randint(-7, 8, (_DISTINCT_ROWS, columns), generator=generator, device="cpu").float()

        self._rows = table(workload.hidden).to(device, dtype)
        if workload.fp8:
            self._fp8 = table(workload.hidden).to(torch.float8_e4m3fn).view(torch.uint8).to(device)
            self._scales = table(workload.hidden // FP8_BLOCK).to(device)
        self._generation = 0

    def renew(self) -> None:
        self._generation += 1

    def rows(self, ids: Tensor) -> Tensor:
        return self._rows.index_select(0, self._index(ids))

    def fp8_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        index = self._index(ids)
        return self._fp8.index_select(0, index).view(torch.float8_e4m3fn), self._scales.index_select(0, index)

    def weights(self, ids: Tensor, topk_idx: Tensor) -> Tensor:
        """The token's number, in the bits of every used slot. It identifies rows that arrive in any order."""
        return ((ids + self._first_weight).int()[:, None] * (topk_idx >= 0)).view(torch.float32)

    def ids_of(self, weights: Tensor) -> Tensor:
        return weights.view(torch.int32).amax(1).long() - self._first_weight

    def differs(self, got: Payload, ids: Tensor, copies: Tensor | None = None) -> Tensor | bool:
        """Whether `got` is anything but the rows of `ids`, each summed `copies` times. Does not wait for the device."""
        if isinstance(got, tuple):
            data, scales = self.fp8_rows(ids)
            return differs(got[0].view(torch.uint8), data.view(torch.uint8)) | differs(got[1], scales)
        wrong: Tensor | bool = len(got) != len(ids)
        for start in range(0, len(ids), _ROWS_PER_COMPARISON):
            part = slice(start, start + _ROWS_PER_COMPARISON)
            rows = self.rows(ids[part])
            wrong = wrong | differs(got[part], rows if copies is None else rows.mul_(copies[part, None]))
        return wrong

    def _index(self, ids: Tensor) -> Tensor:
        # A long stride, so that a stale row never passes for its neighbour.
        return (ids + 389 * self._generation) % _DISTINCT_ROWS

    @property
    def _first_weight(self) -> int:
        return _FIRST_WEIGHT + (self._generation % 8 << _ID_BITS)


def differs(got: Tensor | None, expected: Tensor) -> Tensor | bool:
    return got is None or got.shape != expected.shape or (got != expected).any()
