"""`Config` and `Buffer` of DeepEP V1, without the low-latency calls."""

import os
import weakref

import torch
import torch.distributed as dist

from . import _rules
from ._call import Call
from ._machine import RELEASE, hosts_of, machine, without
from ._rules import HANG, TRAP, Allocation, Knobs, Traffic
from ._stream import EventHandle, EventOverlap
from ._wire import Wire, add_up, ranks_hit, to_local

# ranks: nvl_buffer, then the (NVL, RDMA) chunks of dispatch and of combine
_TABLE = {
    2: (256, (24, 6), (10, 6)), 4: (256, (6, 6), (9, 6)), 8: (256, (6, 6), (4, 6)), 16: (288, (36, 20), (4, 12)),
    144: (720, (32, 12), (2, 8)), 160: (720, (28, 12), (2, 8)),
} | ({
    24: (288, (8, 32), (1, 8)), 32: (288, (32, 32), (1, 8)), 64: (288, (20, 28), (1, 20)),
    128: (560, (20, 32), (1, 12)),
} if machine().early else {
    **dict.fromkeys((24, 32, 48, 64), (288, (32, 8), (1, 8))),
    96: (480, (20, 12), (1, 8)), 128: (560, (20, 12), (1, 8)),
})  # fmt: skip
_knobs = weakref.WeakKeyDictionary()  # a real Config shows none of its fields


class Config:
    __slots__ = ("__weakref__",)

    def __init__(
        self, num_sms=20, num_max_nvl_chunked_send_tokens=6, num_max_nvl_chunked_recv_tokens=256,
        num_max_rdma_chunked_send_tokens=6, num_max_rdma_chunked_recv_tokens=256,
    ):  # fmt: skip
        nvl = num_max_nvl_chunked_send_tokens, num_max_nvl_chunked_recv_tokens
        knobs = Knobs(num_sms, *nvl, num_max_rdma_chunked_send_tokens, num_max_rdma_chunked_recv_tokens)
        call = Call("config", **knobs._asdict())
        call.need_ints(**knobs._asdict())
        call.need(max(knobs) <= _rules.INT_MAX, "fields fit a C int", error=TypeError)
        call.obey(_rules.v1_config(knobs))
        _knobs[self] = Knobs(*map(int, knobs))

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot pickle 'Config' object")

    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks, /):
        return _hint(Knobs.nvl_hint, _knobs[self], hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks, /):
        return _hint(Knobs.rdma_hint, _knobs[self], hidden_bytes, num_ranks)


def _hint(formula, knobs, hidden_bytes, ranks):
    call = Call("config")
    call.need_ints(hidden_bytes=hidden_bytes, num_ranks=ranks)
    call.need(ranks <= 8 or ranks % 8 == knobs.num_sms % 2 == 0, "whole nodes and an even num_sms above 8 ranks")
    return formula(knobs, int(hidden_bytes), int(ranks))


def _default(column, ranks):
    Call("config").need(ranks in _TABLE, f"Unsupported number of EP ranks: {ranks}", error=AssertionError)
    nvl_chunk, rdma_chunk = _TABLE[ranks][column]
    return Config(Buffer.num_sms, nvl_chunk, _TABLE[ranks][0], rdma_chunk, 128)


class _Nvshmem:
    """One to a process. Its peers are fixed for good, and its queue pairs for as long as any buffer uses it."""

    peers = None
    users = weakref.WeakKeyDictionary()  # noqa: RUF012 (wire -> queue pairs)


