"""The values that each knob may take: the user's lists, or built-in ones for the target."""

from epautotune.config.deepep import DeepEP
from epautotune.space.defaults import default_pair
from epautotune.space.settings import AXES, Op
from epautotune.space.target import Target

Axes = dict[str, tuple[int, ...]]

_KNOWN_GPUS = ("B100", "B200", "B300", "H100", "H200", "H800", "H20")

# DeepEP's own grids end at dispatch 32 and combine 16 on one node, which is where B200's optima lie.
_ONE_NODE: dict[Op, Axes] = {
    "dispatch": {"nvl_chunk": (*range(2, 33, 2), 40, 48, 64, 96, 128)},
    "combine": {"nvl_chunk": (*range(1, 17), 20, 24, 32, 48, 64)},
}
_RDMA_CHUNKS = (*range(4, 33, 4), 48, 64)
_ACROSS_NODES: dict[Op, Axes] = {
    "dispatch": {"nvl_chunk": (*range(4, 45, 4), 56, 72, 96), "rdma_chunk": _RDMA_CHUNKS},
    "combine": {"nvl_chunk": (*range(1, 9), 10, 12, 16, 24, 32), "rdma_chunk": _RDMA_CHUNKS},
}
_SMS_ONE_NODE = (8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 72, 96, 112, 128)
_SMS_ACROSS_NODES = (8, 12, 16, 20, 24, 28, 32, 40, 48, 56)
_SMS_V2 = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # few, since each costs three compiles


def search_key(op: Op, axis: str) -> str:
    """The key of [deepep.search] that lists an axis."""
    return axis if axis in ("num_sms", "num_qps") else f"{op}_{axis}"


def axes_for(target: Target, deepep: DeepEP, op: Op) -> Axes:
    """The swept axes of one op. A list for a knob that the target does not sweep is ignored."""
    default = getattr(default_pair(target), op)
    axes = {}
    for axis, built_in in _built_in(target, deepep, op).items():
        listed = getattr(deepep.search, search_key(op, axis))
        # The torch back end's default is unchunked, which has no messages in flight to sweep.
        extra = () if target.backend == "torch" else (getattr(default, axis),)
        axes[axis] = tuple(sorted(set(listed or (*built_in, *extra))))
    return {axis: axes[axis] for axis in AXES if axis in axes}


def _built_in(target: Target, deepep: DeepEP, op: Op) -> Axes:
    if target.backend == "torch":
        tokens = target.workload.num_tokens
        return {"num_sms": (2, 4, 8), "nvl_chunk": tuple(max(tokens // parts, 1) for parts in (2, 4, 8))}
    one_node = target.num_nodes == 1
    if target.backend == "deepep-v2":
        return {"num_sms": _sms(target, deepep, _SMS_V2), "num_qps": (0,) if one_node else (0, 17, 65)}
    ladder, chunks = (_SMS_ONE_NODE, _ONE_NODE) if one_node else (_SMS_ACROSS_NODES, _ACROSS_NODES)
    return {"num_sms": _sms(target, deepep, ladder), **chunks[op]}


def _sms(target: Target, deepep: DeepEP, ladder: tuple[int, ...]) -> tuple[int, ...]:
    if deepep.isolate is False and target.num_nodes > 1:
        return ()  # only the default: in the trainer's process one trap would end the job
    known = any(family in target.gpu.name for family in _KNOWN_GPUS)
    # All blocks must be resident at once, which may fail a little below the SM count.
    limit = target.gpu.num_sms - 4 if known else target.gpu.num_sms * 3 // 4
    cap = (deepep.search.max_sms or 0) // 2 * 2
    return tuple(value for value in (*ladder, cap) if 2 <= value <= min(limit, ladder[-1]))
