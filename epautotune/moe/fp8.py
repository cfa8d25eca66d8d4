"""FP8 rows in DeepEP's form: e4m3 values, and one float32 scale for each 128 columns."""

import torch
from torch import Tensor

from epautotune.space.shapes import FP8_BLOCK

_LARGEST = 448.0
_SMALLEST_RANGE = 1e-12  # keeps the scale of an all-zero block above zero


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(2).float().clamp_(min=_SMALLEST_RANGE) / _LARGEST
    return (blocks / scales.unsqueeze(2)).to(torch.float8_e4m3fn).flatten(1), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.unflatten(1, (-1, FP8_BLOCK)).float().mul_(scales.unsqueeze(2)).to(dtype).flatten(1)
