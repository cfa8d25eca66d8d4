"""`dispatch` and `combine`, for use inside any MoE layer."""

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from epautotune.errors import InputError
from epautotune.moe import fp8, ops
from epautotune.moe.ops import peers_of
from epautotune.space.target import FP8_BLOCK
from epautotune.state import STATE
from epautotune.transports.protocol import Backend


class Handle(NamedTuple):
    """Ties a combine to its dispatch. Only `counts` is for the caller."""

    counts: Tensor  # [local experts] int64: how many received rows chose each. On the CPU, so reading it is no sync
    ticket: Tensor
    link: Tensor
    num_tokens: int


class StartedCombine(NamedTuple):
    """A combine in flight."""

    expert_output: Tensor
    handle: Handle
    started: Tensor

    def wait(self, plus: Tensor | None = None) -> Tensor:
        """The sums, with `plus` added. Makes the current stream wait, not the host. Call it once.

        Passing the overlapped work's result as `plus` also keeps a compiler from moving that work past the wait.
        """
        handle = self.handle
        return ops.combine_wait(self.expert_output, plus, handle.link, handle.ticket, self.started, handle.num_tokens)


def dispatch(
    x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int | None = None
) -> tuple[Tensor, Tensor, Tensor, Handle]:
    """Send each token to the ranks that hold its experts. Collective and differentiable.

    Takes `x` [tokens, hidden], and `topk_idx` (global expert ids, or -1 for none) and `topk_weights`, both [tokens, k].
    Returns `recv_x` [rows, hidden] with one row for each token that chose any expert of this rank, in no promised
    order; `recv_topk_idx` [rows, k] with local expert ids and -1 elsewhere; float32 `recv_topk_weights` [rows, k],
    0 in the -1 slots; and the handle for `combine`.

    `num_experts` is the layer's, by default that of `setup()`. Input that one rank refuses raises on all of the group.
    """
    backend, _ = STATE.active()
    workload = backend.target.workload
    if problem := _problem(x, topk_idx, topk_weights, num_experts, backend):
        torch.compiler.disable(_refuse)(problem, x, topk_idx, backend)
    local_experts = (num_experts or workload.num_experts) // workload.num_ranks
    cast = fp8.quantize(x.detach()) if workload.fp8 else (None, None)
    rows, idx, weights, counts, ticket, link, values, scales = ops.dispatch(
        x, topk_idx.long(), topk_weights.float(), local_experts, *cast, num_experts is not None
    )
    if workload.fp8:
        rows = fp8.Restore.apply(rows, values, scales)
    return rows, idx, weights, Handle(counts, ticket, link, x.shape[0])


@overload
def combine(expert_output: Tensor, handle: Handle, *, overlap: Literal[False] = False) -> Tensor: ...
@overload
def combine(expert_output: Tensor, handle: Handle, *, overlap: Literal[True]) -> StartedCombine: ...
def combine(expert_output: Tensor, handle: Handle, *, overlap: bool = False) -> Tensor | StartedCombine:
    """Return each row of `expert_output` [rows, hidden] to its token, and sum them unweighted: [tokens, hidden].

    Collective and differentiable. With `overlap`, returns at once an object whose `wait()` gives the result.
    """
    if not isinstance(handle, Handle):
        raise InputError(f"combine: handle is a {type(handle).__name__}. Pass the fourth value that dispatch returned.")
    if not isinstance(expert_output, Tensor) or not expert_output.is_floating_point():
        raise InputError("combine: expert_output must be a floating-point tensor with one row for each row of recv_x.")
    started = StartedCombine(expert_output, handle, ops.combine_start(expert_output.detach(), handle.ticket, overlap))
    if torch.compiler.is_compiling():
        _keep_alive_without_tokens(handle.num_tokens)
    return started if overlap else started.wait()


def _keep_alive_without_tokens(num_tokens: int) -> None:
    """Inductor deletes the calls behind an empty result, and the peers would hang. A break makes them graph outputs."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(num_tokens == 0):
        torch._dynamo.graph_break()  # under fullgraph=True, give this rank one token whose topk_idx is -1


def _refuse(problem: str, x: object, topk_idx: object, backend: Backend) -> None:
    """Take the shape of the other ranks' call from what is sound in this one, and else from the last."""
    work, (hidden, top_k, dtype) = backend.target.workload, peers_of(backend).last_call
    if isinstance(x, Tensor) and x.dim():
        if 0 < x.shape[-1] <= work.hidden and not (work.fp8 and x.shape[-1] % FP8_BLOCK):
            hidden = x.shape[-1]
        if x.is_floating_point() and x.dtype.itemsize >= 2:
            dtype = x.dtype
    if isinstance(topk_idx, Tensor) and topk_idx.dim() > 1 and 0 < topk_idx.shape[-1] <= work.top_k:
        top_k = topk_idx.shape[-1]
    ops.refuse(problem, (hidden, top_k, dtype))


def _problem(
    x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int | None, backend: Backend
) -> str | None:
    for name, tensor in (("x", x), ("topk_idx", topk_idx), ("topk_weights", topk_weights)):
        if not isinstance(tensor, Tensor):
            return f"dispatch: {name} is a {type(tensor).__name__}. Pass a tensor."
        if tensor.device.type != backend.device.type:
            return f"dispatch: {name} is on {tensor.device}. Move it to {backend.device}, the group's device."
    if x.dim() != 2 or topk_idx.dim() != 2 or topk_idx.shape != topk_weights.shape or x.shape[0] != topk_idx.shape[0]:
        return (
            f"dispatch: x is {list(x.shape)}, topk_idx {list(topk_idx.shape)} and topk_weights "
            f"{list(topk_weights.shape)}. They must be [tokens, hidden], [tokens, k] and [tokens, k]."
        )
    if not x.is_floating_point() or x.dtype.itemsize < 2:
        return f"dispatch: x is {x.dtype}. Pass 16 or more bits of float; [deepep] fp8 = true sends it as FP8."
    if topk_idx.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8):
        return f"dispatch: topk_idx is {topk_idx.dtype}. Pass signed integers, and the weights after them."
    workload = backend.target.workload
    for key, given, most in (("dim", x.shape[1], workload.hidden), ("top_k", topk_idx.shape[1], workload.top_k)):
        if not 0 < given <= most:
            return (
                f"dispatch: the call's {key} is {given}, and setup() sized its buffer for 1 to {most}. "
                f"Set [model] {key} to the largest that any layer uses."
            )
    if workload.fp8 and x.shape[1] % FP8_BLOCK:
        return f"dispatch: FP8 needs a width that is a multiple of {FP8_BLOCK}. Pad x, or turn off fp8."
    most, ranks = workload.num_experts, workload.num_ranks
    if num_experts is None or (isinstance(num_experts, int) and 0 < num_experts <= most and not num_experts % ranks):
        return None
    return (
        f"dispatch: num_experts is {num_experts!r}, and setup() prepared for multiples of {ranks} up to {most}. Give "
        "each rank the same number of experts, and set [model] num_experts to the most that any layer has."
    )
