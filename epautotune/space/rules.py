"""Settings that raise, trap or hang in DeepEP, each with a reason that a user can read.

Rules are grouped by the knobs they read, so that a large grid asks each question once.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from epautotune.space.settings import Setting
from epautotune.space.shapes import internode_token_bytes
from epautotune.space.sizes import V2_MOST_QPS, buffer_size, rdma_slots
from epautotune.space.target import Target

INT_MAX = 2**31 - 1


class Rule(NamedTuple):
    axis: str  # the knob to change
    applies: Callable[[Target, Setting], bool]
    holds: Callable[[Target, Setting], bool]
    reason: Callable[[Target, Setting], str]


def _always(target: Target, setting: Setting) -> bool:
    return True


def _v1(target: Target, setting: Setting) -> bool:
    return target.backend == "deepep-v1"


def _v2(target: Target, setting: Setting) -> bool:
    return target.backend == "deepep-v2"


def _intranode(target: Target, setting: Setting) -> bool:
    return _v1(target, setting) and target.num_nodes == 1


def _internode(target: Target, setting: Setting) -> bool:
    return _v1(target, setting) and target.num_nodes > 1


def _internode_combine(target: Target, setting: Setting) -> bool:
    return _internode(target, setting) and setting.op == "combine"


def _forwarders(target: Target) -> int:
    """Warps that forward one node's rows in an internode combine."""
    return max(24 // target.num_nodes, 1)


def _share(target: Target, setting: Setting) -> int:
    """The NVL slots that an internode combine gives to each node."""
    return setting.nvl_buffer // target.num_nodes


def _offsets_fit(target: Target, setting: Setting) -> bool:
    """Release 1.2.1 computes byte offsets in 32 bits, and every release its count of elements."""
    work = target.workload
    slots = setting.num_sms // 2 * work.num_ranks * setting.nvl_buffer
    return slots * (2 * work.hidden + 4 + 12 * work.top_k if target.release == "1.2.1" else work.hidden) < INT_MAX


def _counts_fit(target: Target, setting: Setting) -> bool:
    nodes, channels, token = target.num_nodes, setting.num_sms // 2, internode_token_bytes(target.workload)
    token = token // 2 if target.workload.fp8 else token
    per_node = target.workload.num_experts // nodes
    rdma = 8 * (9 + per_node) <= 2 * channels * rdma_slots(setting) * token
    return rdma and per_node + 4 * nodes <= channels * setting.nvl_buffer * token


SM_RULES = (
    Rule("num_sms", _always, lambda t, s: s.num_sms >= 2, lambda t, s: "num_sms must be 2 or more"),
    Rule(
        "num_sms",
        lambda t, s: not _v2(t, s) or t.release == "2.5",
        lambda t, s: s.num_sms % 2 == 0,
        lambda t, s: "num_sms must be even, as SMs work in pairs",
    ),
    Rule(
        "num_sms",
        lambda t, s: t.backend != "torch",
        lambda t, s: s.num_sms <= t.gpu.num_sms,
        lambda t, s: f"the GPU has {t.gpu.num_sms} SMs",
    ),
    Rule(
        "num_sms",
        _internode,
        lambda t, s: 4 <= s.num_sms <= 56,
        lambda t, s: "across nodes num_sms must be 4 to 56, or combine's set-up kernel does not fit one block",
    ),
    Rule(
        "num_sms",
        lambda t, s: _v2(t, s) and t.num_nodes > 1,
        lambda t, s: s.num_sms <= 160,
        lambda t, s: "across nodes DeepEP 2.x takes at most 160 SMs",
    ),
)

CHUNK_RULES = (
    Rule(
        "nvl_chunk",
        _v1,
        lambda t, s: 0 < s.nvl_chunk < s.nvl_buffer,
        lambda t, s: f"the NVL chunk must be 1 to {s.nvl_buffer - 1}, below the queue's {s.nvl_buffer} slots",
    ),
    Rule(
        "rdma_chunk",
        _v1,
        lambda t, s: 0 < s.rdma_chunk <= s.rdma_buffer // 2,
        lambda t, s: f"the RDMA chunk must be 1 to {s.rdma_buffer // 2}, half the queue's {s.rdma_buffer} slots",
    ),
    Rule(
        "nvl_chunk",
        lambda t, s: _intranode(t, s) and s.op == "combine",
        lambda t, s: s.nvl_buffer - s.nvl_chunk >= 22,
        lambda t, s: f"combine hangs with an NVL chunk above {s.nvl_buffer - 22}, as it releases 22 slots late",
    ),
    Rule(
        "nvl_buffer",
        _internode_combine,
        lambda t, s: s.nvl_buffer % t.num_nodes == 0,
        lambda t, s: f"combine cannot split {s.nvl_buffer} NVL slots evenly between {t.num_nodes} nodes",
    ),
    Rule(
        "nvl_chunk",
        _internode_combine,
        lambda t, s: s.nvl_chunk <= _share(t, s) - _forwarders(t),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an NVL chunk of {_share(t, s) - _forwarders(t)} or less",
    ),
    Rule(
        "rdma_chunk",
        _internode_combine,
        lambda t, s: s.rdma_chunk >= _forwarders(t),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an RDMA chunk of {_forwarders(t)} or more",
    ),
    Rule(
        "rdma_chunk",
        _internode_combine,
        lambda t, s: s.rdma_chunk < _share(t, s),
        lambda t, s: f"on {t.num_nodes} nodes combine needs an RDMA chunk below {_share(t, s)}",
    ),
    Rule(
        "num_qps",
        _v2,
        lambda t, s: s.num_qps <= V2_MOST_QPS,
        lambda t, s: f"a buffer has at most {V2_MOST_QPS} queue pairs",
    ),
)

# These read num_sms and the RDMA chunk, and assume that the rules above hold.
SIZE_RULES = (
    Rule(
        "num_sms",
        _intranode,
        _offsets_fit,
        lambda t, s: f"at hidden size {t.workload.hidden} the NVL queues would overflow DeepEP's 32-bit offsets",
    ),
    Rule(
        "num_sms",
        _intranode,
        lambda t, s: buffer_size(t, [s]).nvl_bytes // 16 < INT_MAX,
        lambda t, s: "the NVL buffer would reach DeepEP's limit of 32 GiB",
    ),
    Rule(
        "num_sms",
        _internode,
        lambda t, s: buffer_size(t, [s]).nvl_bytes < INT_MAX,
        lambda t, s: "the NVL buffer would reach 2 GiB, DeepEP's limit across nodes",
    ),
    Rule(
        "num_sms",
        _internode,
        lambda t, s: buffer_size(t, [s]).rdma_bytes < INT_MAX,
        lambda t, s: "the RDMA buffer would reach DeepEP's limit of 2 GiB",
    ),
    Rule(
        "num_sms",
        lambda t, s: _internode(t, s) and s.op == "dispatch",
        _counts_fit,
        lambda t, s: "the queues are too small to hold the exchange of token counts",
    ),
)


class Breach(NamedTuple):
    axis: str
    reason: str


def first_breach(rules: Sequence[Rule], target: Target, setting: Setting) -> Breach | None:
    for rule in rules:
        if rule.applies(target, setting) and not rule.holds(target, setting):
            return Breach(rule.axis, rule.reason(target, setting))
    return None


def why_illegal(target: Target, setting: Setting) -> str | None:
    breach = first_breach(SM_RULES + CHUNK_RULES + SIZE_RULES, target, setting)
    return breach.reason if breach else None
