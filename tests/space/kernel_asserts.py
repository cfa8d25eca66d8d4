"""What DeepEP V1 asserts or silently needs, written from its C++ and sharing no code with the rules under test."""

import operator

INT_MAX = 2**31 - 1
_FIELDS = operator.attrgetter("op", "num_sms", "nvl_chunk", "nvl_buffer", "rdma_chunk", "rdma_buffer")


def up(value, step):
    return (value + step - 1) // step * step


def broken(target, setting, size):
    """The conditions that fail when `setting` runs on a Buffer of `size`."""
    op, sms, nc, nb, rc, rb = _FIELDS(setting)
    constructor = {"config": sms > 0 and sms % 2 == 0 and 0 < nc < nb and 0 < rc <= rb // 2}
    if not constructor["config"]:
        return ["config"]
    work = target.workload
    constructor["resident"] = sms <= target.gpu.num_sms
    constructor["aligned"] = size.nvl_bytes % 128 == 0 and size.rdma_bytes % 128 == 0
    constructor["int4 count"] = size.nvl_bytes // 16 < INT_MAX
    failed = [name for name, holds in constructor.items() if not holds]
    payloads = [(2 * work.hidden, 0)]  # bytes of a row, and its scales
    if work.fp8 and op == "dispatch":
        payloads.append((work.hidden, work.hidden // 128))
    kernels = _intranode if work.num_ranks <= 8 else _internode
    for row_bytes, scales in payloads:
        failed += [name for name, holds in kernels(target, setting, size, row_bytes, scales).items() if not holds]
    return failed


def _intranode(target, setting, size, row_bytes, scales):
    work = target.workload
    ranks, k, queues = work.num_ranks, work.top_k, setting.num_sms // 2 * work.num_ranks
    slots = queues * setting.nvl_buffer
    if setting.op == "dispatch":
        footprint = 4 * ranks**2 + 16 * queues + slots * (row_bytes + 4 + 12 * k + 4 * scales)
    else:
        footprint = 8 * queues + slots * (row_bytes + 4 + 4 * k)
    return {
        "no rdma": size.rdma_bytes == 0,
        "fits": footprint <= size.nvl_bytes,
        "counts fit": 4 * ranks * (ranks + work.local_experts) <= size.nvl_bytes,
        "int elements": slots * work.hidden < INT_MAX,
        "int offsets": target.release != "1.2.1" or footprint < INT_MAX,
        "reducers": setting.op == "dispatch" or setting.nvl_buffer - setting.nvl_chunk >= 22,
    }


def _internode(target, setting, size, row_bytes, scales):
    op, sms, nc, nb, rc, rb = _FIELDS(setting)
    work = target.workload
    nodes, channels, rb = work.num_ranks // 8, sms // 2, up(rb, rc)
    token = up(row_bytes + 8 + (4 * scales + 8 * work.top_k if op == "dispatch" else 4 * work.top_k), 16)
    nvl_payload, rdma_payload = 8 * channels * nb * token, 2 * channels * nodes * rb * token
    both = {
        "int sizes": size.nvl_bytes < INT_MAX and 0 < size.rdma_bytes < INT_MAX,
        "nvl fits": nvl_payload + 64 * channels * (nodes + 1) <= size.nvl_bytes,
        "rdma fits": rdma_payload + 160 * channels * nodes <= size.rdma_bytes,
        "notify channels": channels * 2 > 3,
        "notify shared memory": 8192 * max(4, channels) <= 227 * 1024,
    }
    if op == "dispatch":
        per_node = work.num_experts // nodes
        counts = 8 * nodes * (9 + per_node) <= rdma_payload and 4 * (2 * per_node + 8 * nodes) <= nvl_payload
        return both | {"queue pairs": size.num_qps >= sms, "counts fit": counts}
    warps = max(24 // nodes, 1)
    return both | {
        "even split": nb % nodes == 0,
        "share above chunks": nb // nodes > max(rc, nc),
        "room for forwarders": nb // nodes - warps >= nc,
        "rows for forwarders": rc >= warps,
    }
