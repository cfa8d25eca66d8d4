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
    ends: Tensor  # [local experts] int32: where each expert's pairs end


@torch.library.custom_op("epautotune::sort_pairs", mutates_args=())
def sort_pairs(topk_idx: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Pairs`. Their sizes come from `counts`, which is on the CPU."""
    num_pairs, experts, device = int(counts.numpy().sum()), len(counts), topk_idx.device
    used = topk_idx >= 0
    keys, order = torch.where(used, topk_idx, experts).flatten().int().sort(stable=True)
    slots = order[:num_pairs].clone()
    before = used.flatten().cumsum(0).view(used.shape) - used.long()
    by_row = torch.empty_like(slots).scatter_(0, before.take(slots), torch.arange(num_pairs, device=device))
    ends = torch.searchsorted(keys, torch.arange(experts, dtype=keys.dtype, device=device), right=True, out_int32=True)
    return slots, slots // topk_idx.shape[1], by_row, before[:, 0].clone(memory_format=torch.contiguous_format), ends


@sort_pairs.register_fake
def _(topk_idx: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    num_pairs = torch.library.get_ctx().new_dynamic_size()
    indices = (topk_idx.new_empty(size) for size in (num_pairs, num_pairs, num_pairs, topk_idx.shape[0]))
    return *indices, topk_idx.new_empty(counts.shape, dtype=torch.int32)


@torch.library.custom_op("epautotune::permute", mutates_args=())
def permute(x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor) -> Tensor:
    """[rows, width] to [pairs, width]."""
    return x.index_select(0, rows)


@torch.library.custom_op("epautotune::unpermute", mutates_args=())
def unpermute(x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor) -> Tensor:
    """[pairs, width] to [rows, width], summed in FP32 and in slot order, in one pass."""
    if not len(x):
        return x.new_zeros(len(starts), x.shape[1])
    return F.embedding_bag(by_row, x.detach().contiguous(), starts, mode="sum")


@permute.register_fake
def _(x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor) -> Tensor:
    return x.new_empty(rows.shape[0], x.shape[1])


@unpermute.register_fake
def _(x: Tensor, rows: Tensor, by_row: Tensor, starts: Tensor) -> Tensor:
    return x.new_empty(starts.shape[0], x.shape[1])


def _save_indices(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


# Each is the other's backward.
permute.register_autograd(
    lambda ctx, grad: (unpermute(grad, *ctx.saved_tensors), None, None, None), setup_context=_save_indices
)
unpermute.register_autograd(
    lambda ctx, grad: (permute(grad, *ctx.saved_tensors), None, None, None), setup_context=_save_indices
)


def scale(x: Tensor, scores: Tensor) -> Tensor:
    """`x` [pairs, width] times float32 `scores` [pairs]: an FP32 product, rounded once to the dtype of `x`."""
    if torch.compiler.is_compiling() or x.dtype.itemsize >= 4 or not len(x):
        return (x * scores.unsqueeze(1)).to(x.dtype)
    # Eager `mul` would make FP32 copies. Batch norm, with a channel for each pair, mean 0 and variance 1, gives the
    # same bits from one kernel each way.
    mean, variance = torch.zeros_like(scores), torch.ones_like(scores)
    return torch.native_batch_norm(x.unsqueeze(0), scores, None, mean, variance, False, 0.0, 0.0)[0].squeeze(0)
