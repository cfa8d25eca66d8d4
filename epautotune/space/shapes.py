"""Shapes that a back end cannot run with any setting."""

from collections.abc import Iterator

from epautotune.config.workload import Workload
from epautotune.errors import InputError
from epautotune.space.defaults import v1_rank_counts
from epautotune.space.sizes import round_up
from epautotune.space.target import NVLINK_DOMAIN, Target

_OTHERWISE = 'or set [deepep] backend = "torch"'
MAX_TOKENS = 2**20
_MAX_GROUP_TOKENS = 2**27  # as many as the checks can tell apart
_MAX_EXPERTS = 8192
_MAX_TOP_K = 32
FP8_BLOCK = 128  # columns that share one scale


def check_shape(target: Target, origin: str = "config") -> None:
    checks = {"deepep-v1": (_any, _deepep, _v1), "deepep-v2": (_any, _deepep, _v2), "torch": (_any,)}
    for check in checks[target.backend]:
        for problem in check(target):
            raise InputError(f"{origin}: {problem}.")


def internode_token_bytes(workload: Workload, op: str = "dispatch") -> int:
    """One slot of V1's internode queues, for the larger of an op's two calls."""
    return round_up(2 * workload.hidden + 8 + (8 if op == "dispatch" else 4) * workload.top_k, 16)


def _any(target: Target) -> Iterator[str]:
    work = target.workload
    for name, value, limit in (
        ("tokens in a call", work.num_tokens, MAX_TOKENS),
        ("tokens in a call of the whole group", work.num_tokens * work.num_ranks, _MAX_GROUP_TOKENS),
        ("experts", work.num_experts, _MAX_EXPERTS),
    ):
        if value > limit:
            yield f"{value:,} {name} are more than the limit of {limit:,}. Check [model], [training] and num_tokens"
    if work.num_experts % work.num_ranks:
        yield (
            f"{work.num_experts} experts cannot be shared evenly between {work.num_ranks} ranks. "
            "Set [parallelism] expert_parallel_degree to a divisor of num_experts"
        )
    if work.fp8 and work.hidden % FP8_BLOCK:
        yield f"FP8 dispatch needs a hidden size that is a multiple of {FP8_BLOCK}, not {work.hidden}. Set fp8 = false"


def _deepep(target: Target) -> Iterator[str]:
    work = target.workload
    if work.num_ranks == 1:
        yield f"DeepEP needs 2 or more ranks in the expert-parallel group, not 1. Start more ranks, {_OTHERWISE}"
    if work.top_k > _MAX_TOP_K:
        yield f"DeepEP moves at most {_MAX_TOP_K} experts a token, and top_k is {work.top_k}. Lower it, {_OTHERWISE}"


def _hidden_multiple(work: Workload, step: int, who: str) -> Iterator[str]:
    if work.hidden % step:
        yield (
            f"{who} needs a hidden size that is a multiple of {step}, not {work.hidden}. "
            f"Pad the rows to {round_up(work.hidden, step)}, {_OTHERWISE}"
        )


def _local_experts(work: Workload, limit: int, who: str) -> Iterator[str]:
    if work.local_experts > limit:
        yield (
            f"{who} holds at most {limit} experts a rank, and {work.num_experts} experts on {work.num_ranks} ranks "
            f"make {work.local_experts}. Use more ranks, {_OTHERWISE}"
        )


def _v1(target: Target) -> Iterator[str]:
    work, counts = target.workload, v1_rank_counts(target.release)
    if work.num_ranks not in counts:
        yield (
            f"DeepEP V1 (release {target.release}) has no kernels for {work.num_ranks} ranks. Set [parallelism] "
            f"expert_parallel_degree to one of {', '.join(map(str, counts))}, {_OTHERWISE}"
        )
    if "PCIE" in target.gpu.name and work.num_ranks > 2:
        yield f"on PCIe GPUs ({target.gpu.name}) DeepEP runs on 2 ranks only, not {work.num_ranks}. Use 2, {_OTHERWISE}"
    internode = work.num_ranks > NVLINK_DOMAIN
    if internode_token_bytes(work) + 8 > 16384 if internode else work.hidden > 8176:
        yield (
            f"hidden size {work.hidden} is too wide for DeepEP V1, which passes each row through 16 KB of shared "
            f'memory and traps on a wider one. Use DeepEP 2.x with backend = "deepep-v2", {_OTHERWISE}'
        )
    if not internode:
        yield from _hidden_multiple(work, 256 if target.release == "1.2.1" else 16, f"DeepEP release {target.release}")
        yield from _local_experts(work, 128, "DeepEP V1 on one node")
        return
    yield from _hidden_multiple(work, 256, "DeepEP V1 across nodes")
    yield from _local_experts(work, 64, "DeepEP V1 across nodes")
    if (reach := _nodes_in_reach(work, target.num_nodes)) > 8:
        yield (
            f"DeepEP V1 sends a token to at most 8 nodes, and top_k = {work.top_k} can reach {reach}. "
            f"Use fewer nodes or group-limited routing, {_OTHERWISE}"
        )


def _nodes_in_reach(work: Workload, nodes: int) -> int:
    per_group, per_node = work.num_experts // work.num_expert_groups, work.num_experts // nodes
    starts = range(0, work.num_experts, per_group)
    spans = sorted((start + per_group - 1) // per_node - start // per_node + 1 for start in starts)
    return min(work.top_k, nodes, sum(spans[-work.num_limited_groups :]))


def _v2(target: Target) -> Iterator[str]:
    work = target.workload
    yield from _hidden_multiple(work, 256, "DeepEP 2.x")
    if work.num_experts > 2048:
        yield f"DeepEP 2.x holds at most 2048 experts, not {work.num_experts}. Use fewer, {_OTHERWISE}"
    yield from _local_experts(work, 512 if target.release == "2.5" else 256, f"DeepEP {target.release}")
    if target.num_nodes > 1:
        per_node = work.num_ranks // target.num_nodes
        if target.num_nodes > 32 or per_node > 64:
            yield (
                f"DeepEP 2.x spans at most 32 nodes of 64 ranks, not {target.num_nodes} of {per_node}. "
                f"Use a smaller group, {_OTHERWISE}"
            )
        if work.fp8 and work.hidden > 13824:
            yield f"across nodes DeepEP 2.x cannot follow FP8 with BF16 at hidden size {work.hidden}. Set fp8 = false"
        yield from _local_experts(work, 128 - per_node, f"DeepEP 2.x on nodes of {per_node} ranks")
