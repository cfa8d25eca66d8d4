"""The MoE layer."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from epautotune.config.schema import Model, routing_conflicts
from epautotune.errors import InputError
from epautotune.moe.exchange import combine, dispatch
from epautotune.moe.experts import Experts, SharedExperts
from epautotune.moe.ops import refuse
from epautotune.moe.router import Router
from epautotune.moe.shares import Share, current_share
from epautotune.state import STATE


class MoE(nn.Module):
    """A router, this rank's share of the experts, and shared experts: [..., dim] to [..., dim].

    Arguments are the keys of [model]; those left out come from the config given to `setup()`. With `expert_parallel`
    off the layer holds every expert, communicates with nobody and needs no `setup()`.

    An expert's gradient is the sum over the tokens of all ranks of the group. The other gradients are this rank's own.

    Parameters are plain tensors of this rank's experts. In a state dict they are DTensors of all experts.
    """

    expert_bias: Tensor | None
    tokens_per_expert: Tensor | None
    _dispatch = staticmethod(dispatch)  # `verify` steps in here to see each token's gradient

    def __init__(
        self,
        dim: int | None = None,
        num_experts: int | None = None,
        top_k: int | None = None,
        *,
        moe_inter_dim: int | None = None,
        num_shared_experts: int | None = None,
        num_expert_groups: int | None = None,
        num_limited_groups: int | None = None,
        score_func: Literal["softmax", "sigmoid"] | None = None,
        route_norm: bool | None = None,
        route_scale: float | None = None,
        score_before_experts: bool | None = None,
        load_balance_coeff: float | None = None,
        mlp_bias: bool | None = None,
        expert_parallel: bool = True,
    ) -> None:
        given = {key: value for key, value in locals().items() if key in Model.model_fields and value is not None}
        super().__init__()
        shape = _shape(given, expert_parallel)
        self.dim, self.expert_parallel, self.load_balance_coeff = shape.dim, expert_parallel, shape.load_balance_coeff
        self.router = Router(shape)
        self.experts = Experts(shape, current_share() if expert_parallel else Share())
        self.shared_experts = SharedExperts(shape) if shape.num_shared_experts else None
        balanced = shape.load_balance_coeff is not None
        self.register_buffer("expert_bias", torch.zeros(shape.num_experts, dtype=torch.float32) if balanced else None)
        load = torch.zeros(shape.num_experts, dtype=torch.int64) if balanced else None
        self.register_buffer("tokens_per_expert", load, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.dim:
            problem = f"MoE: the input is {list(x.shape)}. Its last size must be the layer's dim, {self.dim}."
            if not self.expert_parallel:
                raise InputError(problem)
            device = x.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
            torch.compiler.disable(refuse)(problem, (self.dim, self.router.top_k, dtype))
        tokens = x.reshape(-1, self.dim)
        topk_idx, topk_weights = self.router(tokens, self.expert_bias)
        if self.tokens_per_expert is not None and self.training:
            # Recomputation counts every token twice, which leaves the signs in `balance` as they are.
            self.tokens_per_expert.add_(self._count(topk_idx))
        if torch.is_autocast_enabled(x.device.type):
            tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
        if not self.expert_parallel:
            y = self.experts(tokens, topk_idx, topk_weights, self._count(topk_idx).cpu())
            return (y if self.shared_experts is None else y + self.shared_experts(tokens)).view(x.shape)
        *received, handle = self._dispatch(tokens, topk_idx, topk_weights, num_experts=self.router.gate.out_features)
        outputs = self.experts(*received, handle.counts)
        if self.shared_experts is None:
            return combine(outputs, handle).view(x.shape)
        started = combine(outputs, handle, overlap=True)
        return started.wait(plus=self.shared_experts(tokens)).view(x.shape)

    def _count(self, topk_idx: Tensor) -> Tensor:
        ids = topk_idx.flatten()  # bincount would sync to learn its size
        return ids.new_zeros(self.router.gate.out_features).scatter_add(0, ids, torch.ones_like(ids))

    @torch.no_grad()
    def balance(self, group: dist.ProcessGroup | None = None) -> None:
        """Move the bias towards the experts that had less than the mean load (arXiv:2408.15664).

        Call it once per optimizer step on every rank of `group`: the data-parallel ranks, by default all ranks.
        """
        if self.expert_bias is None or self.tokens_per_expert is None or self.load_balance_coeff is None:
            return
        load = self.tokens_per_expert
        if dist.is_initialized():
            dist.all_reduce(load, group=group)
        step = (load.sum() - load * len(load)).sign() * self.load_balance_coeff
        self.expert_bias += step - step.mean()
        load.zero_()

    def reset_parameters(self) -> None:
        """Like torch's own modules, resets only what this one holds itself."""
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.expert_bias is not None and prefix + "expert_bias" in state_dict:
            self.expert_bias = self.expert_bias.float()  # `assign` takes the file's dtype
            # Counts from before belong to another bias, and after `to_empty` they are noise.
            if self.tokens_per_expert is None or self.tokens_per_expert.device != self.expert_bias.device:
                self.tokens_per_expert = self.expert_bias.new_empty(self.expert_bias.shape, dtype=torch.int64)
            self.tokens_per_expert.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """Keeps the bias FP32 through `.to(dtype)`, since BF16 would round its steps away."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self


def _shape(given: dict[str, Any], expert_parallel: bool) -> Model:
    work = STATE.active()[0].target.workload if expert_parallel else None
    stored = STATE.config.model.model_dump(exclude_unset=True) if STATE.config else {}
    try:
        shape = Model.model_validate(stored | given)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{key}: " for key in first["loc"])
        remedy = "Pass it, or call setup() first" if first["type"] == "missing" else "Correct the argument"
        raise InputError(f"MoE: {where}{first['msg']}. {remedy}.") from None
    for conflict in routing_conflicts(shape):
        raise InputError(f"MoE: {conflict.removeprefix('[model] ')}")
    if work and (shape.num_experts != work.num_experts or shape.dim > work.hidden or shape.top_k > work.top_k):
        raise InputError(
            f"MoE: dim {shape.dim}, {shape.num_experts} experts and top_k {shape.top_k} do not fit what setup() "
            f"prepared: dim up to {work.hidden}, {work.num_experts} experts and top_k up to {work.top_k}. "
            "Change [model] or the arguments."
        )
    return shape
