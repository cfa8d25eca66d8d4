"""A model under comparison: one batch, frozen routing, and every gradient in the order of the backward pass."""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.config.schema import Config
from epautotune.moe.exchange import dispatch
from epautotune.moe.layer import MoE
from epautotune.training.decoder import Decoder, is_expert, parameter_dtype
from epautotune.training.reference import plain_forward


class Outcome(NamedTuple):
    loss: Tensor
    grads: dict[str, Tensor]  # in backward order
    loss_scale: float  # which the gradients still carry


def is_per_token(name: str) -> bool:
    return ".moe.dispatch." in name


class _Tap:
    """Zeros that are added to the inputs of a dispatch, and so collect each token's gradient.

    One wrong row in thousands hardly moves a parameter's gradient, but it stands out here.
    """

    def __init__(self, config: Config, like: Tensor) -> None:
        tokens = config.training.local_batch_size * config.training.seq_len
        self.x = like.new_zeros(tokens, config.model.dim).requires_grad_()
        self.topk_weights = like.new_zeros(tokens, config.model.top_k, dtype=torch.float32).requires_grad_()

    def __call__(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
        return x + self.x, topk_weights + self.topk_weights

    def dispatch(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Any:
        x, topk_weights = self(x, topk_weights)
        return dispatch(x, topk_idx, topk_weights)


class ModelUnderTest:
    def __init__(self, config: Config, tokens: Tensor, expert_parallel: bool) -> None:
        """Without `expert_parallel`, the plain reference. The seed gives both the same weights."""
        self._tokens, dtype = tokens, parameter_dtype(config, tokens.device)
        torch.manual_seed(config.training.seed)
        with tokens.device:
            self.model = Decoder(config, expert_parallel, place=lambda block: block.to(dtype)).to(dtype)
        taps = {}
        for index, moe in enumerate(self.model.moes):
            tap = taps[f"layers.{index}.moe"] = _Tap(config, self.model.output.weight)
            if expert_parallel:
                moe._dispatch = tap.dispatch
            else:
                moe.forward = functools.partial(plain_forward, moe, tap, config.deepep.fp8)  # type: ignore[method-assign]
        leaves: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            leaves[name] = parameter
            if (layer := name.removesuffix(".router.gate.weight")) in taps:
                if config.model.top_k == 1 and config.model.route_norm:
                    del leaves[name]  # every weight is 1, and the gradient is rounding noise
                leaves[f"{layer}.dispatch.x"] = taps[layer].x
                leaves[f"{layer}.dispatch.topk_weights"] = taps[layer].topk_weights
        self._leaves = dict(reversed(leaves.items()))

    @torch.no_grad()
    def freeze_routing(self) -> None:
        """Keep the experts that the routers choose now."""

        def keep(router: Any, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
            router.frozen_idx = outputs[0]

        hooks = [moe.router.register_forward_hook(keep) for moe in self.model.moes]
        self.model(self._tokens)
        for hook in hooks:
            hook.remove()

    def copy_routing(self, moes: list[MoE]) -> None:
        for ours, theirs in zip(self.model.moes, moes, strict=True):
            ours.router.frozen_idx = theirs.router.frozen_idx

    def run(self, loss_scale: float) -> Outcome:
        loss = self.model(self._tokens)
        (loss * loss_scale).backward()
        grads = {}
        for name, leaf in self._leaves.items():
            grads[name], leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, None
        return Outcome(loss.detach(), grads, loss_scale)


def share_experts(outcome: Outcome, group: dist.ProcessGroup) -> None:
    """Reduce the reference's expert gradients to this rank's experts, summed over the tokens of the whole group."""
    for name in filter(is_expert, outcome.grads):
        for owner, part in zip(
            dist.get_process_group_ranks(group), outcome.grads[name].chunk(group.size()), strict=True
        ):
            total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            dist.reduce(total, owner, group=group)
            if owner == dist.get_rank():
                outcome.grads[name] = total
