"""DeepEP V1's default settings and size hints. Its `Config` cannot be read back, so they are restated here."""

from typing import NamedTuple

from epautotune.space.settings import BufferSize, Setting, round_up
from epautotune.space.target import NVLINK_DOMAIN, Target

DEFAULT_SMS, DEFAULT_QPS, DEFAULT_RDMA_BUFFER = 20, 24, 128
EARLY_RELEASES = ("1.2.1", "hybrid")  # the Hybrid-EP branch left the main line just after the tag
CONFIG_DEFAULTS = {"num_sms": 20, "nvl_chunk": 6, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 256}
# What DeepEP's hints allow per slot beside the row itself: 128 top-k entries, 128 scales and source data.
_NVL_EXTRA_BYTES = 2056
_RDMA_EXTRA_BYTES = 2072


class _Row(NamedTuple):
    nvl_buffer: int
    dispatch: tuple[int, int]  # NVL chunk, RDMA chunk
    combine: tuple[int, int]


_ALL_RELEASES = {
    2: _Row(256, (24, 6), (10, 6)),
    4: _Row(256, (6, 6), (9, 6)),
    8: _Row(256, (6, 6), (4, 6)),
    16: _Row(288, (36, 20), (4, 12)),
    144: _Row(720, (32, 12), (2, 8)),
    160: _Row(720, (28, 12), (2, 8)),
}
# The tag also lists 24 ranks, but has no kernel for them.
_TAGGED = _ALL_RELEASES | {
    32: _Row(288, (32, 32), (1, 8)),
    64: _Row(288, (20, 28), (1, 20)),
    128: _Row(560, (20, 32), (1, 12)),
}
_LATER = _ALL_RELEASES | {
    **dict.fromkeys((24, 32, 48, 64), _Row(288, (32, 8), (1, 8))),
    96: _Row(480, (20, 12), (1, 8)),
    128: _Row(560, (20, 12), (1, 8)),
}


def defaults_of(release: str) -> dict[int, _Row]:
    """Return a release's defaults, by the rank counts that it has kernels for."""
    return _TAGGED if release in EARLY_RELEASES else _LATER


def rdma_slots(setting: Setting) -> int:
    """Round the RDMA queue up to whole chunks as DeepEP does, so that the chunk changes the size."""
    return round_up(setting.rdma_buffer, setting.rdma_chunk)


def nvl_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """Work out `Config.get_nvl_buffer_size_hint`."""
    nodes = max(num_ranks // NVLINK_DOMAIN, 1)
    queues = setting.num_sms // 2 * min(num_ranks, NVLINK_DOMAIN)
    return round_up(queues * (4 * (2 * nodes + 3) + setting.nvl_buffer * (hidden_bytes + _NVL_EXTRA_BYTES)), 128)


def rdma_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """Work out `Config.get_rdma_buffer_size_hint`."""
    if num_ranks <= NVLINK_DOMAIN:
        return 0
    queues = setting.num_sms // 2 * (num_ranks // NVLINK_DOMAIN)
    return round_up(queues * (144 + 2 * rdma_slots(setting) * (hidden_bytes + _RDMA_EXTRA_BYTES)), 128)


def size_of(target: Target, setting: Setting) -> BufferSize:
    # BF16 even with FP8 dispatch, since combine and the backward pass are BF16.
    shape = 2 * target.workload.hidden, target.workload.num_ranks
    # Fewer queue pairs than SMs is a device trap across nodes.
    return BufferSize(nvl_hint(setting, *shape), rdma_hint(setting, *shape), max(setting.num_sms, DEFAULT_QPS))
