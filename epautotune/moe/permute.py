"""From received rows to (row, expert) pairs sorted by expert, each expert's products over them, and back.

There is no padding, and no atomics or host sync.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_GROUPS = 1023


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
    return _Move.apply(x, True, pairs.rows, pairs.by_row, pairs.starts, pairs.places)


def unpermute(x: Tensor, pairs: Pairs) -> Tensor:
    """[pairs, width] to [rows, width], summed in FP32 and in slot order, in one pass."""
    return _Move.apply(x, False, pairs.rows, pairs.by_row, pairs.starts, pairs.places)


class _Move(torch.autograd.Function):
    """Each direction is the other's backward, where autograd's own would add with atomics. A compiler sees through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, out: bool, rows: Tensor, by_row: Tensor, starts: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, by_row, starts, places)
        ctx.out = out
        if out:
            return x.index_select(0, rows)
        if torch.compiler.is_compiling():
            return _sum_slots(x, places)
        if not len(x):
            return x.new_zeros(len(starts), x.shape[1])
        # Unfused, `_sum_slots` would pass over FP32 rows once for each slot.
        return F.embedding_bag(by_row, x.detach().contiguous(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, not ctx.out, *ctx.saved_tensors), None, None, None, None, None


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


def _has_kernel(x: Tensor, widths: tuple[int, ...], num_groups: int) -> bool:
    """Tell whether torch has a grouped GEMM. Its own fallback syncs, where our loops read `counts` on the CPU."""
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and torch.__version__ >= "2.9"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(x.device) in ((9, 0), (10, 0))
        and num_groups <= _MOST_GROUPS
        and all(width % 8 == 0 for width in widths)
    )


@torch.library.custom_op("epautotune::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, weight: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
    """`x` [pairs, in] times `weight` [experts, in, out]. An op of our own, as torch's compiles for BF16 only."""
    if len(x) and _has_kernel(x, weight.shape[1:], len(weight)):
        return torch._grouped_mm(x.contiguous(), weight, offs=ends)
    result, sizes = x.new_empty(len(x), weight.shape[2]), counts.numpy().tolist()
    for part, matrix, out in zip(x.split(sizes), weight, result.split(sizes), strict=True):
        torch.mm(part, matrix, out=out)
    return result


@torch.library.custom_op("epautotune::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
    """Each expert's `left.T @ right`: [experts, left's width, right's width]."""
    sizes, widths = counts.numpy().tolist(), (left.shape[1], right.shape[1])
    if len(left) and _has_kernel(left, widths, len(sizes)):
        result = torch._grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
        for expert, size in enumerate(sizes):
            if not size:  # the kernel need not write the result of an empty group
                result[expert].zero_()
        return result
    result = left.new_empty(len(sizes), *widths)
    for first, second, out in zip(left.split(sizes), right.split(sizes), result, strict=True):
        torch.mm(first.T, second, out=out)
    return result


@grouped_matmul.register_fake
def _(x: Tensor, weight: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[2])


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(counts.shape[0], left.shape[1], right.shape[1])


def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, counts, ends = ctx.saved_tensors
    grad_x = grouped_matmul(grad, weight.mT, counts, ends) if ctx.needs_input_grad[0] else None
    # Weights are stored [experts, out, in], and this gives their gradient the same layout.
    grad_weight = grouped_outer(grad, x, counts, ends).mT if ctx.needs_input_grad[1] else None
    return grad_x, grad_weight, None, None


grouped_matmul.register_autograd(_differentiate, setup_context=save_inputs)
