"""The buffer of DeepEP 2.x, with one output row per token and rank."""

import dataclasses
import itertools
import math

import torch
from torch import Tensor

from . import _rules
from ._call import Call
from ._jit import Kernels
from ._machine import RELEASE, hosts_of, machine, option, without
from ._rules import TRAP, Fabric, Traffic
from ._stream import EventHandle
from ._wire import Wire, add_up, ranks_hit, to_local

_LATEST = RELEASE == "2.5"
NAME = "EPBuffer" if _LATEST else "ElasticBuffer"
_narrowed = without({
    "2.1": ["lb_allocation_plan_or_num_bytes", "defer_epilogue", "wait_comm_stream", "context_idx"],
    "2.5": ["num_cpu_bytes", "previous_event_before_epilogue", "use_comm_stream"],
})  # fmt: skip
_kernels = Kernels(shared_through="EP_JIT_CACHE_DIR")
_shuffler = torch.Generator()  # the caller's random numbers must not depend on the back end


@dataclasses.dataclass(eq=False)
class EPHandle:
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_recv_tokens_per_expert_list: list
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    recv_src_metadata: Tensor  # column 0: source rank * num_max_tokens_per_rank + source token
    _channels: int
    _ids_version: int | None
    do_expand: bool = False


def _version(tensor):
    return tensor._version if _LATEST and not tensor.is_inference() else None


def _fabric(group, *modes):
    runs = [len(list(members)) for _, members in itertools.groupby(hosts_of(group))]
    return Fabric(group.size(), math.gcd(*runs), *modes, slot_alignment=64 if _LATEST else 32)


def check_fast_rdma_atomic_support():
    return bool(option("FAST_ATOMICS"))


def _pick(rows, order):
    return None if rows is None else rows.view(torch.uint8)[order].view(rows.dtype)  # FP8 has few CPU kernels


