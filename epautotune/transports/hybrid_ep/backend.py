"""Hybrid-EP's calls: the permuting ones, which frameworks make and trials time, and the plain ones for our layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

from epautotune.errors import InputError
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting, round_up
from epautotune.space.target import Target, check_shape
from epautotune.transports.hybrid_ep.checks import REBUILD, is_for_one_domain, ranks_in_domain
from epautotune.transports.hybrid_ep.spec import BUILD_ARGUMENTS, FUSED, HIDDEN_STEP, capacity, steer
from epautotune.transports.installed import pristine
from epautotune.transports.protocol import (
    Combined,
    DeepEPBackend,
    Payload,
    Pending,
    Permuted,
    PermutingBackend,
    Received,
    Route,
    Routing,
    largest,
    synchronize,
)

T = TypeVar("T")


class _Sent(NamedTuple):
    """The handle of a plain dispatch, and what turns Hybrid-EP's dense weights back into slots."""

    handle: tuple[Any, ...]
    padded_tokens: int
    topk_idx: Tensor
    recv_topk_idx: Tensor


def _steered(kind: type, settings: dict[Op, Setting]) -> Any:
    """Return a subclass whose fresh dispatches take `settings` as they then are, whatever the variables say."""

    class Steered(kind):
        def update_template_config(self, **asked: Any) -> Any:
            return steer(self, super().update_template_config, Pair(**settings), **asked)

    return Steered


