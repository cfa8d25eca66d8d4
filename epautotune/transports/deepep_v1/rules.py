"""The settings and shapes that raise, trap or hang in DeepEP V1."""

from collections.abc import Iterator

from epautotune.space.settings import INT_MAX, Setting, round_up
from epautotune.space.target import EVEN_SMS, GPU_SMS, NVLINK_DOMAIN, SM80, SM90, TWO_SMS, Rule, Rules, Target, Workload
from epautotune.transports.deepep_limits import (
    OTHERWISE,
    group_problems,
    hidden_multiple,
    local_experts,
    needs_sm90,
    pcie_pairs,
)
from epautotune.transports.deepep_v1.tables import EARLY_RELEASES, defaults_of, rdma_slots, size_of


def internode_token_bytes(workload: Workload, op: str = "dispatch") -> int:
    """Size one slot of V1's internode queues, for the larger of an op's two calls."""
    return round_up(2 * workload.hidden + 8 + (8 if op == "dispatch" else 4) * workload.top_k, 16)


def _intranode(target: Target, setting: Setting) -> bool:
    return target.num_nodes == 1


def _internode(target: Target, setting: Setting) -> bool:
    return target.num_nodes > 1


def _internode_combine(target: Target, setting: Setting) -> bool:
    return _internode(target, setting) and setting.op == "combine"


