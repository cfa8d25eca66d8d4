"""From received rows to (row, expert) pairs sorted by expert, and back, with no padding, atomics or host sync."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pairs(NamedTuple):
    slots: Tensor  # [pairs]: each pair's index in the flattened topk_idx
    rows: Tensor  # [pairs]: each pair's row
    by_row: Tensor  # [pairs]: the pairs' positions, ordered by row and then by slot
    starts: Tensor  # [rows]: where each row begins in `by_row`
    places: Tensor  # [rows, k] int32: the position of each slot's pair, or -1
    ends: Tensor  # [local experts] int32: where each expert's pairs end


@torch.library.custom_op("epautotune::sort_pairs", mutates_args=())
def sort_pairs(topk_idx: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Pairs`. Their sizes come from `counts`, which is on the CPU."""
    num_pairs, experts, device = int(counts.numpy().sum()), len(counts), topk_idx.device
    used = topk_idx >= 0
    keys, order = torch.where(used, topk_idx, experts).flatten().int().sort(stable=True)
    slots = order[:num_pairs].clone()
    before = used.flatten().cumsum(0).view(used.shape) - used.long()
    positions = torch.arange(num_pairs, device=device)
    by_row = torch.empty_like(slots).scatter_(0, before.take(slots), positions)
    starts = before[:, 0].clone(memory_format=torch.contiguous_format)
    places = torch.full_like(keys, -1).scatter_(0, slots, positions.int()).view(used.shape)
    ends = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=device), right=True, out_int32=True)
    return slots, slots // topk_idx.shape[1], by_row, starts, places, ends


@sort_pairs.register_fake
def _(topk_idx: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    num_pairs = torch.library.get_ctx().new_dynamic_size()
    indices = (topk_idx.new_empty(size) for size in (num_pairs, num_pairs, num_pairs, topk_idx.shape[0]))
    return *indices, *(topk_idx.new_empty(like.shape, dtype=torch.int32) for like in (topk_idx, counts))


def permute(x: Tensor, pairs: Pairs) -> Tensor:
    """[rows, width] to [pairs, width]."""
    return _Permute.apply(x, pairs.rows, pairs.by_row, pairs.starts, pairs.places)


def unpermute(x: Tensor, pairs: Pairs) -> Tensor:
    """[pairs, width] to [rows, width], summed in FP32 and in slot order, in one pass."""
    return _Unpermute.apply(x, pairs.rows, pairs.by_row, pairs.starts, pairs.places)


# Each is the other's backward, where autograd's own would add with atomics. A compiler sees through both.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, by_row, starts, places)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Unpermute.apply(grad, *ctx.saved_tensors), None, None, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, by_row, starts, places)
        if torch.compiler.is_compiling():
            return _sum_slots(x, places)
        if not len(x):
            return x.new_zeros(len(starts), x.shape[1])
        # Unfused, `_sum_slots` would pass over FP32 rows once for each slot.
        return F.embedding_bag(by_row, x.detach().contiguous(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(grad, *ctx.saved_tensors), None, None, None, None


def _sum_slots(x: Tensor, places: Tensor) -> Tensor:
    """Fuses into one elementwise kernel. Its masked loads read nothing for an unused slot, so `x` may be empty."""
    total = x.new_zeros(places.shape[0], x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    for place in places.unbind(1):
        used = place.unsqueeze(1).expand_as(total) >= 0
        total = total + torch.ops.aten._unsafe_masked_index(x, used, [place, None], 0)  # the None sizes an empty `x`
    return total.to(x.dtype)


def scale(x: Tensor, scores: Tensor) -> Tensor:
    """`x` [pairs, width] times float32 `scores` [pairs]: an FP32 product, rounded once to the dtype of `x`."""
    if torch.compiler.is_compiling() or x.dtype.itemsize >= 4 or not len(x):
        return (x * scores.unsqueeze(1)).to(x.dtype)
    # Eager `mul` would make FP32 copies. Batch norm, with a channel for each pair, mean 0 and variance 1, gives the
    # same bits from one kernel each way.
    mean, variance = torch.zeros_like(scores), torch.ones_like(scores)
    return torch.native_batch_norm(x.unsqueeze(0), scores, None, mean, variance, False, 0.0, 0.0)[0].squeeze(0)
