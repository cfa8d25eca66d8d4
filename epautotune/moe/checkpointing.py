"""Activation checkpointing that knows which of the layer's ops must not run twice."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import epautotune.moe.layer  # noqa: F401  (registers the ops)

_ours, _aten = torch.ops.epautotune, torch.ops.aten

# The communication, and the routing that its rows belong to. A policy of one's own should save all or none of these.
_EXCHANGE = _ours.dispatch, _ours.combine_start, _ours.combine_wait
SAVED_OPS = frozenset(op.default for op in (*_EXCHANGE, _ours.router_logits, _ours.sort_pairs, _aten.topk))
_ATTENTIONS = "cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu"
_ATTENTION_OPS = frozenset(getattr(_aten, f"_scaled_dot_product_{kind}").default for kind in _ATTENTIONS)


def selective_contexts() -> tuple[Any, Any]:
    """A `context_fn` for torch's `checkpoint`. Saves `SAVED_OPS`, attention and every second dense matmul."""
    matmuls = {False: 0, True: 0}  # older torch asks the policy again while it recomputes

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        save = op in SAVED_OPS or op in _ATTENTION_OPS
        if op is _aten.mm.default:
            matmuls[context.is_recompute] += 1
            save = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if save else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def checkpointed(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """`function` under an [activation_checkpoint] mode. To compile it too, compile what this returns."""
    if mode == "none":
        return function
    options: dict[str, Any] = {"context_fn": selective_contexts} if mode == "selective" else {}
    return lambda *args: checkpoint(function, *args, use_reentrant=False, **options)
