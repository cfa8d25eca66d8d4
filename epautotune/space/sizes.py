"""Bytes and queue pairs that DeepEP's buffer needs. V2's bytes are the same for all settings."""

from collections.abc import Iterable
from typing import NamedTuple

from epautotune.space.defaults import V1_QPS
from epautotune.space.settings import Setting
from epautotune.space.target import NVLINK_DOMAIN, Target

# What DeepEP's hints allow per slot beside the row itself: 128 top-k entries, 128 scales and source data.
_NVL_EXTRA_BYTES = 2056
_RDMA_EXTRA_BYTES = 2072

V2_MOST_QPS = 1024
# Queue pairs that V2 allocates when not told, by `allow_hybrid_mode`: (with fast RDMA atomics, without them).
V2_AUTOMATIC_QPS = {True: (65, 129), False: (17, 17)}
_V2_CHANNELS = 1280  # the most there can be; across nodes each may round its share of the tokens up by one
_V2_ALIGNMENT = 2 * 2**20


class BufferSize(NamedTuple):
    """V2 has one allocation, which counts as `nvl_bytes`. Its `num_qps` is 0 where DeepEP's own count will do."""

    nvl_bytes: int = 0
    rdma_bytes: int = 0
    num_qps: int = 0

    @property
    def total_bytes(self) -> int:
        return self.nvl_bytes + self.rdma_bytes

    def covering(self, other: "BufferSize") -> "BufferSize":
        return BufferSize(*map(max, self, other))


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def rdma_slots(setting: Setting) -> int:
    """DeepEP rounds the RDMA queue up to whole chunks, so the chunk changes the size."""
    return round_up(setting.rdma_buffer, setting.rdma_chunk)


def nvl_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """`Config.get_nvl_buffer_size_hint`."""
    nodes = max(num_ranks // NVLINK_DOMAIN, 1)
    queues = setting.num_sms // 2 * min(num_ranks, NVLINK_DOMAIN)
    return round_up(queues * (4 * (2 * nodes + 3) + setting.nvl_buffer * (hidden_bytes + _NVL_EXTRA_BYTES)), 128)


def rdma_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """`Config.get_rdma_buffer_size_hint`."""
    if num_ranks <= NVLINK_DOMAIN:
        return 0
    queues = setting.num_sms // 2 * (num_ranks // NVLINK_DOMAIN)
    return round_up(queues * (144 + 2 * rdma_slots(setting) * (hidden_bytes + _RDMA_EXTRA_BYTES)), 128)


def v2_bytes(target: Target, token_capacity: int) -> int:
    """`get_buffer_size_hint` of DeepEP 2.x, for BF16 rows and its default modes."""
    work, nodes = target.workload, target.num_nodes
    # A token comes back once from each rank of a node that it went to, and then once from each node.
    sent, returned = work.num_ranks * token_capacity, min(work.num_ranks // nodes, work.top_k) * nodes * token_capacity
    if nodes > 1:
        forwarded = nodes * (token_capacity + _V2_CHANNELS)
        sent += token_capacity + forwarded
        returned += min(nodes, work.top_k) * token_capacity + forwarded

    def slot_bytes(metadata: int) -> int:
        return round_up(round_up(2 * work.hidden, 32) + metadata, 64 if target.release == "2.5" else 32)

    return round_up(max(sent * slot_bytes(12 * work.top_k + 4), returned * slot_bytes(8 * work.top_k)), _V2_ALIGNMENT)


def v2_qps(settings: Iterable[Setting], asked: int = 0, hybrid: bool = True) -> int:
    """The `num_allocated_qps` with which `settings` run on any NIC: `asked` if that will do, and never fewer."""
    needed = max((setting.num_qps for setting in settings), default=0)
    least, most = V2_AUTOMATIC_QPS[hybrid]
    return max(needed, asked or most) if needed > (asked or least) else asked


def buffer_size(target: Target, settings: Iterable[Setting]) -> BufferSize:
    """The smallest Buffer on which all of `settings` run."""
    size = BufferSize()
    if target.backend == "torch":
        return size
    if target.backend == "deepep-v2":
        return BufferSize(target.buffer_bytes, 0, v2_qps(settings))
    # BF16 even with FP8 dispatch, since combine and the backward pass are BF16.
    shape = 2 * target.workload.hidden, target.workload.num_ranks
    for setting in settings:
        # Fewer queue pairs than SMs is a device trap across nodes.
        needed = BufferSize(nvl_hint(setting, *shape), rdma_hint(setting, *shape), max(setting.num_sms, V1_QPS))
        size = size.covering(needed)
    return size
