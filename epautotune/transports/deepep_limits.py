"""Limits that DeepEP's transports have in common."""

from collections.abc import Iterator

from epautotune.space.settings import Pair, Setting, round_up
from epautotune.space.target import NVLINK_DOMAIN, SM80, SM90, Breach, Table, Target, Transport, Workload, model_named

OTHERWISE = 'or set [deepep] backend = "torch"'
MEGATRON_FLAG = "--moe-flex-dispatcher-num-sms"
_MAX_TOP_K = 32


class DeepEPTransport(Transport):
    """A transport that a release of DeepEP provides."""

    def sharing_problem(self, num_ranks: int) -> str | None:
        return (
            f"[deepep] share_gpu is for two ranks of DeepEP V1, and this group has {num_ranks} of {self.name}. "
            'Remove it, or set backend = "deepep-v1" and [parallelism] expert_parallel_degree = 2.'
        )

    def remarks(self, target: Target, deepep: Table) -> list[str]:
        """Warn of cards whose NVLink cannot join a node's ranks, and that DeepEP's own assertion lets through."""
        model, per_node = model_named(target.gpu.name), target.workload.num_ranks // target.num_nodes
        if model is None or not model.linked < min(per_node, NVLINK_DOMAIN):
            return []
        links = f"NVLink between at most {model.linked} cards" if model.linked > 1 else "no NVLink"
        return [f"{target.gpu.name} has {links}, and DeepEP expects it between all {per_node} ranks of a node."]


def megatron_line(pair: Pair, older_flag: str) -> str:
    return f'MEGATRON_ARGS="{MEGATRON_FLAG} {pair.num_sms}"  # older releases call it {older_flag}'


def sm_counts(target: Target, deepep: Table, ladder: tuple[int, ...]) -> tuple[int, ...]:
    """Keep the steps of `ladder`, and the user's cap, that are safe to try on the target."""
    if deepep.isolate is False and target.num_nodes > 1:
        return ()  # only the default: in the trainer's process one trap would end the job
    known = model_named(target.gpu.name) and not target.gpu.older_than(SM90)
    # All blocks must be resident at once, which may fail a little below the SM count. The SM80 build does not check.
    limit = target.gpu.num_sms - 4 if known else target.gpu.num_sms * 3 // 4
    cap = (deepep.search.max_sms or 0) // 2 * 2
    return tuple(value for value in (*ladder, cap) if 2 <= value <= min(limit, ladder[-1]))


def fits_gpu(target: Target, setting: Setting) -> Iterator[Breach]:
    if setting.num_sms > target.gpu.num_sms:
        yield "num_sms", f"the GPU has {target.gpu.num_sms} SMs"


def group_problems(target: Target) -> Iterator[str]:
    work = target.workload
    if work.num_ranks == 1:
        yield f"DeepEP needs 2 or more ranks in the expert-parallel group, not 1. Start more ranks, {OTHERWISE}"
    if work.top_k > _MAX_TOP_K:
        yield f"DeepEP moves at most {_MAX_TOP_K} experts a token, and top_k is {work.top_k}. Lower it, {OTHERWISE}"


def needs_sm90(target: Target, who: str) -> Iterator[str]:
    name = target.gpu.name
    if target.gpu.older_than(SM80):
        yield f"DeepEP needs an SM80 (Ampere) GPU or later, and {name} is older. Use another GPU, {OTHERWISE}"
    elif target.gpu.older_than(SM90):
        yield (
            f"{who} needs an SM90 (Hopper) GPU or later, and {name} is older. "
            f'Use backend = "deepep-v1" on one node, with a DeepEP from before 2.0, {OTHERWISE}'
        )


def pcie_pairs(target: Target) -> Iterator[str]:
    """Repeat the assertion in the constructors of V1 and V2, which looks for these capitals."""
    name, ranks = target.gpu.name, target.workload.num_ranks
    if "PCIE" in name and ranks > 2:
        yield f"on PCIe GPUs ({name}) DeepEP runs on 2 ranks only, not {ranks}. Use 2, {OTHERWISE}"


def hidden_multiple(work: Workload, step: int, who: str) -> Iterator[str]:
    if work.hidden % step:
        yield (
            f"{who} needs a hidden size that is a multiple of {step}, not {work.hidden}. "
            f"Pad the rows to {round_up(work.hidden, step)}, {OTHERWISE}"
        )


def local_experts(work: Workload, limit: int, who: str) -> Iterator[str]:
    if work.local_experts > limit:
        yield (
            f"{who} holds at most {limit} experts a rank, and {work.num_experts} experts on {work.num_ranks} ranks "
            f"make {work.local_experts}. Use more ranks, {OTHERWISE}"
        )