class Buffer:
    @_narrowed
    def __init__(
        self, group, num_bytes=None, num_cpu_bytes=0, num_max_tokens_per_rank=0, hidden=0, num_topk=0,
        use_fp8_dispatch=False, lb_allocation_plan_or_num_bytes=0, deterministic=False, allow_hybrid_mode=True,
        allow_multiple_reduction=True, prefer_overlap_with_compute=True, sl_idx=None if _LATEST else 3,
        num_allocated_qps=0, num_cpu_timeout_secs=300, num_gpu_timeout_secs=100, explicitly_destroy=False,
    ):  # fmt: skip
        modes = allow_hybrid_mode, allow_multiple_reduction
        if num_bytes is None:
            shape = num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
            num_bytes = self.get_buffer_size_hint(group, *shape, *modes)
        qps = num_allocated_qps or ((65 if check_fast_rdma_atomic_support() else 129) if allow_hybrid_mode else 17)
        self._modes = {
            "prefer_overlap_with_compute": bool(prefer_overlap_with_compute), "deterministic": bool(deterministic),
            "allow_hybrid_mode": bool(allow_hybrid_mode), "allow_multiple_reduction": bool(allow_multiple_reduction),
        }  # fmt: skip
        call = Call("buffer", group, api="v2", num_bytes=num_bytes, num_qps=qps, **self._modes)
        call.unmodelled(num_cpu_bytes=num_cpu_bytes, lb_allocation_plan_or_num_bytes=lb_allocation_plan_or_num_bytes)
        call.need_ints(num_bytes=num_bytes, num_allocated_qps=qps)
        call.need_ints(num_cpu_timeout_secs=num_cpu_timeout_secs, num_gpu_timeout_secs=num_gpu_timeout_secs)
        call.need(num_bytes > 0 and num_bytes % _rules.V2_ALIGNMENT == 0, "num_bytes is a positive multiple of 2 MiB")
        call.need(qps <= 1024 or not _LATEST, "at most 1024 queue pairs")
        self.group, self.rank_idx, self.num_ranks = group, group.rank(), group.size()
        self.num_bytes, self.num_max_tokens_per_rank, self.num_allocated_qps = num_bytes, num_max_tokens_per_rank, qps
        self.allow_hybrid_mode, self.allow_multiple_reduction = modes
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self._fabric = _fabric(group, *modes, prefer_overlap_with_compute)
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self._timeout_s = num_gpu_timeout_secs
        self.runtime = Wire(call, group, (num_bytes, qps, self._fabric), num_gpu_timeout_secs)

    def destroy(self):
        Call("destroy", self.group).need(self.explicitly_destroy, "built with explicitly_destroy", error=AssertionError)
        if self.runtime is not None:
            self.runtime.open("destroy").accept()
            self.barrier()
            self.runtime = None

    @_narrowed
    def barrier(
        self, use_comm_stream=True, wait_comm_stream=True, with_cpu_sync=False, sequential=True, context_idx=None
    ):
        self.runtime.meet(self.runtime.open("barrier"))
        self.runtime.stream.record(not with_cpu_sync and not (use_comm_stream and wait_comm_stream))

    @staticmethod
    def capture():
        return EventHandle()

    @staticmethod
    def get_buffer_size_hint(
        group, num_max_tokens_per_rank, hidden, num_topk=0, use_fp8_dispatch=False, allow_hybrid_mode=True,
        allow_multiple_reduction=True,
    ):  # fmt: skip
        call = Call("config")
        call.need_ints(num_max_tokens_per_rank=num_max_tokens_per_rank, hidden=hidden, num_topk=num_topk)
        call.need(num_max_tokens_per_rank > 0 and hidden > 0, "tokens and hidden are positive")
        itemsize, scales = (1, math.ceil(hidden / 32)) if use_fp8_dispatch else (2, 0)
        traffic = Traffic("dispatch", False, hidden, itemsize, scales, num_topk or 32)
        call.need(traffic.row_bytes % 32 == 0, "a row is a multiple of 32 bytes")
        return _fabric(group, allow_hybrid_mode, allow_multiple_reduction).size_hint(traffic, num_max_tokens_per_rank)

    def get_logical_domain_size(self):
        return self._fabric.scaleout, self._fabric.scaleup

    def get_physical_domain_size(self):
        return self.num_ranks // self._fabric.nvlink_ranks, self._fabric.nvlink_ranks

    def get_theoretical_num_sms(
        self, num_experts, num_topk, num_scaleout_topk=0, rdma_gbs=0, nvlink_gbs=0,
        sm_read_gbs=0 if _LATEST else 200, sm_write_gbs=0 if _LATEST else 50,
    ):  # fmt: skip
        call = Call("config")
        call.need_ints(num_experts=num_experts, num_topk=num_topk)
        call.need(not num_scaleout_topk, "num_scaleout_topk is 0", error=AssertionError)
        call.need(num_experts % self.num_ranks == 0, "the ranks divide the experts", error=AssertionError)
        if option("FORMULA") == "fail" and not (rdma_gbs and nvlink_gbs):  # as when ibstat or nvidia-smi says nothing
            raise ZeroDivisionError("float division by zero")
        rates = rdma_gbs or 50, nvlink_gbs or 430, sm_read_gbs or 180, sm_write_gbs or 45
        return self._fabric.formula_sms(machine(), num_experts, num_topk, *rates)

    def get_theoretical_num_qps(self, num_sms):
        return min(self.num_allocated_qps, num_sms * 16 + 1 if self.allow_hybrid_mode else min(num_sms, 9))

    def _open(self, op, handle, weights, events, asynchronous, on_comm_stream):
        call = self.runtime.open(op, api="v2", expand=False, asynchronous=bool(asynchronous), **self._modes)
        call.fields.update(cached=handle is not None, with_topk=weights is not None)
        call.need_unfilled_memory()
        call.need(all(e is None or isinstance(e, EventHandle) for e in events), "a bare EventHandle", error=TypeError)
        call.need(on_comm_stream or events[0] is None, "previous_event goes with allocate_on_comm_stream")
        if handle is not None or op == "combine":
            call.need(isinstance(handle, EPHandle), "a dispatch's handle", error=AttributeError)
            untouched = _version(handle.topk_idx) == handle._ids_version
            call.need(untouched, "topk_idx is unchanged while its handle is used", error=AssertionError)
        return call

    def _admit(self, call, num_sms, num_qps, traffic, capacity, channels):
        """Check the call against every rule, and compile it. Returns what the ranks must agree on, num_sms first."""
        call.need_ints(num_sms=num_sms, num_qps=num_qps)
        num_sms += num_sms % 2 * _LATEST
        num_qps = num_qps or self.get_theoretical_num_qps(num_sms)
        call.fields.update(num_sms=num_sms, num_qps=num_qps)
        call.need(num_qps <= self.num_allocated_qps, "num_qps <= num_allocated_qps", error=AssertionError)
        call.need(self._fabric.bytes_for(traffic, capacity) <= self.num_bytes, "the call fits num_bytes")
        call.obey(_rules.v2_call(machine(), self._fabric, num_sms, traffic, channels))
        shape = self._fabric, capacity, *traffic[2:]
        _kernels.load(call, traffic.op, *shape, traffic.cached, num_sms, num_qps, self._timeout_s)
        _kernels.load(call, f"{traffic.op}_epilogue", *shape)
        return num_sms, num_qps, capacity, call.fields["with_topk"], *traffic[1:]

    def _sources(self, handle):
        source = handle.recv_src_metadata[:, 0].long()
        return source.argsort(), (source // handle.num_max_tokens_per_rank).bincount(minlength=self.num_ranks)

    @_narrowed
    def dispatch(
        self, x, topk_idx=None, topk_weights=None, cumulative_local_expert_recv_stats=None, num_experts=None,
        num_max_tokens_per_rank=None, expert_alignment=None, num_sms=0, num_qps=0, previous_event=None,
        previous_event_before_epilogue=None, async_with_compute_stream=False, allocate_on_comm_stream=False,
        handle=None, do_handle_copy=not _LATEST, do_cpu_sync=None, do_expand=False, do_zero_padding=False,
        use_tma_aligned_col_major_sf=False, defer_epilogue=False,
    ):  # fmt: skip
        events, cached = (previous_event, previous_event_before_epilogue), handle is not None
        call = self._open("dispatch", handle, topk_weights, events, async_with_compute_stream, allocate_on_comm_stream)
        call.unmodelled(
            cumulative_local_expert_recv_stats=cumulative_local_expert_recv_stats is not None, do_expand=do_expand,
            do_zero_padding=do_zero_padding, do_cpu_sync=not cached and do_cpu_sync is False,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf, defer_epilogue=defer_epilogue,
        )  # fmt: skip
        call.need(not (_LATEST and do_handle_copy), "do_handle_copy is off", error=AssertionError)
        known = None, self.num_max_tokens_per_rank, 1
        if cached:
            call.need(topk_idx is None and not do_cpu_sync, "no topk_idx or sync with a handle", error=AssertionError)
            topk_idx = handle.topk_idx
            known = handle.num_experts, handle.num_max_tokens_per_rank, handle.expert_alignment
        given = num_experts, num_max_tokens_per_rank, expert_alignment
        experts, capacity, alignment = sizes = [k if g is None else g for g, k in zip(given, known, strict=True)]
        call.need(not cached or tuple(sizes) == known, "the sizes are the handle's", error=AssertionError)
        call.need_ints(num_experts=experts, num_max_tokens_per_rank=capacity, expert_alignment=alignment)
        x, scales = call.unpack(x)
        call.need(len(x) <= capacity, "at most num_max_tokens_per_rank tokens")
        call.need_tensor("topk_idx", topk_idx, torch.int64, len(x), -1)
        if topk_weights is not None:
            call.need_tensor("topk_weights", topk_weights, torch.float32, *topk_idx.shape)
        top_k, width = topk_idx.size(1), 0 if scales is None else scales.size(1)
        traffic = Traffic("dispatch", cached, x.size(1), x.element_size(), width, top_k, experts)
        call.fields["explicit"] = bool(num_sms)
        num_sms = num_sms or self.get_theoretical_num_sms(num_experts, top_k)  # even with a handle
        agreed = self._admit(call, num_sms, num_qps, traffic, capacity, handle._channels if cached else None)
        ranked = topk_idx.sort(1).values
        call.need((ranked < experts).all(), "expert ids are below num_experts", TRAP)
        call.need(not ((ranked.diff(dim=1) == 0) & (ranked[:, 1:] >= 0)).any(), "a token names no expert twice", TRAP)

        source = torch.arange(len(x))[:, None] + self.rank_idx * capacity
        in_rank, columns = ranks_hit(topk_idx, experts, self.num_ranks), (x, scales, topk_idx, topk_weights, source)
        expected = self._sources(handle)[1] if cached else None
        (x, scales, ids, weights, source), _, _ = self.runtime.scatter(call, agreed, in_rank, columns, expected)
        ids = to_local(ids, experts, self.group)  # unlike V1, the weights of other ranks' experts stay
        if not cached:
            peer, order = source[:, 0] // capacity % self.num_scaleup_ranks, torch.arange(len(source))
            if not self.deterministic:
                order = (peer + torch.rand(len(peer), generator=_shuffler) / 2).argsort()
            counts = ids[ids >= 0].bincount(minlength=experts // self.num_ranks).int()
            padded, kept = _rules.ceil_to(counts, alignment), topk_idx.clone() if do_handle_copy else topk_idx
            handle = EPHandle(
                experts, alignment, capacity, agreed[0], kept, len(order), padded.tolist(), counts,
                padded.cumsum(0).int(), peer.bincount(minlength=self.num_scaleup_ranks).cumsum(0).int(),
                source[order].int().repeat(1, top_k + 2), self._fabric.channels(agreed[0], traffic), _version(kept),
            )  # fmt: skip
        order = self._sources(handle)[0].argsort()
        x, scales, ids, weights = (_pick(rows, order) for rows in (x, scales, ids, weights))
        call.deliver(x)
        event = self.runtime.stream.record(async_with_compute_stream, x, scales, ids, weights)
        return x if scales is None else (x, scales), ids, weights, handle, event

    @_narrowed
    def combine(
        self, x, handle, topk_weights=None, bias=None, num_sms=0, num_qps=0, previous_event=None,
        previous_event_before_epilogue=None, async_with_compute_stream=False, allocate_on_comm_stream=False,
        defer_epilogue=False,
    ):  # fmt: skip
        events = previous_event, previous_event_before_epilogue
        call = self._open("combine", handle, topk_weights, events, async_with_compute_stream, allocate_on_comm_stream)
        call.unmodelled(bias=bias is not None, defer_epilogue=defer_epilogue)
        (tokens, top_k), rows = handle.topk_idx.shape, handle.num_recv_tokens
        call.need_tensor("x", x, torch.bfloat16, rows, -1)
        if topk_weights is not None:
            call.need_tensor("topk_weights", topk_weights, torch.float32, rows, top_k)
        call.fields.update(explicit=bool(num_sms), fp8=False, tokens=tokens, hidden=x.size(1), rows=rows)
        traffic = Traffic("combine", True, x.size(1), top_k=top_k, experts=handle.num_experts)
        capacity = handle.num_max_tokens_per_rank
        agreed = self._admit(call, num_sms or handle.num_sms, num_qps, traffic, capacity, handle._channels)

        in_rank, (order, per_source) = (
            ranks_hit(handle.topk_idx, traffic.experts, self.num_ranks),
            self._sources(handle),
        )
        (x, weights), _, _ = self.runtime.exchange(call, agreed, order, per_source, (x, topk_weights), in_rank.sum(0))
        per_node = self.num_scaleout_ranks > 1 and self.allow_multiple_reduction
        x = add_up(x, in_rank, self.num_scaleup_ranks if per_node else 0)
        if weights is not None:  # gathered, not summed: a slot comes from the rank that has its expert
            peer, token = in_rank.T.nonzero().T
            owner = handle.topk_idx[token] * self.num_ranks // traffic.experts
            weights = add_up(weights.masked_fill(owner != peer[:, None], 0), in_rank)
        call.deliver(x)
        return x, weights, self.runtime.stream.record(async_with_compute_stream, x, weights)