class Buffer:
    num_sms = 20

    @without({
        "1.2.1": ["allow_nvlink_for_normal_mode", "use_fabric", "enable_shrink"], "1": ["allow_nvlink_for_normal_mode"],
        "2.1": ["allow_nvlink_for_normal_mode", "use_fabric"], "hybrid": ["enable_shrink"],
    })  # fmt: skip
    def __init__(
        self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=24,
        allow_nvlink_for_normal_mode=True, allow_nvlink_for_low_latency_mode=True, allow_mnnvl=False, use_fabric=False,
        explicitly_destroy=False, enable_shrink=False, comm=None,
    ):  # fmt: skip
        qps = next(iter(_Nvshmem.users.values()), num_qps_per_rank) if num_rdma_bytes else num_qps_per_rank
        call = Call("buffer", group, api="v1", nvl_bytes=num_nvl_bytes, rdma_bytes=num_rdma_bytes, num_qps=qps)
        fabric = bool(allow_mnnvl if RELEASE == "2.1" else use_fabric)
        call.fields.update(asked_qps=num_qps_per_rank, use_fabric=fabric)
        call.unmodelled(comm=group is None, enable_shrink=enable_shrink, PCIe=not allow_nvlink_for_normal_mode)
        call.need_ints(num_nvl_bytes=num_nvl_bytes, num_rdma_bytes=num_rdma_bytes)
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self._allocation = Allocation(self.group_size, num_nvl_bytes, num_rdma_bytes, qps)
        call.obey(_rules.v1_buffer(machine(), self._allocation, low_latency_mode))
        if num_nvl_bytes and not fabric:
            hosts = hosts_of(group)
            local = all(len(set(hosts[first : first + 8])) == 1 for first in range(0, len(hosts), 8))
            call.need(local, "Failed: CUDA error 'invalid resource handle' (IPC stays on a host)", error=RuntimeError)
        self.runtime = Wire(call, group, (num_nvl_bytes, num_rdma_bytes, num_rdma_bytes and qps, fabric))
        if num_rdma_bytes:
            os.environ["NVSHMEM_IBGDA_NUM_RC_PER_PE"] = str(num_qps_per_rank)
            members = dist.get_process_group_ranks(group)
            peers = members if low_latency_mode else members[self.rank % 8 :: 8]
            _Nvshmem.peers = _Nvshmem.peers or peers
            call.need(peers == _Nvshmem.peers, "NVSHMEM keeps the peers of the process's first buffer", HANG)
            _Nvshmem.users[self.runtime] = qps

    def destroy(self):
        call = self.runtime.open("destroy")
        call.need(self.explicitly_destroy, "built with explicitly_destroy", error=AssertionError)
        call.need(self.group_size >= 8 or self.group_size in (2, 4) or not self.num_nvl_bytes, "Unsupported ranks")
        call.accept()
        self.runtime.meet(call)
        self.runtime.stream.record(False)
        _Nvshmem.users.pop(self.runtime, None)
        self.runtime = None

    @staticmethod
    def is_sm90_compiled():
        return True

    @staticmethod
    def set_num_sms(new_num_sms):
        Call("config").need(new_num_sms % 2 == 0, "num_sms is even", error=AssertionError)
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture():
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks):
        return _default(1, num_ranks)

    @staticmethod
    def get_combine_config(num_ranks):
        return _default(2, num_ranks)

    def _open(self, op, previous_event, asynchronous, on_comm_stream):
        call = self.runtime.open(op, api="v1", asynchronous=bool(asynchronous))
        event = getattr(previous_event, "event", None)
        call.need(event is None or isinstance(event, EventHandle), "an EventHandle is wrapped", error=TypeError)
        call.need(not on_comm_stream or (event and asynchronous), "allocate_on_comm_stream: an event and async_finish")
        return call

    def _admit(self, call, config, traffic, channels):
        """Check the call against every rule. Returns its knobs."""
        call.need_unfilled_memory()
        call.fields.update(explicit=config is not None, cached=traffic.cached, with_topk=traffic.top_k > 0)
        if config is None:  # looked up on the instance, which is where frameworks are patched
            config = getattr(self, f"get_{call.op}_config")(self.group_size)
        call.need(isinstance(config, Config), "config is a Config", error=TypeError)
        knobs = _knobs[config]
        call.fields.update(knobs._asdict())
        call.need(channels in (None, knobs.num_sms // 2), "num_sms is that of the handle's dispatch")
        call.obey(_rules.v1_call(machine(), self._allocation, knobs, traffic))
        return knobs

    def _nodes_hit(self, in_rank):
        return in_rank.view(len(in_rank), self.group_size // 8, 8).any(2)

    def _handle(self, in_rank, arrived, channels):
        """Of the real length and shapes, but only the routing and the rows per source are filled in."""

        def blank(*shape):
            return torch.zeros(shape, dtype=torch.int32)

        (tokens, ranks), rows, nodes = in_rank.shape, int(arrived.sum()), self.group_size // 8
        per_source = arrived.int()[:, None].repeat(1, channels)
        if ranks <= 8:
            return blank(ranks, ranks), blank(ranks, channels), per_source, blank(rows), in_rank, blank(tokens, ranks)
        return (
            in_rank, blank(nodes, channels), blank(ranks, channels), blank(nodes, channels), blank(nodes), per_source,
            blank(ranks), blank(rows, 8).byte(), blank(tokens, nodes), blank(rows, 8),
        )  # fmt: skip

    def _read(self, call, handle):
        length, routing, sources = (6, 4, 2) if self.group_size <= 8 else (10, 0, 5)
        call.need(isinstance(handle, tuple | list) and len(handle) == length, "a dispatch's handle", error=TypeError)
        return handle[routing], handle[sources][:, 0].long(), handle[1].size(1)

    def get_dispatch_layout(
        self, topk_idx, num_experts, previous_event=None, async_finish=False, allocate_on_comm_stream=False
    ):
        call = self._open("layout", previous_event, async_finish, allocate_on_comm_stream)
        call.need_tensor("topk_idx", topk_idx, torch.int64, -1, -1)
        call.need_ints(num_experts=num_experts)
        call.need(num_experts > 0, "num_experts > 0")
        call.fields.update(tokens=len(topk_idx), topk=topk_idx.size(1), experts=num_experts)
        call.accept()
        in_rank = ranks_hit(topk_idx, num_experts, self.group_size)
        per_node = self._nodes_hit(in_rank).sum(0).int() if self.group_size > 8 else None
        per_expert = (topk_idx.clamp(-1, num_experts).flatten() + 1).bincount(minlength=num_experts + 2)[1:-1].int()
        return in_rank.sum(0).int(), per_node, per_expert, in_rank, self.runtime.stream.record(async_finish)

    def dispatch(
        self, x, handle=None, num_tokens_per_rank=None, num_tokens_per_rdma_rank=None, is_token_in_rank=None,
        num_tokens_per_expert=None, topk_idx=None, topk_weights=None, expert_alignment=1, num_worst_tokens=0,
        config=None, previous_event=None, async_finish=False, allocate_on_comm_stream=False,
    ):  # fmt: skip
        call = self._open("dispatch", previous_event, async_finish, allocate_on_comm_stream)
        call.unmodelled(num_worst_tokens=num_worst_tokens)
        (x, scales), ranks, cached = call.unpack(x), self.group_size, handle is not None
        in_rank, expected, channels, experts, top_k, per_expert = is_token_in_rank, None, None, 0, 0, None
        if cached:
            call.need(topk_idx is None and topk_weights is None, "no top-k with a handle", error=AssertionError)
            in_rank, expected, channels = self._read(call, handle)
        call.need_tensor("is_token_in_rank", in_rank, torch.bool, len(x), ranks)
        if not cached:
            call.need_tensor("num_tokens_per_rank", num_tokens_per_rank, torch.int32, ranks)
            call.need_tensor("num_tokens_per_expert", num_tokens_per_expert, torch.int32, -1)
            experts = len(num_tokens_per_expert)
        if topk_idx is not None or topk_weights is not None:
            call.need_tensor("topk_idx", topk_idx, torch.int64, len(x), -1)
            call.need_tensor("topk_weights", topk_weights, torch.float32, *topk_idx.shape)
            top_k = topk_idx.size(1)
        width = 0 if scales is None else scales.size(1)
        traffic = Traffic("dispatch", cached, x.size(1), x.element_size(), width, top_k, experts)
        knobs = self._admit(call, config, traffic, channels)
        if not cached:
            call.need(num_tokens_per_rank.equal(in_rank.sum(0).int()), "the layout's rank counts are true", HANG)
            per_expert = num_tokens_per_expert.view(ranks, -1)
        if not cached and ranks > 8:
            call.need_tensor("num_tokens_per_rdma_rank", num_tokens_per_rdma_rank, torch.int32, ranks // 8)
            nodes = self._nodes_hit(in_rank)
            call.need(num_tokens_per_rdma_rank.equal(nodes.sum(0).int()), "the layout's node counts are true", HANG)
            call.need((nodes.sum(1) <= 8).all(), "a token goes to at most 8 nodes", TRAP)

        columns = x, scales, topk_idx, topk_weights
        (x, scales, ids, weights), arrived, totals = self.runtime.scatter(
            call, knobs + traffic[1:], in_rank, columns, expected, per_expert
        )
        call.deliver(x)
        if top_k:
            ids = to_local(ids, experts, self.group)
            weights = weights.masked_fill(ids < 0, 0)
        counts = None if cached else _rules.ceil_to(totals[: experts // ranks], expert_alignment).tolist()
        handle = None if cached else self._handle(in_rank, arrived, knobs.num_sms // 2)
        event = self.runtime.stream.record(async_finish, x, scales, ids, weights)
        return x if scales is None else (x, scales), ids, weights, counts, handle, event

    def combine(
        self, x, handle, topk_weights=None, bias=None, config=None, previous_event=None, async_finish=False,
        allocate_on_comm_stream=False,
    ):  # fmt: skip
        call = self._open("combine", previous_event, async_finish, allocate_on_comm_stream)
        call.unmodelled(bias=bias is not None)
        in_rank, per_source, channels = self._read(call, handle)
        rows, top_k = int(per_source.sum()), 0
        call.need_tensor("x", x, torch.bfloat16, rows, -1)
        if topk_weights is not None:
            call.need_tensor("topk_weights", topk_weights, torch.float32, rows, -1)
            top_k = topk_weights.size(1)
        call.fields.update(fp8=False, tokens=len(in_rank), hidden=x.size(1), rows=rows)
        traffic = Traffic("combine", True, x.size(1), top_k=top_k)
        knobs = self._admit(call, config, traffic, channels)

        (x, weights), _, _ = self.runtime.exchange(
            call, knobs + traffic[1:], torch.arange(rows), per_source, (x, topk_weights), in_rank.sum(0)
        )
        x = add_up(x, in_rank, 8 if self.group_size > 8 else 0)
        weights = add_up(weights, in_rank) if top_k else None
        call.deliver(x)
        return x, weights, self.runtime.stream.record(async_finish, x, weights)
