"""Bytes and queue pairs that a V1 Buffer needs. V2 sizes its own buffer, whatever the settings."""

from collections.abc import Iterable
from typing import NamedTuple

from epautotune.space.defaults import V1_QPS
from epautotune.space.settings import Setting
from epautotune.space.target import NVLINK_DOMAIN, Target

# What DeepEP's hints allow per slot beside the row itself: 128 top-k entries, 128 scales and source data.
_NVL_EXTRA_BYTES = 2056
_RDMA_EXTRA_BYTES = 2072


class BufferSize(NamedTuple):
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


def buffer_size(target: Target, settings: Iterable[Setting]) -> BufferSize:
    """The smallest Buffer on which all of `settings` run."""
    size = BufferSize()
    if target.backend != "deepep-v1":
        return size
    # BF16 even with FP8 dispatch, since combine and the backward pass are BF16.
    shape = 2 * target.workload.hidden, target.workload.num_ranks
    for setting in settings:
        # Fewer queue pairs than SMs is a device trap across nodes.
        needed = BufferSize(nvl_hint(setting, *shape), rdma_hint(setting, *shape), max(setting.num_sms, V1_QPS))
        size = size.covering(needed)
    return size