def _forwarders(target: Target) -> int:
    """Count the warps that forward one node's rows in an internode combine."""
    return max(24 // target.num_nodes, 1)


def _share(target: Target, setting: Setting) -> int:
    """Count the NVL slots that an internode combine gives to each node."""
    return setting.nvl_buffer // target.num_nodes


def _offsets_fit(target: Target, setting: Setting) -> bool:
    """Check what DeepEP computes in 32 bits: byte offsets in early releases, and the count of elements in all."""
    work = target.workload
    slots = setting.num_sms // 2 * work.num_ranks * setting.nvl_buffer
    per_slot = 2 * work.hidden + 4 + 12 * work.top_k if target.release in EARLY_RELEASES else work.hidden
    return slots * per_slot < INT_MAX


def _counts_fit(target: Target, setting: Setting) -> bool:
    nodes, channels, token = target.num_nodes, setting.num_sms // 2, internode_token_bytes(target.workload)
    token = token // 2 if target.workload.fp8 else token
    per_node = target.workload.num_experts // nodes
    rdma = 8 * (9 + per_node) <= 2 * channels * rdma_slots(setting) * token
    return rdma and per_node + 4 * nodes <= channels * setting.nvl_buffer * token


_SM_RULES = (
    TWO_SMS,
    EVEN_SMS,
    GPU_SMS,
    Rule(
        "num_sms",
        lambda t, s: 4 <= s.num_sms <= 56,
        lambda t, s: "across nodes num_sms must be 4 to 56, or combine's set-up kernel does not fit one block",
        _internode,
    ),
)
_CHUNK_RULES = (
    Rule(
        "nvl_chunk",
        lambda t, s: 0 < s.nvl_chunk < s.nvl_buffer,
        lambda t, s: f"the NVL chunk must be 1 to {s.nvl_buffer - 1}, below the queue's {s.nvl_buffer} slots",
    ),
    Rule(
        "rdma_chunk",
        lambda t, s: 0 < s.rdma_chunk <= s.rdma_buffer // 2,
        lambda t, s: f"the RDMA chunk must be 1 to {s.rdma_buffer // 2}, half the queue's {s.rdma_buffer} slots",
    ),
    Rule(
        "nvl_chunk",
        lambda t, s: s.nvl_buffer - s.nvl_chunk >= 22,
        lambda t, s: f"combine hangs with an NVL chunk above {s.nvl_buffer - 22}, as it releases 22 slots late",
        lambda t, s: _intranode(t, s) and s.op == "combine",
    ),
    Rule(
        "nvl_buffer",
        lambda t, s: s.nvl_buffer % t.num_nodes == 0,
        lambda t, s: f"combine cannot split {s.nvl_buffer} NVL slots evenly between {t.num_nodes} nodes",
        _internode_combine,
    ),
    Rule(
        "nvl_chunk",
        lambda t, s: s.nvl_chunk <= _share(t, s) - _forwarders(t),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an NVL chunk of {_share(t, s) - _forwarders(t)} or less",
        _internode_combine,
    ),
    Rule(
        "rdma_chunk",
        lambda t, s: s.rdma_chunk >= _forwarders(t),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an RDMA chunk of {_forwarders(t)} or more",
        _internode_combine,
    ),
    Rule(
        "rdma_chunk",
        lambda t, s: s.rdma_chunk < _share(t, s),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an RDMA chunk below {_share(t, s)}",
        _internode_combine,
    ),
)
_SIZE_RULES = (
    Rule(
        "num_sms",
        _offsets_fit,
        lambda t, s: f"at hidden size {t.workload.hidden} the NVL queues would overflow DeepEP's 32-bit offsets",
        _intranode,
    ),
    Rule(
        "num_sms",
        lambda t, s: size_of(t, s).nvl_bytes // 16 < INT_MAX,
        lambda t, s: "the NVL buffer would reach DeepEP's limit of 32 GiB",
        _intranode,
    ),
    Rule(
        "num_sms",
        lambda t, s: size_of(t, s).nvl_bytes < INT_MAX,
        lambda t, s: "the NVL buffer would reach 2 GiB, DeepEP's limit across nodes",
        _internode,
    ),
    Rule(
        "num_sms",
        lambda t, s: size_of(t, s).rdma_bytes < INT_MAX,
        lambda t, s: "the RDMA buffer would reach DeepEP's limit of 2 GiB",
        _internode,
    ),
    Rule(
        "num_sms",
        _counts_fit,
        lambda t, s: "the queues are too small to hold the exchange of token counts",
        lambda t, s: _internode(t, s) and s.op == "dispatch",
    ),
)
RULES: Rules = {
    ("num_sms",): _SM_RULES,
    ("nvl_chunk", "rdma_chunk"): _CHUNK_RULES,
    ("num_sms", "rdma_chunk"): _SIZE_RULES,
}


def shape_problems(target: Target) -> Iterator[str]:
    yield from group_problems(target)
    work, counts = target.workload, sorted(defaults_of(target.release))
    if work.num_ranks not in counts:
        yield (
            f"DeepEP V1 (release {target.release}) has no kernels for {work.num_ranks} ranks. Set [parallelism] "
            f"expert_parallel_degree to one of {', '.join(map(str, counts))}, {OTHERWISE}"
        )
    yield from pcie_pairs(target)
    if target.gpu.older_than(SM90):
        yield from _sm80_problems(target)
        return
    internode = work.num_ranks > NVLINK_DOMAIN
    if internode_token_bytes(work) + 8 > 16384 if internode else work.hidden > 8176:
        yield (
            f"hidden size {work.hidden} is too wide for DeepEP V1, which passes each row through 16 KB of shared "
            f'memory and traps on a wider one. Use DeepEP 2.x with backend = "deepep-v2", {OTHERWISE}'
        )
    if not internode:
        yield from _one_node_problems(target)
        return
    yield from hidden_multiple(work, 256, "DeepEP V1 across nodes")
    yield from local_experts(work, 64, "DeepEP V1 across nodes")
    if (reach := _nodes_in_reach(work, target.num_nodes)) > 8:
        yield (
            f"DeepEP V1 sends a token to at most 8 nodes, and top_k = {work.top_k} can reach {reach}. "
            f"Use fewer nodes or group-limited routing, {OTHERWISE}"
        )


def _sm80_problems(target: Target) -> Iterator[str]:
    """Apply the limits of a build with DISABLE_SM90_FEATURES. Its rows do not pass through shared memory."""
    work, name = target.workload, target.gpu.name
    if target.release == "2.1" or target.gpu.older_than(SM80):
        yield from needs_sm90(target, f"DeepEP {target.release}")
    if work.num_ranks > NVLINK_DOMAIN:
        yield (
            f"{name} needs DeepEP's SM80 build, which has no internode kernels, so it cannot join {work.num_ranks} "
            f"ranks. Set [parallelism] expert_parallel_degree to {NVLINK_DOMAIN} or less, {OTHERWISE}"
        )
    if work.fp8:
        yield f"{name} needs DeepEP's SM80 build, which has no FP8. Set fp8 = false"
    yield from _one_node_problems(target)


def _one_node_problems(target: Target) -> Iterator[str]:
    step = 256 if target.release == "1.2.1" else 16
    yield from hidden_multiple(target.workload, step, f"DeepEP release {target.release}")
    yield from local_experts(target.workload, 128, "DeepEP V1 on one node")


def _nodes_in_reach(work: Workload, nodes: int) -> int:
    per_group, per_node = work.num_experts // work.num_expert_groups, work.num_experts // nodes
    starts = range(0, work.num_experts, per_group)
    spans = sorted((start + per_group - 1) // per_node - start // per_node + 1 for start in starts)
    return min(work.top_k, nodes, sum(spans[-work.num_limited_groups :]))
