"""Chooses each token's experts, in FP32 whatever the activations' dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epautotune.config.schema import Model
from epautotune.moe.permute import save_inputs

_HAS_MIXED_MM = torch.__version__ >= "2.9" and torch.version.hip is None


@torch.library.custom_op("epautotune::router_logits", mutates_args=())
def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """An op of its own: no FP32 copy of `x` is kept, and a checkpoint policy that counts matmuls does not count it."""
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == weight.dtype == torch.bfloat16 and _HAS_MIXED_MM:
            return torch.mm(x, weight.T, out_dtype=torch.float32)  # exact products, summed in FP32 on tensor cores
        if x.is_cpu and x.numel() and torch.backends.mkldnn.is_available():
            # Twice as fast as the default BLAS on AMD processors.
            return torch.ops.mkldnn._linear_pointwise(x.float().contiguous(), weight.float(), None, "none", [], "")
        return F.linear(x.float(), weight.float())


@router_logits.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    # Both results are rounded to their input's dtype anyway, so these two products can use the tensor cores.
    with torch.autocast(x.device.type, enabled=False):
        return grad.to(x.dtype) @ weight.to(x.dtype), grad.T.to(weight.dtype) @ x.to(weight.dtype)


router_logits.register_autograd(_differentiate, setup_context=save_inputs)


class Router(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.dim, shape.num_experts, bias=False)
        self.top_k, self.score_func = shape.top_k, shape.score_func
        self.route_norm, self.route_scale = shape.route_norm, shape.route_scale
        self.num_groups = shape.num_expert_groups or 1
        self.num_limited_groups = shape.num_limited_groups or self.num_groups
        self.frozen_idx: Tensor | None = None  # replaces the choice, so that rounding cannot reroute a comparison

    def forward(self, x: Tensor, expert_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`x` [tokens, dim] to `topk_idx` and float32 `topk_weights` [tokens, k]. The bias sways only the ids."""
        logits = router_logits(x, self.gate.weight)
        scores = logits.sigmoid() if self.score_func == "sigmoid" else logits.softmax(1)
        topk_idx = self._choose(scores.detach(), expert_bias) if self.frozen_idx is None else self.frozen_idx
        weights = scores.gather(1, topk_idx)
        if self.route_norm:
            # A compiler may square the divisor in the backward pass, so the floor's square must not underflow.
            weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-12)
        return topk_idx, weights * self.route_scale

    def _choose(self, scores: Tensor, expert_bias: Tensor | None) -> Tensor:
        if expert_bias is not None:
            scores = scores + expert_bias
        if self.num_limited_groups < self.num_groups:
            groups = scores.unflatten(1, (self.num_groups, -1))
            merit = groups.topk(min(2, groups.shape[2]), 2).values.sum(2)  # DeepSeek-V3's rule
            best = merit.topk(self.num_limited_groups, 1, sorted=False).indices
            closed = torch.ones_like(merit, dtype=torch.bool).scatter(1, best, False)
            scores = groups.masked_fill(closed.unsqueeze(2), -torch.inf).flatten(1)
        return scores.topk(self.top_k, 1, sorted=False).indices
