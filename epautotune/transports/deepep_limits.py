"""Limits that DeepEP's transports have in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from epautotune.space.sizes import round_up
from epautotune.space.target import Target, Workload

if TYPE_CHECKING:
    from epautotune.config.deepep import DeepEP

OTHERWISE = 'or set [deepep] backend = "torch"'
_MAX_TOP_K = 32
_KNOWN_GPUS = ("B100", "B200", "B300", "H100", "H200", "H800", "H20")


def sm_counts(target: Target, deepep: "DeepEP", ladder: tuple[int, ...]) -> tuple[int, ...]:
    """Keep the steps of `ladder`, and the user's cap, that are safe to try on the target."""
    if deepep.isolate is False and target.num_nodes > 1:
        return ()  # only the default: in the trainer's process one trap would end the job
    known = any(family in target.gpu.name for family in _KNOWN_GPUS)
    # All blocks must be resident at once, which may fail a little below the SM count.
    limit = target.gpu.num_sms - 4 if known else target.gpu.num_sms * 3 // 4
    cap = (deepep.search.max_sms or 0) // 2 * 2
    return tuple(value for value in (*ladder, cap) if 2 <= value <= min(limit, ladder[-1]))


def group_problems(target: Target) -> Iterator[str]:
    work = target.workload
    if work.num_ranks == 1:
        yield f"DeepEP needs 2 or more ranks in the expert-parallel group, not 1. Start more ranks, {OTHERWISE}"
    if work.top_k > _MAX_TOP_K:
        yield f"DeepEP moves at most {_MAX_TOP_K} experts a token, and top_k is {work.top_k}. Lower it, {OTHERWISE}"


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
