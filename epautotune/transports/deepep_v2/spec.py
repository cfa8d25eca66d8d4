"""DeepEP 2.x's knobs, defaults, axes, rules and sizes.

A live buffer adds to the target's facts: `formula_sms`, DeepEP's own choice or 0 where its formula fails,
`automatic_qps`, the queue pairs that it allocates on this NIC, and `buffer_bytes`, which depend on the nodes as NCCL
sees them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.space.settings import OPS, BufferSize, Imported, Op, Pair, Setting, Stated, round_up
from epautotune.space.target import NUM_SMS, Axes, Breach, Kernels, Knob, Options, Table, Target, Workload, sm_rules
from epautotune.transports import deepep_limits as limits
from epautotune.transports.deepep_limits import OTHERWISE, DeepEPTransport

OVERLAP, HYBRID, REDUCTION = "prefer_overlap_with_compute", "allow_hybrid_mode", "allow_multiple_reduction"
MODES = {OVERLAP: True, HYBRID: True, REDUCTION: True, "deterministic": False}  # with DeepEP's defaults
_SERVERS = {"vLLM": MODES | {OVERLAP: False, REDUCTION: False}, "SGLang": MODES | {OVERLAP: False, HYBRID: False}}
# Above this width FP8 and BF16 rows get different channel counts across nodes, and the backward dispatch is refused.
_WIDEST_SHARED_CHANNELS = 6144
# Queue pairs that DeepEP allocates when not told, by `allow_hybrid_mode`: (with fast RDMA atomics, without them).
AUTOMATIC_QPS = {True: (65, 129), False: (17, 17)}
_CHANNELS = 1280  # the most there can be; across nodes each may round its share of the tokens up by one
_ALIGNMENT = 2 * MB
_SMS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # few, since each costs three compiles


def _rules(target: Target, setting: Setting) -> Iterator[Breach]:
    yield from sm_rules(target, setting, in_pairs=target.release == "2.5")
    yield from limits.fits_gpu(target, setting)
    if setting.num_sms > 160 and is_hybrid(target):
        yield "num_sms", "across nodes DeepEP 2.x takes at most 160 SMs"
    if setting.num_qps > 1024:
        yield "num_qps", "a buffer has at most 1024 queue pairs"


class DeepEPV2Transport(DeepEPTransport):
    name, title, buffer_title = "deepep-v2", "DeepEP V2", "DeepEP 2.x's ElasticBuffer or EPBuffer"
    knobs = (NUM_SMS, Knob("num_qps", "QPs", zero="auto", per_op=False))
    releases, rules, sized_by = ("2.1", "2.5"), {("num_sms", "num_qps"): _rules}, ("num_qps",)
    compiles = fixed_bytes = default_is_formula = True
    options, server_options = MODES, _SERVERS

    def choose_options(self, workload: Workload, stated: Options) -> Options:
        return (_SERVERS["vLLM"] if workload.mode == "inference" else MODES) | stated

    def default(self, target: Target, deepep: Table | None = None) -> Pair:
        num_sms = target.facts.get("formula_sms") or fallback_sms(target.options[OVERLAP], target.gpu.num_sms)
        return Pair(*(self.setting(op, num_sms=num_sms) for op in OPS))

    def built_in_axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        num_qps = (0,) if target.num_nodes == 1 else (0, 17, 65) if is_hybrid(target) else (0, 17)
        return {"num_sms": limits.sm_counts(target, deepep, _SMS), "num_qps": num_qps}

    def size(self, target: Target, settings: Iterable[Setting]) -> BufferSize:
        num_qps = allocated_qps(settings, hybrid=target.options[HYBRID])
        return BufferSize(target.facts.get("buffer_bytes") or buffer_bytes(target), 0, num_qps)

    def kernels(self, target: Target, op: Op) -> Kernels:
        """The fresh and the cached dispatch are two kernels. Each has an epilogue, keyed by the channels if hybrid."""
        count = 2 if op == "dispatch" and target.workload.mode == "training" else 1
        return Kernels(count, per_count=count) if op == "dispatch" and is_hybrid(target) else Kernels(count, once=count)

    def effective(self, target: Target, setting: Setting) -> Setting:
        """Fill in the queue pairs as `get_theoretical_num_qps` does."""
        hybrid = target.options[HYBRID]
        wanted = 16 * setting.num_sms + 1 if hybrid else min(setting.num_sms, 9)
        allocated = target.facts.get("automatic_qps") or max(AUTOMATIC_QPS[hybrid])
        return setting.replace(num_qps=setting.num_qps or min(wanted, allocated))

    def shape_problems(self, target: Target) -> Iterator[str]:
        yield from limits.needs_sm90(target, self.title)
        yield from limits.pcie_pairs(target)
        yield from limits.group_problems(target)
        work = target.workload
        yield from limits.hidden_multiple(work, 256, "DeepEP 2.x")
        if work.num_experts > 2048:
            yield f"DeepEP 2.x holds at most 2048 experts, not {work.num_experts}. Use fewer, {OTHERWISE}"
        yield from limits.local_experts(work, 512 if target.release == "2.5" else 256, f"DeepEP {target.release}")
        if work.num_ranks > 1024:
            yield f"DeepEP 2.x joins at most 1024 ranks, not {work.num_ranks}. Use a smaller group, {OTHERWISE}"
        if is_hybrid(target):
            per_node = work.num_ranks // target.num_nodes
            if target.num_nodes > 32 or per_node > 64:
                yield (
                    f"DeepEP 2.x spans at most 32 nodes of 64 ranks, not {target.num_nodes} of {per_node}. "
                    f"Use a smaller group, {OTHERWISE}"
                )
            if work.fp8 and work.mode == "training" and (hidden := work.hidden) > 13824:
                yield f"across nodes DeepEP 2.x cannot follow FP8 with BF16 at hidden size {hidden}. Set fp8 = false"
            yield from limits.local_experts(work, 128 - per_node, f"DeepEP 2.x on nodes of {per_node} ranks")

    def remarks(self, target: Target, deepep: Table) -> list[str]:
        failed = f"DeepEP's formula for num_sms failed here, so the default is {self.default(target).num_sms} SMs."
        return super().remarks(target, deepep) + ([failed] if target.facts.get("formula_sms") == 0 else [])

    def describe_buffer(self, target: Target, size: BufferSize, default: Pair) -> tuple[list[str], dict[str, Any]]:
        lines = [
            f"{size.total_bytes:,} bytes ({size.total_bytes / MB:,.0f} MiB) for up to {target.token_capacity} tokens "
            "a rank and call, the same for every candidate",
            f"{size.num_qps} queue pairs"
            if size.num_qps
            else "DeepEP's own count of queue pairs, which the NIC decides",
        ]
        return lines, {"token_capacity": target.token_capacity, "num_allocated_qps": size.num_qps}

    def export(self, form: str, pair: Pair, num_ranks: int | None) -> str:
        if form == "sglang":
            remedy = f"Set SGLANG_DEEPEP_V2_NUM_SMS={pair.num_sms} in SGLang's environment instead."
            if num_qps := " and ".join(f"{s.num_qps} for {s.op}" for s in pair if s.num_qps):
                remedy += (
                    f" That leaves out num_qps ({num_qps}), for which SGLang has no setting, so the measured gain may "
                    "not hold. To keep it, start SGLang with `epautotune run --result FILE -m sglang.launch_server`."
                )
            raise InputError(f"SGLang's --deepep-config is for DeepEP V1, and this result is for DeepEP 2.x. {remedy}")
        return super().export(form, pair, num_ranks) + "\n# Pass them to buffer.dispatch and buffer.combine with **."

    def read_exported(self, stated: Stated) -> Imported | None:
        if any(f"{op}_arguments" in stated for op in OPS):
            defaults = {"num_sms": None, "num_qps": 0}
            return Imported("python", {op: stated.arguments(f"{op}_arguments", defaults) for op in OPS})
        return None

    def export_buffer(self, pair: Pair, options: Options) -> list[str]:
        allocated = allocated_qps(pair, hybrid=options[HYBRID])
        line = f"num_allocated_qps = {allocated}  # for the buffer, which may get too few by itself"
        return super().export_buffer(pair, options) + [line] * bool(allocated)


def is_hybrid(target: Target) -> bool:
    """Tell whether the kernels forward rows within a node. The direct ones send each row straight to its rank."""
    return target.num_nodes > 1 and target.options[HYBRID]


def fallback_sms(overlap: bool, gpu_sms: int = 64) -> int:
    """Return the default where DeepEP's formula fails, or no buffer exists to ask. 64 is its least without overlap."""
    return 20 if overlap else min(64, gpu_sms // 2 * 2)


def modes_to_build(target: Target) -> Options:
    """Return the target's modes, but with overlap off where DeepEP may otherwise refuse the backward dispatch.

    That caps the channels of the hybrid kernels, and changes no other kernel.
    """
    work, modes = target.workload, dict(target.options)
    refused = work.mode == "training" and work.fp8 and work.hidden > _WIDEST_SHARED_CHANNELS and modes[HYBRID]
    return modes | {OVERLAP: False} if refused else modes


def buffer_bytes(target: Target) -> int:
    """Work out `get_buffer_size_hint` of DeepEP 2.x, for BF16 rows."""
    work, nodes, tokens, reduces = target.workload, target.num_nodes, target.token_capacity, target.options[REDUCTION]

    def returns(senders: int) -> int:
        """Count the slots for tokens that come back once from each sender, or without reduction from each expert."""
        return tokens * (min(senders, work.top_k) if reduces else work.top_k)

    sent, copies = (work.num_ranks + (nodes > 1)) * tokens, 1 if reduces else work.top_k
    if is_hybrid(target):
        forwarded = nodes * (tokens + _CHANNELS)
        sent += forwarded
        returned = nodes * returns(work.num_ranks // nodes) + returns(nodes) + copies * forwarded
    else:
        returned = returns(work.num_ranks) + (nodes > 1) * copies * work.num_ranks * tokens

    def slot_bytes(metadata: int) -> int:
        return round_up(round_up(2 * work.hidden, 32) + metadata, 64 if target.release == "2.5" else 32)

    return round_up(max(sent * slot_bytes(12 * work.top_k + 4), returned * slot_bytes(8 * work.top_k)), _ALIGNMENT)


def allocated_qps(settings: Iterable[Setting], asked: int = 0, hybrid: bool = True) -> int:
    """Return the `num_allocated_qps` with which `settings` run on any NIC: `asked` if that will do, never fewer."""
    needed = max((setting.num_qps for setting in settings), default=0)
    least, most = AUTOMATIC_QPS[hybrid]
    return max(needed, asked or most) if needed > (asked or least) else asked


TRANSPORT = DeepEPV2Transport()