def _dense(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """Put each value into its column, and leave out those for column -1."""
    return values.new_zeros(len(values), width + 1).scatter_(1, columns + 1, values)[:, 1:].contiguous()


def _lengthened(rows: Tensor, length: int) -> Tensor:
    return rows if len(rows) == length else pad(rows, (0, 0, 0, length - len(rows)))


class HybridEP(DeepEPBackend, PermutingBackend):
    token_step = 8  # it reads and gathers the routing in pieces of 16 bytes, and an id may have two
    own_stream = False
    group: dist.ProcessGroup
    _side: torch.cuda.Stream | None = None  # for calls that overlap

    def __init__(self, target: Target, group: dist.ProcessGroup, device: torch.device, size: BufferSize) -> None:
        super().__init__(target, group, device, size)
        if domain := ranks_in_domain(group):
            target = dataclasses.replace(target, num_nodes=max(group.size() // domain, 1))
            if target.num_nodes > 1 and is_for_one_domain():  # whose constructor would abort
                raise InputError(
                    f"the group spans {target.num_nodes} NVLink domains, and Hybrid-EP only one. {REBUILD}"
                )
        check_shape(target)
        work = target.workload
        self.buffer = _steered(pristine(self.installed.module.HybridEPBuffer), self._settings)(
            group,
            hidden_dim=work.hidden,
            max_num_of_tokens_per_rank=largest(capacity(target), group, device),
            num_local_experts=work.local_experts,
            num_sms_dispatch_api=size.num_qps or None,
            num_sms_combine_api=size.num_qps or None,
            **{name: value for name, value in target.calls.items() if name in BUILD_ARGUMENTS},
        )
        self._capacity = self.buffer.configurer.buffer_config.max_num_of_tokens_per_rank
        self.target = dataclasses.replace(target, num_nodes=self.buffer.num_of_nodes)
        self.size = self.target.size(())._replace(num_qps=size.num_qps)  # its bytes go by the domains that it found

    @classmethod
    def borrow(cls, target: Target, buffer: Any, device: torch.device) -> DeepEPBackend:
        self: Any = super().borrow(target, buffer, device)
        self._capacity = buffer.configurer.buffer_config.max_num_of_tokens_per_rank
        self.buffer.__class__ = _steered(type(self.buffer), self._settings)
        return self

    @functools.cached_property
    def _settings(self) -> dict[Op, Setting]:
        return dict(zip(OPS, self.target.baseline or self.target.default(), strict=True))

    def expect(self, *settings: Setting) -> None:
        self._settings.update((setting.op, setting) for setting in settings)

    def _call(self, call: Callable[[], T], overlap: bool, *inputs: object) -> Pending[T]:
        """Make a call after the last has ended, as they share their memory. Hybrid-EP uses the current stream."""
        if self.device.type != "cuda":
            return Pending(call())
        current = torch.cuda.current_stream(self.device)
        if not overlap:
            if self._side:
                current.wait_stream(self._side)
            return Pending(call())
        side = self._side = self._side or torch.cuda.Stream(self.device, priority=-1)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            outputs = call()
        done = side.record_event()
        for tensors, stream in ((inputs, side), (outputs, current)):
            for tensor in tree_leaves(tensors):
                if isinstance(tensor, Tensor) and tensor.is_cuda:  # a blocking call's counts are on the host
                    tensor.record_stream(stream)
        return Pending(outputs, lambda: torch.cuda.current_stream(self.device).wait_event(done))

    def dispatch_permuted(self, x: Payload, routing: Routing, handle: Any, overlap: bool) -> Pending[Permuted]:
        work, calls = self.target.workload, self.target.calls
        keywords = {"pad_multiple": calls.get("pad_multiple"), "fuse_permute_dispatch": self.target.options[FUSED]}
        if handle or calls.get("non_blocking"):
            keywords |= {"num_permuted_tokens": routing.num_rows, "non_blocking": not handle}
        fresh = {"probs": routing.probs, "num_of_experts": work.num_experts, "use_fp8": work.fp8}
        ids = {"topk_idx": routing.topk_idx, "topk_weights": routing.topk_weights}  # later builds take the probs
        fresh |= ids if calls.get("topk_idx") else {"routing_map": routing.map}
        given = {"handle": handle} if handle else fresh
        sent, scales = (x[0].view(torch.uint8), x[1]) if isinstance(x, tuple) else (x, None)

        def call() -> Permuted:
            rows, probs, got_scales, *rest = self.buffer.dispatch_with_permute(
                hidden=sent, scaling_factor=scales, num_of_experts_per_rank=work.local_experts, **keywords, **given
            )
            return Permuted(rows if scales is None else (rows, got_scales), probs, *rest)

        return self._call(call, overlap, x, routing)

    def combine_permuted(self, x: Tensor, probs: Tensor | None, handle: Any, overlap: bool) -> Pending[Combined]:
        keywords = {"hidden": x, "probs": probs, "handle": handle, "fuse_unpermute_combine": self.target.options[FUSED]}
        return self._call(lambda: self.buffer.combine_with_unpermute(**keywords), overlap, x, probs)

    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, setting: Setting, overlap: bool = False
    ) -> Pending[Received]:
        if isinstance(x, tuple):
            raise InputError("Hybrid-EP sends no BF16 gradients after FP8 rows. Set [deepep] fp8 = false.")
        self.check_capacity(len(x), self._capacity)
        work = self.target.workload
        length, counts, recv_idx, recv_weights = self._exchange_routing(x, topk_idx, topk_weights)
        routing_map = _dense(topk_idx >= 0, topk_idx, work.num_experts)
        padded, routing_map = _lengthened(x, length), _lengthened(routing_map, length)
        kept = topk_idx.clone(), recv_idx.clone()  # the caller may change both
        self._settings["dispatch"] = setting

        def call() -> Received:
            rows, _, _, handle = self.buffer.dispatch(padded, routing_map=routing_map)
            route = Route(_Sent(handle, length, *kept), setting.num_sms, len(x), counts)
            return Received(rows, recv_idx, recv_weights, route)

        return self._call(call, overlap, padded, routing_map)

    def _exchange_routing(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor
    ) -> tuple[int, list[int], Tensor, Tensor]:
        """Return the length that all ranks pad to, and this rank's counts, ids and weights.

        Hybrid-EP delivers no ids, and hangs unless all ranks send the same shape. So each rank tells all the others.
        """
        work, (num_tokens, top_k) = self.target.workload, topk_idx.shape
        slots = torch.full((2, self._capacity + 1, work.top_k), -1, dtype=torch.int32, device=self.device)
        slots[0, :num_tokens, :top_k], slots[1, :num_tokens, :top_k] = topk_idx, topk_weights.view(torch.int32)
        slots[0, -1], slots[1, -1] = num_tokens, x.shape[1]
        everyone = slots.new_empty(work.num_ranks, *slots.shape)
        dist.all_gather(list(everyone), slots, self.group)
        lengths, widths = everyone[:, :, -1, 0].T.tolist()
        if len(set(widths)) > 1 or widths[0] % HIDDEN_STEP:
            raise InputError(
                f"dispatch got rows of width {' and '.join(map(str, sorted(set(widths))))}. Hybrid-EP needs one width "
                f"on all ranks, and a multiple of {HIDDEN_STEP}."
            )
        ids, weights = (everyone[:, part, : max(lengths), :top_k].flatten(0, 1) for part in (0, 1))
        local = ids.long() - self.group.rank() * work.local_experts
        here = (local >= 0) & (local < work.local_experts)
        rows = here.any(1).nonzero()[:, 0]
        local, here = local[rows].masked_fill_(~here[rows], -1), here[rows]
        counts = (local.flatten() + 1).bincount(minlength=work.local_experts + 1)[1:].tolist()
        return round_up(max(*lengths, 1), self.token_step), counts, local, (weights[rows] * here).view(torch.float32)

    def redispatch(self, x: Tensor, route: Route, setting: Setting, overlap: bool = False) -> Pending[Tensor]:
        sent: _Sent = route.handle
        padded = _lengthened(x, sent.padded_tokens)
        keywords = {
            "num_of_experts": self.target.workload.num_experts,
            "num_dispatched_tokens": len(sent.recv_topk_idx),
        }
        return self._call(lambda: self.buffer.dispatch(padded, handle=sent.handle, **keywords)[0], overlap, padded)

    def combine(
        self, x: Tensor, route: Route, setting: Setting, topk_weights: Tensor | None = None, overlap: bool = False
    ) -> Pending[Combined]:
        sent: _Sent = route.handle
        probs, local_experts = None, self.target.workload.local_experts
        if topk_weights is not None:  # a column for each expert of the domain
            columns = torch.where(
                sent.recv_topk_idx < 0, -1, sent.recv_topk_idx + self.buffer.local_rank * local_experts
            )
            probs = _dense(topk_weights, columns, local_experts * self.buffer.num_of_hybrid_ep_ranks_per_nvlink_domain)

        def call() -> Combined:
            rows, dense = self.buffer.combine(x, probs, sent.handle)
            if len(rows) > route.num_tokens:  # a view would not pass for the output of an op
                rows = rows[: route.num_tokens].clone()
            if probs is None:
                return rows, None
            return rows, dense.gather(1, sent.topk_idx.clamp(min=0)).masked_fill_(sent.topk_idx < 0, 0)

        return self._call(call, overlap, x, probs, sent.topk_idx)

    def close(self) -> None:
        if self.buffer is not None and not self.borrowed:
            synchronize(self.device)
        self.buffer = None  # it has only a destructor


BACKEND = HybridEP
