"""The C++ half of V1's `Buffer`, which 2.1 keeps unchanged. The low-latency calls are left out."""

import weakref

import torch
from torch import Tensor

from tests.cudasim.device import host_sync
from tests.cudasim.extension import nvshmem, wire
from tests.cudasim.extension.binding import (
    bound,
    checked,
    checked_if_given,
    machine,
    not_simulated,
    obey,
    require,
    require_on_device,
)
from tests.cudasim.extension.config import Config
from tests.cudasim.extension.events import EventHandle, finish
from tests.double.deep_ep._rules import Allocation, Traffic, ceil_to, v1_buffer, v1_call
from tests.double.deep_ep._wire import ranks_hit

NVL_PEERS = 8  # V1 takes each run of 8 ranks for a node, whatever the hosts are
SOURCE_META_BYTES = 8


def _check_streams(previous_event, asynchronous, allocate_on_comm_stream):
    if allocate_on_comm_stream:
        require(previous_event is not None and asynchronous, "allocate_on_comm_stream has a previous event and async")


def _padded(rows, length, value):
    return None if rows is None else torch.cat([rows, rows.new_full((length - len(rows), rows.size(1)), value)])


class Buffer:
    @bound
    def __init__(
        self,
        rank: int,
        num_ranks: int,
        num_nvl_bytes: int,
        num_rdma_bytes: int,
        low_latency_mode: bool,
        explicitly_destroy: bool,
        enable_shrink: bool,
        use_fabric: bool,
    ):
        not_simulated(low_latency_mode=low_latency_mode, enable_shrink=enable_shrink)
        wire.require_whole_job(rank, num_ranks)
        self._rank, self._ranks, self._nodes = rank, num_ranks, max(num_ranks // NVL_PEERS, 1)
        self._machine = machine("1")
        self._allocation = Allocation(num_ranks, num_nvl_bytes, num_rdma_bytes, num_qps=1)  # until NVSHMEM starts
        obey(v1_buffer(self._machine, self._allocation))
        self._available = self._destroyed = False
        self._end_nvshmem = None

    def is_available(self):
        return self._available

    def get_num_rdma_ranks(self):
        return self._nodes

    def get_rdma_rank(self):
        return self._rank // NVL_PEERS

    @bound
    def get_root_rdma_rank(self, in_group: bool):
        return self._rank % NVL_PEERS if in_group else 0

    def get_local_device_id(self):
        return torch.cuda.current_device()

    def get_local_ipc_handle(self):
        return bytearray(f"memory of host {self._rank // wire.ranks_per_host()}".encode())

    def get_local_nvshmem_unique_id(self):
        require(self.get_rdma_rank() == 0, "Only RDMA rank 0 can get NVSHMEM unique ID")
        return nvshmem.unique_id()

    @bound
    def sync(self, device_ids: list, ipc_handles: list, root_unique_id: bytearray | None):
        require(not self._available, "sync is called once")
        require(len(device_ids) == len(ipc_handles) == self._ranks, "every rank gave its device and its memory")
        first = self.get_rdma_rank() * NVL_PEERS
        if any(handle != self.get_local_ipc_handle() for handle in ipc_handles[first : first + NVL_PEERS]):
            raise RuntimeError("Failed: CUDA error cudasim:1 'invalid resource handle' (an NVLink peer's host differs)")
        wire.meet({"op": "buffer", "rdma_bytes": self._allocation.rdma_bytes})  # NVSHMEM's heap is symmetric
        if self._allocation.rdma_bytes:
            num_qps = nvshmem.init(root_unique_id, self.get_root_rdma_rank(True))
            self._allocation = self._allocation._replace(num_qps=num_qps)
            self._end_nvshmem = weakref.finalize(self, nvshmem.finalize)
        self._available = True

    def destroy(self):
        require(not self._destroyed, "not destroyed")
        torch.cuda.synchronize()
        wire.meet({"op": "destroy"})
        if self._end_nvshmem:
            self._end_nvshmem()
        self._available, self._destroyed = False, True

    @bound
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventHandle | None,
        asynchronous: bool,
        allocate_on_comm_stream: bool,
    ):
        ids = checked("topk_idx", topk_idx, torch.int64, None, None)
        require(num_experts > 0, "num_experts > 0")
        _check_streams(previous_event, asynchronous, allocate_on_comm_stream)
        in_rank = ranks_hit(ids, num_experts, self._ranks)
        per_node = ranks_hit(ids, num_experts, self._nodes).sum(0).int() if self._nodes > 1 else None
        per_expert = ids[(ids >= 0) & (ids < num_experts)].bincount(minlength=num_experts).int()
        layout, event = finish([topk_idx], [in_rank.sum(0).int(), per_node, per_expert, in_rank], asynchronous)
        return *layout, event

    @bound
    def intranode_dispatch(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        num_tokens_per_rank: Tensor | None,
        is_token_in_rank: Tensor,
        num_tokens_per_expert: Tensor | None,
        cached_num_recv_tokens: int,
        cached_rank_prefix_matrix: Tensor | None,
        cached_channel_prefix_matrix: Tensor | None,
        expert_alignment: int,
        num_worst_tokens: int,
        config: Config,
        previous_event: EventHandle | None,
        asynchronous: bool,
        allocate_on_comm_stream: bool,
    ):
        _check_streams(previous_event, asynchronous, allocate_on_comm_stream)
        ranks, channels = self._ranks, config._knobs.num_sms // 2
        if cached := cached_rank_prefix_matrix is not None:
            checked("rank_prefix_matrix", cached_rank_prefix_matrix, torch.int32, ranks, ranks)
            checked("channel_prefix_matrix", cached_channel_prefix_matrix, torch.int32, ranks, channels)
        inputs = x, x_scales, topk_idx, topk_weights, num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert
        cached_rows = cached_num_recv_tokens if cached else None
        arrived, counts, sources, sent = self._dispatch(
            *inputs, cached_rows, expert_alignment, config, num_worst_tokens
        )
        by_channel = wire.unused(ranks, channels), wire.unused(ranks, channels)
        handle = sent.cumsum(0).int(), *by_channel, sources[:, 1].int(), wire.unused(len(x), ranks)
        results, event = finish(inputs, [*arrived, *handle], asynchronous)
        return *results[:4], counts, *results[4:], event

    @bound
    def intranode_combine(
        self,
        x: Tensor,
        topk_weights: Tensor | None,
        bias_0: Tensor | None,
        bias_1: Tensor | None,
        src_idx: Tensor,
        rank_prefix_matrix: Tensor,
        channel_prefix_matrix: Tensor,
        send_head: Tensor,
        config: Config,
        previous_event: EventHandle | None,
        asynchronous: bool,
        allocate_on_comm_stream: bool,
    ):
        _check_streams(previous_event, asynchronous, allocate_on_comm_stream)
        ranks, channels = self._ranks, config._knobs.num_sms // 2
        tokens = checked("src_idx", src_idx, torch.int32, len(x))
        ends = checked("rank_prefix_matrix", rank_prefix_matrix, torch.int32, ranks, ranks)[:, self._rank]
        checked("channel_prefix_matrix", channel_prefix_matrix, torch.int32, ranks, channels)
        checked("send_head", send_head, torch.int32, None, ranks)
        senders = (torch.arange(len(x))[:, None] >= ends).sum(1)
        sources = torch.stack([senders, tokens.long()], 1)
        return self._combine(x, topk_weights, (bias_0, bias_1), sources, len(send_head), config, asynchronous)

    @bound
    def internode_dispatch(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        num_tokens_per_rank: Tensor | None,
        num_tokens_per_rdma_rank: Tensor | None,
        is_token_in_rank: Tensor,
        num_tokens_per_expert: Tensor | None,
        cached_num_recv_tokens: int,
        cached_num_rdma_recv_tokens: int,
        cached_rdma_channel_prefix_matrix: Tensor | None,
        cached_recv_rdma_rank_prefix_sum: Tensor | None,
        cached_gbl_channel_prefix_matrix: Tensor | None,
        cached_recv_gbl_rank_prefix_sum: Tensor | None,
        expert_alignment: int,
        num_worst_tokens: int,
        config: Config,
        previous_event: EventHandle | None,
        asynchronous: bool,
        allocate_on_comm_stream: bool,
    ):
        not_simulated(num_worst_tokens=num_worst_tokens)
        _check_streams(previous_event, asynchronous, allocate_on_comm_stream)
        ranks, nodes, channels = self._ranks, self._nodes, config._knobs.num_sms // 2
        if cached := cached_rdma_channel_prefix_matrix is not None:
            checked("rdma_channel_prefix_matrix", cached_rdma_channel_prefix_matrix, torch.int32, nodes, channels)
            checked("recv_rdma_rank_prefix_sum", cached_recv_rdma_rank_prefix_sum, torch.int32, nodes)
            checked("gbl_channel_prefix_matrix", cached_gbl_channel_prefix_matrix, torch.int32, ranks, channels)
            checked("recv_gbl_rank_prefix_sum", cached_recv_gbl_rank_prefix_sum, torch.int32, ranks)
        else:
            checked("num_tokens_per_rdma_rank", num_tokens_per_rdma_rank, torch.int32, nodes)
        inputs = x, x_scales, topk_idx, topk_weights, num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert
        cached_rows = cached_num_recv_tokens if cached else None
        arrived, counts, sources, sent = self._dispatch(*inputs, cached_rows, expert_alignment, config)
        handle = (
            wire.unused(nodes, channels),
            wire.unused(ranks, channels),
            None if cached else wire.unused(nodes, channels),
            wire.unused(nodes),
            None if cached else wire.unused(ranks, channels),
            sent[:, self._rank].cumsum(0).int(),
            None if cached else sources.int().view(torch.uint8),
            None if cached else wire.unused(len(x), nodes),
            None if cached else wire.unused(len(sources), NVL_PEERS),
        )
        results, event = finish([*inputs, num_tokens_per_rdma_rank], [*arrived, *handle], asynchronous)
        return *results[:4], counts, *results[4:], event

    @bound
    def internode_combine(
        self,
        x: Tensor,
        topk_weights: Tensor | None,
        bias_0: Tensor | None,
        bias_1: Tensor | None,
        src_meta: Tensor,
        is_combined_token_in_rank: Tensor,
        rdma_channel_prefix_matrix: Tensor,
        rdma_rank_prefix_sum: Tensor,
        gbl_channel_prefix_matrix: Tensor,
        combined_rdma_head: Tensor,
        combined_nvl_head: Tensor,
        config: Config,
        previous_event: EventHandle | None,
        asynchronous: bool,
        allocate_on_comm_stream: bool,
    ):
        _check_streams(previous_event, asynchronous, allocate_on_comm_stream)
        ranks, nodes, channels = self._ranks, self._nodes, config._knobs.num_sms // 2
        sources = checked("src_meta", src_meta, torch.uint8, None, SOURCE_META_BYTES).view(torch.int32)
        num_tokens = len(checked("is_combined_token_in_rank", is_combined_token_in_rank, torch.bool, None, ranks))
        checked("rdma_channel_prefix_matrix", rdma_channel_prefix_matrix, torch.int32, nodes, channels)
        checked("rdma_rank_prefix_sum", rdma_rank_prefix_sum, torch.int32, nodes)
        checked("gbl_channel_prefix_matrix", gbl_channel_prefix_matrix, torch.int32, ranks, channels)
        checked("combined_rdma_head", combined_rdma_head, torch.int32, num_tokens, nodes)
        checked("combined_nvl_head", combined_nvl_head, torch.int32, None, NVL_PEERS)
        require_on_device(len(x) == len(sources), "x has a row for each one that was received")
        return self._combine(x, topk_weights, (bias_0, bias_1), sources, num_tokens, config, asynchronous)

    def _admit(self, traffic, config):
        """Checks the kernels' limits, and returns what the ranks must agree on."""
        obey(v1_call(self._machine, self._allocation, config._knobs, traffic))
        return traffic._asdict() | config._knobs._asdict()

    def _dispatch(
        self, x, scales, ids, weights, per_rank, in_rank, per_expert, cached_rows, alignment, config, worst_rows=0
    ):
        """Returns the four columns that arrive, the rows per local expert, and `wire.scatter`'s sources and counts."""
        cached, x = cached_rows is not None, checked("x", x, None, None, None)
        in_rank = checked("is_token_in_rank", in_rank, torch.bool, len(x), self._ranks)
        scales = checked_if_given("x_scales", scales, None, len(x), None, contiguous=False)
        if scales is not None:
            require(x.element_size() == 1, "scales go with 1-byte rows")
            require(scales.dtype in (torch.float32, torch.int32), "x_scales is float32 or int32")
        require((ids is None) == (weights is None), "topk_idx and topk_weights come together")
        if ids is not None:
            ids = checked("topk_idx", ids, torch.int64, len(x), None)
            weights = checked("topk_weights", weights, torch.float32, *ids.shape)
        if not cached:
            per_rank = checked("num_tokens_per_rank", per_rank, torch.int32, self._ranks)
            per_expert = checked("num_tokens_per_expert", per_expert, torch.int32, None)
            require_on_device(per_rank.equal(in_rank.sum(0).int()), "num_tokens_per_rank counts is_token_in_rank")
            not_simulated(dispatch_without_topk_idx=ids is None)
        num_scales, top_k = (0 if column is None else column.size(1) for column in (scales, ids))
        experts = 0 if cached else len(per_expert)
        traffic = Traffic("dispatch", cached, x.size(1), x.element_size(), num_scales, top_k, experts)

        call = self._admit(traffic, config)
        (x, scales, ids, weights), sources, sent = wire.scatter(call, in_rank, [x, scales, ids, weights])
        if cached:
            require_on_device(len(x) == cached_rows, "all ranks use handles of the same dispatch")
            return (x, scales, None, None), [], sources, sent
        ids, counts = wire.local_experts(ids, experts // self._ranks)
        weights = weights.masked_fill(ids < 0, 0)
        if worst_rows:
            require_on_device(len(x) <= worst_rows, "num_worst_tokens holds all that arrives")
            x, scales, weights, sources = (_padded(rows, worst_rows, 0) for rows in (x, scales, weights, sources))
            return (x, scales, _padded(ids, worst_rows, -1), weights), [], sources, sent
        host_sync("DeepEP's count of received tokens")
        return (x, scales, ids, weights), ceil_to(counts, alignment).tolist(), sources, sent

    def _combine(self, x, topk_weights, biases, sources, num_tokens, config, asynchronous):
        reads = x, topk_weights, *biases
        x = checked("x", x, torch.bfloat16, None, None)
        weights = checked_if_given("topk_weights", topk_weights, torch.float32, len(x), None)
        biases = [checked_if_given("bias", bias, x.dtype, num_tokens, x.size(1)) for bias in biases]
        traffic = Traffic("combine", True, x.size(1), top_k=0 if weights is None else weights.size(1))

        (x, weights), _, tokens = wire.send_back(self._admit(traffic, config), sources, [x, weights])
        sums = wire.add_up(x, tokens, num_tokens, biases), wire.add_up(weights, tokens, num_tokens)
        results, event = finish(reads, sums, asynchronous)
        return *results, event
