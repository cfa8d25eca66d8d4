"""The routed experts of one rank, and the shared ones. Both are SwiGLU: w2(silu(w1 x) * w3 x)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from epautotune.config.schema import Model
from epautotune.errors import InputError
from epautotune.moe.permute import Pairs, grouped_matmul, permute, scale, sort_pairs, unpermute
from epautotune.moe.shares import Share, current_share, watch
from epautotune.state import STATE


class Experts(nn.Module):
    w1: Tensor  # [local experts, width, dim]
    w3: Tensor  # [local experts, width, dim]
    w2: Tensor  # [local experts, dim, width]
    b1: Tensor | None
    b3: Tensor | None
    b2: Tensor | None

    def __init__(self, shape: Model, share: Share) -> None:
        super().__init__()
        count = shape.num_experts // len(share.ranks)
        held = range(share.place * count, (share.place + 1) * count)  # the global ids of this rank's experts
        self.share, self.held, self.score_before_experts = share, held, shape.score_before_experts
        up, down = (shape.expert_width, shape.dim), (shape.dim, shape.expert_width)
        for name, (outputs, inputs) in (("1", up), ("3", up), ("2", down)):
            self.register_parameter(f"w{name}", nn.Parameter(torch.empty(len(held), outputs, inputs)))
            bias = nn.Parameter(torch.empty(len(held), outputs)) if shape.mlp_bias else None
            self.register_parameter(f"b{name}", bias)
        self.reset_parameters()
        watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A layer that was pickled whole may come from another group, or from a version that kept only `held`.
        share, count = current_share(), STATE.backend and STATE.backend.target.workload.local_experts
        fits = count == len(self.held) and self.held.start == share.place * len(self.held)
        self.share = share if fits else state.get("share", Share())
        watch(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, parameter in self._parameters.items():
                if parameter is not None:
                    destination[prefix + name] = self.share.to_saved(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        error_messages = args[-1]
        for name, own in self.state_dict(keep_vars=True).items():  # which has FSDP put its shards in place
            if isinstance(saved := state_dict.get(key := prefix + name), Tensor):
                try:
                    state_dict[key] = self.share.from_saved(key, saved, own)
                except InputError as error:
                    error_messages.append(str(error))
                    state_dict[key] = own
                if name == "w1":
                    self.share.warn_if_repeated(key, saved, own)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As nn.Linear. Each expert has its own stream, so one seed gives one model however it is split over ranks."""
        if self.w1.is_meta:
            return
        seed, generator = int(torch.randint(2**31, (), device="cpu")), torch.Generator(self.w1.device)
        for local, expert in enumerate(self.held):
            generator.manual_seed(seed + expert)
            for weight, bias in ((self.w1, self.b1), (self.w3, self.b3), (self.w2, self.b2)):
                bound = weight.shape[2] ** -0.5
                for parameter in (weight,) if bias is None else (weight, bias):
                    parameter[local].uniform_(-bound, bound, generator=generator)

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, counts: Tensor) -> Tensor:
        """From what `dispatch` delivered to what `combine` takes: the weighted sum of each row's local experts."""
        pairs = Pairs(*sort_pairs(topk_idx, counts))
        scores = topk_weights.flatten().index_select(0, pairs.slots)

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, scaled: bool = False) -> Tensor:
            outputs = grouped_matmul(inputs, weight.to(x.dtype).mT, counts, pairs.ends)
            if scaled:
                outputs = scale(outputs, scores)
            if bias is None:
                return outputs
            # As a product with a one-hot matrix, the bias gets a gradient that is summed in FP32 and without atomics.
            one_hot = topk_idx.flatten()[pairs.slots, None] == torch.arange(len(self.held), device=x.device)
            return torch.addmm(outputs, one_hot.to(x.dtype), bias.to(x.dtype))

        # A score commutes with a matrix product, so it is applied on the side that has fewer columns.
        _, width, dim = self.w1.shape
        inputs, before = permute(x, pairs), self.score_before_experts
        scale_products = before and 2 * width < dim
        if before and not scale_products:
            inputs = scale(inputs, scores)
        gate, up = linear(inputs, self.w1, self.b1, scale_products), linear(inputs, self.w3, self.b3, scale_products)
        hidden = swiglu(gate, up)
        if before:
            outputs = linear(hidden, self.w2, self.b2)
        elif self.b2 is None and width <= dim:
            outputs = linear(scale(hidden, scores), self.w2, None)
        else:
            outputs = scale(linear(hidden, self.w2, self.b2), scores)
        return unpermute(outputs, pairs)


class SharedExperts(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        width = shape.num_shared_experts * shape.expert_width
        self.w1 = nn.Linear(shape.dim, width, bias=False)
        self.w3 = nn.Linear(shape.dim, width, bias=False)
        self.w2 = nn.Linear(width, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x), self.w3(x)))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
