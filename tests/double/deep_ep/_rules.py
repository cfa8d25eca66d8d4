"""DeepEP's arithmetic and its limits, as pure functions that need no ranks.

A rule set yields `(kind, holds, text)` in the order in which DeepEP would meet the rules. The kind is what breaking one
does on a GPU: EXC raises on the host, TRAP loses the CUDA context, HANG spins and then traps, ABORT ends the process.
"""

import math
from typing import NamedTuple

EXC, TRAP, HANG, ABORT = "exc", "trap", "hang", "abort"
INT_MAX = 2**31 - 1
SHARED_BYTES = 227 * 1024  # per block, on Hopper and on B200
V2_ALIGNMENT = 2**21
V2_MAX_CHANNELS = 1280


def first_broken(rules):
    return next(((kind, text) for kind, holds, text in rules if not holds), None)


def ceil_to(value, step):
    return -(-value // step) * step


class Machine(NamedTuple):
    release: str
    num_sms: int

    @property
    def early(self):
        """Whether V1 is that of 1.2.1, near which Hybrid-EP's branch left the main line."""
        return self.release in ("1.2.1", "hybrid")


class Traffic(NamedTuple):
    """What one call moves per token. `top_k` is 0 on V1 without weights, and `experts` on V1 with a handle."""

    op: str
    cached: bool
    hidden: int
    itemsize: int = 2
    scales: int = 0
    top_k: int = 0
    experts: int = 0

    @property
    def row_bytes(self):
        return self.hidden * self.itemsize


class Knobs(NamedTuple):
    num_sms: int
    nvl_chunk: int
    nvl_buffer: int
    rdma_chunk: int
    rdma_buffer: int

    def nvl_hint(self, row_bytes, ranks):
        queue = 8 * max(ranks // 8, 1) + 12 + self.nvl_buffer * (row_bytes + 2056)
        return ceil_to(self.num_sms // 2 * min(ranks, 8) * queue, 128)

    def rdma_hint(self, row_bytes, ranks):
        queue = 144 + 2 * ceil_to(self.rdma_buffer, self.rdma_chunk) * (row_bytes + 2072)
        return ceil_to(self.num_sms // 2 * (ranks // 8) * queue, 128) if ranks > 8 else 0


class Allocation(NamedTuple):
    ranks: int
    nvl_bytes: int
    rdma_bytes: int
    num_qps: int


def v1_config(knobs):
    yield EXC, knobs.num_sms >= 0, "num_sms >= 0"
    yield EXC, 0 < knobs.nvl_chunk < knobs.nvl_buffer, "0 < nvl_chunk < nvl_buffer"
    yield EXC, 0 < knobs.rdma_chunk <= knobs.rdma_buffer // 2, "0 < rdma_chunk <= rdma_buffer / 2"


def v1_buffer(machine, allocation, low_latency=False):
    ranks, nvl, rdma, qps = allocation
    yield EXC, nvl % 128 == rdma % 128 == 0, "sizes are multiples of 128"
    yield EXC, not rdma or nvl <= INT_MAX, "num_nvl_bytes is below 2 GiB beside an RDMA buffer"
    yield EXC, ranks < 8 or ranks % 8 == 0, "more than 8 ranks fill whole nodes"
    if not machine.early:
        yield EXC, max(nvl, rdma) < INT_MAX * min(16, machine.num_sms // 2), "offsets fit 32 bits"
    if not low_latency:
        yield EXC, rdma <= INT_MAX, "num_rdma_bytes is below 2 GiB"
        yield EXC, ranks <= 160, "at most 160 ranks"
        yield EXC, ranks > 8 or not rdma, "one node takes no RDMA buffer"
    yield EXC, qps > 0 or not (low_latency or ranks > 8), "num_qps_per_rank > 0"


def v1_call(machine, allocation, knobs, traffic):
    ranks = allocation.ranks
    kernels = {2, 4, 8, 16, 32, 64, 128, 144, 160} | (set() if machine.early else {24, 48, 96})
    yield EXC, knobs.num_sms % 2 == 0, "num_sms is even"
    yield EXC, traffic.row_bytes % 16 == 0, "a row is a multiple of 16 bytes"
    yield EXC, traffic.experts % ranks == 0, "the ranks divide the experts"
    yield EXC, ranks in kernels, "Unsupported ranks"
    yield EXC, 0 < knobs.num_sms <= machine.num_sms, "num_sms fits the GPU"
    yield from (_internode if ranks > 8 else _intranode)(machine, allocation, knobs, traffic)
    yield TRAP, traffic.top_k <= 32, "top-k <= 32"


def _intranode(machine, allocation, knobs, traffic):
    ranks, row, old = allocation.ranks, traffic.row_bytes, machine.early
    queues = knobs.num_sms // 2 * ranks
    if traffic.op == "dispatch":
        slot = row + 4 + 12 * traffic.top_k + 4 * traffic.scales
        used = 4 * ranks * ranks + max(queues * (16 + knobs.nvl_buffer * slot), 4 * traffic.experts)
        yield EXC, traffic.experts <= 128 * ranks, "at most 128 experts a rank"
        yield EXC, used <= allocation.nvl_bytes, "the queues fit num_nvl_bytes"
        yield TRAP, row % 32 == 0 and row <= 16368, "half a row is 16-byte aligned and fits a TMA buffer"
    else:
        used = queues * (8 + knobs.nvl_buffer * (row + 4 + 4 * traffic.top_k))
        yield EXC, used <= allocation.nvl_bytes, "the queues fit num_nvl_bytes"
        yield TRAP, machine.release != "1.2.1" or traffic.hidden % 256 == 0, "hidden is a multiple of 256"
        yield HANG, knobs.nvl_chunk + 22 <= knobs.nvl_buffer, "the reducers keep 22 free slots"
    yield TRAP, not old or queues * knobs.nvl_buffer * row <= INT_MAX, "queue offsets fit 32 bits"


def _internode(machine, allocation, knobs, traffic):
    nodes, channels, combine = allocation.ranks // 8, knobs.num_sms // 2, traffic.op == "combine"
    slot = ceil_to(traffic.row_bytes + 8 + 4 * traffic.scales + traffic.top_k * (4 if combine else 8), 16)
    nvl = channels * 8 * knobs.nvl_buffer * slot
    rdma = channels * nodes * 2 * ceil_to(knobs.rdma_buffer, knobs.rdma_chunk) * slot
    yield EXC, nvl + channels * 64 * (nodes + 1) <= allocation.nvl_bytes < INT_MAX, "the queues fit num_nvl_bytes"
    yield EXC, knobs.rdma_hint(traffic.row_bytes, allocation.ranks) < INT_MAX, "the RDMA hint is below 2 GiB"
    if traffic.cached:
        yield EXC, channels >= 2, "num_sms >= 4 with a handle"
        yield EXC, channels * 8192 <= SHARED_BYTES, "num_sms <= 56 with a handle"
    if combine:
        per_node, forwarders = knobs.nvl_buffer // nodes, max(24 // nodes, 1)
        yield EXC, knobs.nvl_buffer % nodes == 0, "the nodes divide nvl_buffer"
        yield EXC, knobs.rdma_chunk < per_node, "rdma_chunk < nvl_buffer / nodes"
        yield EXC, knobs.nvl_chunk + forwarders <= per_node, "nvl_chunk + forwarder warps <= nvl_buffer / nodes"
        yield EXC, knobs.rdma_chunk >= forwarders, "rdma_chunk >= forwarder warps"
        yield TRAP, traffic.hidden % 256 == 0, "hidden is a multiple of 256"
    else:
        enough = allocation.num_qps >= knobs.num_sms or allocation.num_qps == channels
        yield TRAP, enough, "queue pairs equal the channels or cover num_sms"
    if not traffic.cached:
        experts = traffic.experts // nodes
        yield TRAP, experts <= 512, "at most 512 experts a node"
        yield TRAP, 8 * nodes * (experts + 9) <= rdma and 8 * (experts + 4 * nodes) <= nvl, "counts stay off the flags"
    yield TRAP, slot + 8 <= 16384, "a token fits a TMA buffer"
    yield TRAP, rdma + channels * nodes * 160 <= allocation.rdma_bytes, "the queues fit num_rdma_bytes"


def _v2_slot_bytes(traffic):
    extras = (4 * traffic.scales, 12 * traffic.top_k + 4) if traffic.op == "dispatch" else (8 * traffic.top_k,)
    return sum(ceil_to(part, 32) for part in (traffic.row_bytes, *extras))


def _as_combine(traffic):
    return traffic._replace(op="combine", itemsize=2, scales=0)


class Fabric(NamedTuple):
    """A V2 buffer's view of its group, and the modes that it was built with."""

    ranks: int
    nvlink_ranks: int
    allow_hybrid: bool = True
    multiple_reduction: bool = True
    prefer_overlap: bool = True
    slot_alignment: int = 32

    @property
    def scaleup(self):
        return self.nvlink_ranks if self.allow_hybrid else self.ranks

    @property
    def scaleout(self):
        return self.ranks // self.scaleup

    def bytes_for(self, traffic, capacity):
        k, over_rdma = traffic.top_k, self.ranks > self.nvlink_ranks
        slot = ceil_to(_v2_slot_bytes(traffic), self.slot_alignment)
        forwarded = self.scaleout * (capacity + V2_MAX_CHANNELS) if self.scaleout > 1 else 0
        if traffic.op == "dispatch":
            return (capacity * (self.ranks + over_rdma) + forwarded) * slot
        up, out, copies = (min(self.scaleup, k), min(self.scaleout, k), 1) if self.multiple_reduction else (k, k, k)
        lanes = up * self.scaleout + out if forwarded else up + over_rdma * copies * self.ranks
        return (capacity * lanes + copies * forwarded) * slot

    def size_hint(self, traffic, capacity):
        return ceil_to(max(self.bytes_for(each, capacity) for each in (traffic, _as_combine(traffic))), V2_ALIGNMENT)

    def channels(self, num_sms, traffic):
        """Of a dispatch. Shared memory sets the channels per SM, so FP8 may get more of them than BF16."""
        counters = 4 * ceil_to(self.ranks + traffic.experts, 128)
        sending = (SHARED_BYTES - counters) // (_v2_slot_bytes(traffic) + 32)
        returning = SHARED_BYTES // (_v2_slot_bytes(_as_combine(traffic)) + 32)
        return num_sms * min(sending // 2, returning // 2, 8 if self.prefer_overlap else 4)

    def formula_sms(self, machine, experts, top_k, rdma_gbs, nvlink_gbs, read_gbs, write_gbs):
        def hit(parts):
            return parts * (1 - math.comb(experts - experts // parts, top_k) / math.comb(experts, top_k))

        copies, nodes = hit(self.ranks), self.scaleout
        if nodes > 1:
            reads, writes = (1 + hit(nodes)) / copies, 1 + (1 + hit(nodes) / nodes) / copies
            on_nvlink, on_rdma = 1 - 1 / self.scaleup, hit(nodes) * (1 - 1 / nodes) / copies
        else:
            reads, writes = 1 / copies, self.nvlink_ranks / self.ranks + (self.ranks > self.nvlink_ranks) / copies
            on_nvlink, on_rdma = (self.nvlink_ranks - 1) / self.ranks, 0
        link_time = max(on_nvlink / nvlink_gbs, on_rdma / rdma_gbs)
        sm_time, margin, step = max(reads / read_gbs, writes / write_gbs), 1.25, 2
        if machine.release == "2.5":
            sm_time = max(sm_time, (writes - on_nvlink) / read_gbs, (reads + on_nvlink) / write_gbs)
            margin, step = 1.3, 4
        wanted = ceil_to(math.ceil(margin * sm_time / link_time), step) if link_time else machine.num_sms
        return min(max(wanted, 4 if self.prefer_overlap else 64), machine.num_sms)


def v2_call(machine, fabric, num_sms, traffic, handle_channels=None):
    yield EXC, 0 < num_sms <= machine.num_sms, "num_sms fits the GPU"
    yield EXC, traffic.top_k <= 32, "top-k <= 32"
    local, rest = divmod(traffic.experts, fabric.ranks)
    if traffic.op == "dispatch":
        yield EXC, traffic.row_bytes % 32 == 0, "a row is a multiple of 32 bytes"
        yield EXC, not rest and 0 < traffic.experts <= 2048, "the ranks divide at most 2048 experts"
        yield EXC, local <= (512 if machine.release == "2.5" else 256), "not too many experts a rank"
    else:
        yield EXC, traffic.hidden % 256 == 0, "hidden is a multiple of 256"
    if fabric.scaleout == 1:
        return
    if traffic.op == "dispatch":
        channels = fabric.channels(num_sms, traffic)
        yield EXC, num_sms <= 160 and channels > 0, "hybrid: num_sms <= 160, with a channel each"
        yield EXC, fabric.scaleout <= 32 and fabric.scaleup <= 64, "hybrid: at most 32 nodes of 64 ranks"
        yield EXC, fabric.scaleup + local <= 128, "hybrid: scale-up ranks + experts a rank <= 128"
        yield EXC, handle_channels in (None, channels), "hybrid: as many channels as the handle has"
    else:
        each, rest = divmod(handle_channels, num_sms)
        yield EXC, not rest and each <= 16, "hybrid: the SMs share the handle's channels evenly, 16 each at most"
        yield EXC, 2 * each * (_v2_slot_bytes(traffic) + 32) <= SHARED_BYTES, "hybrid: the channels fit shared memory"
    yield TRAP, num_sms >= 2 or fabric.scaleup == 1, "hybrid: num_sms >= 2"
