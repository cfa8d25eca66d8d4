"""The MoE layer written the plain way, as the yardstick for expert parallelism."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from epautotune.moe import fp8
from epautotune.moe.experts import Experts
from epautotune.moe.layer import MoE

Tap = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def plain_forward(moe: MoE, tap: Tap, with_fp8: bool, x: Tensor) -> Tensor:
    """`moe` holds every expert. `tap` sees the rows and weights that `dispatch` would be given."""
    tokens = x.reshape(-1, moe.dim)
    topk_idx, topk_weights = moe.router(tokens, moe.expert_bias)
    rows, topk_weights = tap(tokens, topk_weights)
    if with_fp8:
        rows = fp8.dequantize(*fp8.quantize(rows.detach()), rows.dtype) + (rows - rows.detach())
    y = _loop_over_experts(moe.experts, rows, topk_idx, topk_weights)
    return (y if moe.shared_experts is None else y + moe.shared_experts(tokens)).view(x.shape)


def _loop_over_experts(experts: Experts, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    parameters = (experts.w1, experts.b1, experts.w3, experts.b3, experts.w2, experts.b2)
    by_expert = ([None] * len(experts.held) if parameter is None else parameter.unbind() for parameter in parameters)
    wide = x.float()  # so that a token's gradients from its experts are summed in FP32
    y = torch.zeros_like(wide)
    for expert, (w1, b1, w3, b3, w2, b2) in enumerate(zip(*by_expert, strict=True)):
        token, slot = torch.where(topk_idx == expert)
        score = topk_weights[token, slot, None]
        rows = (wide[token] * score if experts.score_before_experts else wide[token]).to(x.dtype)
        out = F.linear(F.silu(F.linear(rows, w1, b1)) * F.linear(rows, w3, b3), w2, b2).float()
        y.index_add_(0, token, out if experts.score_before_experts else out * score)
    return y.to(x.dtype)
