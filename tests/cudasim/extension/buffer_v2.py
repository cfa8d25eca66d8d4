"""What the C++ halves of 2.1's `ElasticBuffer` and 2.5's `EPBuffer` share. The expanded layout is left out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tests.cudasim.device import host_sync
from tests.cudasim.extension import nccl, wire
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
from tests.cudasim.extension.events import EventHandle, finish
from tests.double.deep_ep._rules import V2_ALIGNMENT, Traffic, ceil_to, v2_call
from tests.double.deep_ep._wire import ranks_hit


@bound
def calculate_buffer_size(
    comm: int,
    num_max_tokens_per_rank: int,
    hidden: int,
    num_topk: int,
    use_fp8_dispatch: bool,
    allow_hybrid_mode: bool,
    allow_multiple_reduction: bool,
):
    require(num_max_tokens_per_rank > 0 and hidden > 0, "num_max_tokens_per_rank > 0 and hidden > 0")
    itemsize, scales = (1, math.ceil(hidden / 32)) if use_fp8_dispatch else (2, 0)
    traffic = Traffic("dispatch", False, hidden, itemsize, scales, num_topk or 32)
    fabric = nccl.fabric_of(comm, allow_hybrid_mode, allow_multiple_reduction)
    return fabric.size_hint(traffic, num_max_tokens_per_rank)


class Cached(NamedTuple):
    """The parts of a handle that a dispatch takes, in the order of its arguments. All are None without a handle."""

    num_recv_tokens: int | None
    num_expanded_tokens: int | None
    num_recv_tokens_per_expert_list: list | None
    psum_per_scaleup_rank: Tensor | None
    psum_per_expert: Tensor | None
    unaligned_per_expert: Tensor | None
    dst_buffer_slot_idx: Tensor | None
    token_metadata_at_forward: Tensor | None
    recv_src_metadata: Tensor | None
    channel_linked_list: Tensor | None


class Launch(NamedTuple):
    capacity: int
    num_experts: int
    num_sms: int
    num_qps: int
    previous_event: EventHandle | None
    asynchronous: bool
    allocate_on_comm_stream: bool


class Runtime:
    """Rows arrive in a new order at each dispatch, as on a GPU, and in the same order again with its handle.

    Column 0 of a handle's source metadata is `rank * capacity + token`, which DeepEP's Python sorts by. Column 1 is
    ours: the row's place on arrival.
    """

    def __init__(self, release, rank, num_ranks, comm, num_bytes, modes, num_allocated_qps):
        wire.require_whole_job(rank, num_ranks)
        require(num_bytes > 0 and num_bytes % V2_ALIGNMENT == 0, "the buffer is a whole number of 2 MiB pages")
        require(0 < num_allocated_qps <= 1024, "0 < num_allocated_qps <= 1024")
        self._rank, self._comm, self._num_bytes = rank, comm, num_bytes
        self._machine, self._fabric = machine(release), nccl.fabric_of(comm, *modes)
        self._shuffler = torch.Generator().manual_seed(rank)
        self._destroyed = False
        wire.meet({"op": "buffer", "bytes": num_bytes, "num_allocated_qps": num_allocated_qps, "modes": modes})

    def get_physical_domain_size(self):
        return nccl.get_physical_domain_size(self._comm)

    def get_logical_domain_size(self):
        return self._fabric.scaleout, self._fabric.scaleup

    def destroy(self):
        require(not self._destroyed, "not destroyed")
        self._barrier(after_comm_stream=True, with_cpu_sync=True)
        self._destroyed = True

    def _barrier(self, after_comm_stream, with_cpu_sync):
        wire.meet({"op": "barrier"})
        if after_comm_stream:
            finish([], [], asynchronous=False)
        if with_cpu_sync:
            torch.cuda.synchronize()

    def _admit(self, traffic, launch, handle_channels):
        """Checks the buffer's size and the kernels' limits, and returns what the ranks must agree on."""
        require(not launch.previous_event or launch.allocate_on_comm_stream, "allocate_on_comm_stream")
        obey(v2_call(self._machine, self._fabric, launch.num_sms, traffic, handle_channels))
        require(self._fabric.bytes_for(traffic, launch.capacity) <= self._num_bytes, "the call fits the buffer")
        return traffic._asdict() | {"capacity": launch.capacity, "num_sms": launch.num_sms, "num_qps": launch.num_qps}

    def _slot_shapes(self, num_tokens, top_k, capacity, channels):
        """Of dst_buffer_slot_idx, token_metadata_at_forward and channel_linked_list. One node has only the first."""
        nodes = self._fabric.scaleout
        if nodes == 1:
            return (num_tokens, top_k), None, None
        each = math.ceil(capacity / channels)
        forwarded = channels, nodes * each + 1
        return (channels, nodes, each, top_k), (*forwarded, 2 + 2 * top_k), (*forwarded, self._fabric.scaleup)

    def _dispatch(self, x, sf, topk_idx, topk_weights, stats, cached, launch, alignment, do_cpu_sync):
        """Returns the 14 results that both releases have, and the event."""
        is_cached, reads = cached.num_recv_tokens is not None, (x, sf, topk_idx, topk_weights)
        require(not (is_cached and do_cpu_sync), "Cannot do CPU sync with cached mode")
        not_simulated(receive_statistics=stats is not None, dispatch_without_cpu_sync=not (is_cached or do_cpu_sync))
        x = checked("x", x, None, None, None)
        require(len(x) <= launch.capacity, "num_tokens <= num_max_tokens_per_rank")
        sf = checked_if_given("sf", sf, None, len(x), None, contiguous=False)
        require(sf is None or sf.element_size() == 4, "a scale has 4 bytes")
        ids = checked("topk_idx", topk_idx, torch.int64, len(x), None)
        weights = checked_if_given("topk_weights", topk_weights, torch.float32, *ids.shape)
        fabric, top_k, num_scales = self._fabric, ids.size(1), 0 if sf is None else sf.size(1)
        traffic = Traffic("dispatch", is_cached, x.size(1), x.element_size(), num_scales, top_k, launch.num_experts)
        call = self._admit(traffic, launch, len(cached.dst_buffer_slot_idx) if is_cached else None)
        shapes = self._slot_shapes(len(x), top_k, launch.capacity, fabric.channels(launch.num_sms, traffic))
        if is_cached:
            self._check_handle(cached, launch.num_experts // fabric.ranks, shapes)

        in_rank = ranks_hit(ids, launch.num_experts, fabric.ranks)
        columns, sources, sent = wire.scatter(call, in_rank, [x, sf, ids, weights])
        keys = (sources[:, 0] * launch.capacity + sources[:, 1]).int()
        if is_cached:
            before = checked("recv_src_metadata", cached.recv_src_metadata, torch.int32, None, top_k + 2)
            require_on_device(before[:, 0].sort().values.equal(keys), "all ranks use handles of the same dispatch")
            order = torch.searchsorted(keys, before[before[:, 1].argsort(), 0])
        else:
            host_sync("DeepEP's count of received tokens")
            order = torch.randperm(len(keys), generator=self._shuffler)
        x, sf, ids, weights = (None if column is None else column[order] for column in columns)
        ids, counts = wire.local_experts(ids, launch.num_experts // fabric.ranks)  # the weights of others' ids stay

        aligned = ceil_to(counts, alignment)
        metadata = wire.unused(len(keys), top_k + 2)
        metadata[:, 0], metadata[:, 1] = keys[order], torch.arange(len(keys))
        per_scaleup_rank = sent[:, self._rank].view(fabric.scaleout, fabric.scaleup).sum(0)
        handle = per_scaleup_rank.cumsum(0).int(), aligned.cumsum(0).int(), counts.int(), metadata
        slots = [None if shape is None else wire.unused(*shape) for shape in shapes]
        results, event = finish(reads, [x, sf, ids, weights, *handle, *slots], launch.asynchronous)
        return (*results[:4], len(keys), int(aligned.sum()), aligned.tolist(), *results[4:]), event

    def _check_handle(self, cached, local_experts, slot_shapes):
        shapes = {
            "psum_per_scaleup_rank": (self._fabric.scaleup,),
            "psum_per_expert": (local_experts,),
            "unaligned_per_expert": (local_experts,),
            "dst_buffer_slot_idx": slot_shapes[0],
            "token_metadata_at_forward": slot_shapes[1],
            "channel_linked_list": slot_shapes[2],
        }
        for name, shape in shapes.items():
            if shape is not None:
                checked(name, getattr(cached, name), torch.int32, *shape)

    def _combine(self, x, topk_weights, biases, src_metadata, topk_idx, psum, at_forward, linked_list, launch):
        """Returns the summed rows and weights, and the event."""
        fabric, reads = self._fabric, (x, topk_weights, *biases, topk_idx)
        x = checked("x", x, torch.bfloat16, None, None)
        ids = checked("combined_topk_idx", topk_idx, torch.int64, None, None)
        num_tokens, top_k = ids.shape
        require(num_tokens <= launch.capacity, "num_combined_tokens <= num_max_tokens_per_rank")
        checked("psum_num_recv_tokens_per_scaleup_rank", psum, torch.int32, fabric.scaleup)
        keys = checked("src_metadata", src_metadata, torch.int32, len(x), top_k + 2)[:, 0]
        weights = checked_if_given("topk_weights", topk_weights, torch.float32, len(x), top_k)
        biases = [checked_if_given("bias", bias, x.dtype, num_tokens, x.size(1)) for bias in biases]
        channels = None
        if fabric.scaleout > 1:
            channels = len(at_forward)
            _, forward_shape, list_shape = self._slot_shapes(num_tokens, top_k, launch.capacity, channels)
            checked("token_metadata_at_forward", at_forward, torch.int32, *forward_shape)
            checked("channel_linked_list", linked_list, torch.int32, *list_shape)
        traffic = Traffic("combine", True, x.size(1), top_k=top_k, experts=launch.num_experts)
        call = self._admit(traffic, launch, channels) | {"with_weights": weights is not None}

        sources = torch.stack([keys // launch.capacity, keys % launch.capacity], 1)
        (x, weights), senders, tokens = wire.send_back(call, sources, [x, weights])
        owners = ids // (launch.num_experts // fabric.ranks)
        expected = ranks_hit(ids, launch.num_experts, fabric.ranks).sum(1)
        require_on_device(tokens.bincount(minlength=num_tokens).equal(expected), "topk_idx is that of the dispatch")
        if weights is not None:  # each weight is taken from the rank of its expert
            weights = weights.masked_fill(owners[tokens] != senders[:, None], 0)
        sums = wire.add_up(x, tokens, num_tokens, biases), wire.add_up(weights, tokens, num_tokens)
        return finish(reads, sums, launch.asynchronous)
