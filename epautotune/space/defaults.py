"""DeepEP's own choices. Its `Config` cannot be read back, so V1's tables are restated here."""

from typing import NamedTuple

from epautotune.config.deepep import DeepEP
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.space.target import Target

V1_SMS = 20
V1_QPS = 24
V1_RDMA_BUFFER = 128
V2_FALLBACK_SMS = 20  # where DeepEP's formula fails, or no buffer exists to ask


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


def _table(release: str) -> dict[int, _Row]:
    return _TAGGED if release == "1.2.1" else _LATER


def v1_rank_counts(release: str) -> list[int]:
    return sorted(_table(release))


def default_pair(target: Target, deepep: DeepEP | None = None) -> Pair:
    """What runs without tuning. With `deepep`, in the queue depths that it pins."""
    if target.backend == "torch":
        return Pair(*(Setting(op, 2) for op in OPS))
    if target.backend == "deepep-v2":
        return Pair(*(Setting(op, target.formula_sms or V2_FALLBACK_SMS) for op in OPS))
    row = _table(target.release)[target.workload.num_ranks]
    nvl_buffer, rdma_buffer = target.nvl_buffer or row.nvl_buffer, V1_RDMA_BUFFER
    if deepep:
        # Combine splits the NVL queue evenly between the nodes.
        asked = -(-(deepep.nvl_buffer_size or 0) // target.num_nodes) * target.num_nodes
        nvl_buffer, rdma_buffer = max(nvl_buffer, asked), max(rdma_buffer, deepep.rdma_buffer_size or 0)
    chunks = zip(OPS, (row.dispatch, row.combine), strict=True)
    return Pair(*(Setting(op, V1_SMS, nvl, nvl_buffer, rdma, rdma_buffer) for op, (nvl, rdma) in chunks))


def slot_warnings(target: Target, deepep: DeepEP) -> list[str]:
    """One sentence for each queue depth of the config that is not used as given."""
    if target.backend != "deepep-v1":
        return []
    pinned = default_pair(target, deepep).dispatch
    slots = {"nvl_buffer_size": pinned.nvl_buffer, "rdma_buffer_size": pinned.rdma_buffer}
    return [
        f"[deepep] {key} = {asked} is raised to {used}: on {target.workload.num_ranks} ranks a queue must be no "
        "shallower than DeepEP's default, as smaller ones have crashed, and must split evenly between the nodes"
        for key, used in slots.items()
        if (asked := getattr(deepep, key)) not in (None, used)
    ]
