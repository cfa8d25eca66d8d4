"""One matrix product for each expert, over pairs that are sorted by expert.

They are ops of our own because torch's grouped GEMM compiles for BF16 only, and is a loop with a host sync on GPUs
that lack its kernel. Our loop takes its sizes from `counts`, which is on the CPU.
"""

from typing import Any

import torch
from torch import Tensor

_MOST_GROUPS = 1023


def _has_kernel(x: Tensor, widths: tuple[int, ...], num_groups: int) -> bool:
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
    """`x` [pairs, in] times `weight` [experts, in, out]."""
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


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, counts, ends = ctx.saved_tensors
    grad_x = grouped_matmul(grad, weight.mT, counts, ends) if ctx.needs_input_grad[0] else None
    # Weights are stored [experts, out, in], and this gives their gradient the same layout.
    grad_weight = grouped_outer(grad, x, counts, ends).mT if ctx.needs_input_grad[1] else None
    return grad_x, grad_weight, None, None


grouped_matmul.register_autograd(_differentiate, setup_context=_save)
