"""`deep_ep._C` of 2.1, which has V1's `Buffer` beside `ElasticBuffer`."""

from torch import Tensor

from tests.cudasim.device import host, to_device
from tests.cudasim.extension.binding import bound, not_simulated
from tests.cudasim.extension.buffer_v2 import Cached, Launch, Runtime
from tests.cudasim.extension.buffer_v2 import calculate_buffer_size as calculate_elastic_buffer_size
from tests.cudasim.extension.nccl import (
    create_nccl_comm,
    destroy_nccl_comm,
    get_local_nccl_unique_id,
    get_logical_domain_size,
    get_physical_domain_size,
)
from tests.cudasim.extension.v1 import Buffer, Config, EventHandle, is_sm90_compiled, topk_idx_t

__all__ = [
    "Buffer",
    "Config",
    "ElasticBuffer",
    "EventHandle",
    "calculate_elastic_buffer_size",
    "create_nccl_comm",
    "destroy_nccl_comm",
    "get_local_nccl_unique_id",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "init_jit",
    "is_sm90_compiled",
    "topk_idx_t",
]


@bound
def init_jit(library_root: str, cuda_home: str, nccl_root: str):
    """There are no kernels to compile."""


class ElasticBuffer(Runtime):
    @bound
    def __init__(
        self,
        rank: int,
        num_ranks: int,
        comm: int,
        cpu_comm: list,
        num_bytes: int,
        num_cpu_bytes: int,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        sl_idx: int,
        num_allocated_qps: int,
        num_cpu_timeout_secs: int,
        num_gpu_timeout_secs: int,
        explicitly_destroy: bool,
    ):
        not_simulated(num_cpu_bytes=num_cpu_bytes)
        modes = allow_hybrid_mode, allow_multiple_reduction, prefer_overlap_with_compute
        super().__init__("2.1", rank, num_ranks, comm, num_bytes, modes, num_allocated_qps)

    @bound
    def barrier(self, use_comm_stream: bool, with_cpu_sync: bool, sequential: bool):
        self._barrier(use_comm_stream, with_cpu_sync)

    @bound
    def dispatch(
        self,
        x: Tensor,
        sf: Tensor | None,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        cumulative_local_expert_recv_stats: Tensor | None,
        *arguments,
    ):
        count = len(Cached._fields)
        inputs = x, sf, topk_idx, topk_weights, cumulative_local_expert_recv_stats
        return self._dispatch_with(inputs, Cached(*arguments[:count]), *arguments[count:])

    @bound
    def _dispatch_with(
        self,
        inputs,
        cached,
        num_max_tokens_per_rank: int,
        num_experts: int,
        expert_alignment: int,
        num_sms: int,
        num_qps: int,
        previous_event: EventHandle | None,
        previous_event_before_epilogue: EventHandle | None,
        async_with_compute_stream: bool,
        allocate_on_comm_stream: bool,
        do_handle_copy: bool,
        do_cpu_sync: bool,
        do_expand: bool,
        do_zero_padding: bool,
        use_tma_aligned_col_major_sf: bool,
    ):
        not_simulated(expanded_layout=do_expand or do_zero_padding, column_major_scales=use_tma_aligned_col_major_sf)
        streams = previous_event, async_with_compute_stream, allocate_on_comm_stream
        launch = Launch(num_max_tokens_per_rank, num_experts, num_sms, num_qps, *streams)
        results, event = self._dispatch(*inputs, cached, launch, expert_alignment, do_cpu_sync)
        _, _, topk_idx, *_ = inputs
        copied = to_device(host(topk_idx).clone()) if do_handle_copy and cached.num_recv_tokens is None else None
        return *results[:4], copied, *results[4:], event

    @bound
    def combine(
        self,
        x: Tensor,
        topk_weights: Tensor | None,
        bias_0: Tensor | None,
        bias_1: Tensor | None,
        src_metadata: Tensor,
        combined_topk_idx: Tensor,
        psum_per_scaleup_rank: Tensor,
        token_metadata_at_forward: Tensor | None,
        channel_linked_list: Tensor | None,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        num_qps: int,
        previous_event: EventHandle | None,
        previous_event_before_epilogue: EventHandle | None,
        async_with_compute_stream: bool,
        allocate_on_comm_stream: bool,
        use_expanded_layout: bool,
    ):
        not_simulated(expanded_layout=use_expanded_layout)
        streams = previous_event, async_with_compute_stream, allocate_on_comm_stream
        launch = Launch(num_max_tokens_per_rank, num_experts, num_sms, num_qps, *streams)
        handle = src_metadata, combined_topk_idx, psum_per_scaleup_rank, token_metadata_at_forward, channel_linked_list
        results, event = self._combine(x, topk_weights, (bias_0, bias_1), *handle, launch)
        return *results, event
