"""FP8 rows in DeepEP's form: e4m3 values, and one float32 scale for each 128 columns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epautotune.space.target import FP8_BLOCK

_LARGEST = 448.0
_SMALLEST_RANGE = 1e-12  # keeps the scale of an all-zero block above zero


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.contiguous().unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(2).float().clamp(min=_SMALLEST_RANGE) / _LARGEST
    return _rounded(torch.div, blocks, scales, torch.float8_e4m3fn), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # Torch has no arithmetic on FP8. BF16 holds every e4m3 value, but a CPU kernel would only widen it again.
    blocks = values.unflatten(1, (-1, FP8_BLOCK)).to(torch.bfloat16 if values.is_cuda else torch.float32)
    return _rounded(torch.mul, blocks, scales, dtype)


def _rounded(operation: Callable[..., Tensor], blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of `operation(block, its scale)`, computed in at least FP32 and then rounded to `dtype`."""
    if torch.compiler.is_compiling():
        return operation(blocks, scales.unsqueeze(2)).to(dtype).flatten(1)
    # Given `out`, a CUDA kernel rounds as it stores, and makes no FP32 copy.
    return operation(blocks, scales.unsqueeze(2), out=torch.empty_like(blocks, dtype=dtype)).flatten(1)


class Restore(torch.autograd.Function):
    """`dequantize` to the dtype of `carrier`, which is never read and takes the rows' gradient unchanged."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        # A Function's result can be changed in place only if it is no view.
        return dequantize(values, scales, carrier.dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
