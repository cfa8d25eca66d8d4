"""Hybrid-EP's knobs, defaults, axes, rules, sizes and exported forms. A node is an NVLink domain."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.space.settings import OPS, BufferSize, Imported, Op, Pair, Setting, Stated, round_up
from epautotune.space.target import FP8_BLOCK, NUM_SMS, Axes, Breach, Kernels, Knob, Options, Table, Target
from epautotune.transports import deepep_limits as limits
from epautotune.transports.deepep_limits import OTHERWISE, DeepEPTransport
from epautotune.transports.installed import Installed, pristine

CHUNK_VARIABLES: dict[Op, str] = {op: f"NUM_OF_TOKENS_PER_CHUNK_{op.upper()}_API" for op in OPS}
DOMAIN_VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
FUSED = "fuse_permute"  # the job permutes its rows inside the kernels of dispatch and combine
DEFAULT_CHUNK = 64
SMS_FIELDS = ("num_of_blocks_dispatch_api", "num_of_blocks_combine_api")  # of a config, as are the next
CHUNK_FIELDS = tuple(f"num_of_tokens_per_chunk_{part}_api" for part in (*OPS, "preprocessing"))
BLOCK_ARGUMENTS = {"dispatch": "num_blocks_permute", "combine": "num_blocks_unpermute"}  # of the constructor, as are:
BUILD_ARGUMENTS = ("num_sms_preprocessing_api", "enable_custom_allgather", *BLOCK_ARGUMENTS.values())
HIDDEN_STEP = 16
_GROUP_VARIABLE = "NUM_OF_TOKENS_PER_GROUP_COMBINE_API"
_LARGEST_DOMAIN = 72
_LEAST_CAPACITY, _MOST_CAPACITY_ACROSS = 512, 21844
_SHARED_BYTES = 226 * 1024  # of a block on Hopper and Blackwell, less what its barriers take
# Few, since each setting costs two compiles. Every chunk divides the last, so that none changes the capacity.
_CHUNKS: dict[Op, tuple[int, ...]] = {"dispatch": (32, 64, 128), "combine": (64, 128, 256)}
_SMS_ONE_DOMAIN, _SMS_ACROSS = (8, 16, 24, 32, 48, 64), (4, 8, 12, 16, 24, 32)


def _users_variables() -> dict[str, str]:
    """Return those of Hybrid-EP's variables that are set in this process."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("NUM_OF_") and name.endswith(("_API", "_UNPERMUTE_BLOCK", "_NVLINK_DOMAIN"))
    }


def variable_problems() -> Iterator[str]:
    """Name the variables that Hybrid-EP would read as 0, and divide by."""
    for name, value in _users_variables().items():
        if not _number(name, 0) and not ("_ADDITIONAL_" in name and value.strip() == "0"):
            yield f"{name} is {value[:40]!r}, and Hybrid-EP needs a whole number above 0. Correct it, or unset it"


def _number(variable: str, otherwise: int) -> int:
    text = os.environ.get(variable, "").strip()
    return (int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0) or otherwise


def capacity(target: Target) -> int:
    """Return the tokens a rank to build for. They are in every kernel's key, and a combine chunk must divide them."""
    step = math.lcm(_CHUNKS["combine"][-1], (target.baseline or target.default()).combine.chunk or 1)
    return round_up(max(target.token_capacity, _LEAST_CAPACITY), step)


def steer(buffer: Any, update: Callable[..., Any], pair: Pair, **asked: Any) -> Any:
    """Call a buffer's `update_template_config` for a pair. Setting the variables would race with other threads."""
    own, (dispatch, combine) = buffer.configurer.buffer_config, pair
    # A combine chunk must divide the capacity, which only builds from 20 May 2026 (4214430) see to themselves.
    step = math.lcm(combine.chunk, own.num_of_tokens_per_chunk_combine_api, 16)
    tokens = max(own.max_num_of_tokens_per_rank, asked.get("num_of_tokens_per_rank") or 0)
    own.max_num_of_tokens_per_rank = round_up(tokens, step)
    chunks = [dispatch.chunk, combine.chunk] + [dispatch.chunk] * bool(asked.get("fuse_permute_dispatch"))
    # Not as keywords, which come too late for a fused kernel: it permutes on the SMs that these counts leave.
    before = own.num_of_blocks_dispatch_api, own.num_of_blocks_combine_api
    own.num_of_blocks_dispatch_api, own.num_of_blocks_combine_api = dispatch.num_sms, combine.num_sms
    try:
        return update(**asked, **dict(zip(CHUNK_FIELDS, chunks, strict=False)))
    finally:
        own.num_of_blocks_dispatch_api, own.num_of_blocks_combine_api = before


def _domain(target: Target) -> int:
    return target.workload.num_ranks // target.num_nodes


def _slot_bytes(target: Target) -> int:
    """Count a row, with its weights for the experts of one domain."""
    return 2 * target.workload.hidden + 4 * target.workload.local_experts * _domain(target)


def _sm_rules(target: Target, setting: Setting) -> Iterator[Breach]:
    if setting.num_sms < 1:
        yield "num_sms", "num_sms must be 1 or more"
    yield from limits.fits_gpu(target, setting)
    fused = target.options[FUSED] and setting not in (target.baseline or ())
    if fused and setting.num_sms + target.calls.get(BLOCK_ARGUMENTS[setting.op], 1) > target.gpu.num_sms:
        yield "num_sms", "a fused kernel also needs an SM for each block that permutes"


def _chunk_rules(target: Target, setting: Setting) -> Iterator[Breach]:
    op, chunk, nodes, tokens = setting.op, setting.chunk, target.num_nodes, capacity(target)
    step = math.lcm(16 if op == "dispatch" else _number(_GROUP_VARIABLE, 4), 32 if nodes > 1 else 1)
    if chunk <= 0 or chunk % step:
        yield "chunk", f"a {op} chunk must be a positive multiple of {step}"
    if chunk > tokens:
        yield "chunk", f"a chunk must not be above the buffer's {tokens} tokens a rank"
    if op == "dispatch" and chunk * (8 * _domain(target) + nodes - 1) + 2 * _slot_bytes(target) > _SHARED_BYTES:
        yield "chunk", "the routing of so large a dispatch chunk does not fit an SM's shared memory"
    if op == "combine" and nodes > 1 and round_up(tokens, math.lcm(chunk, _CHUNKS[op][-1])) > _MOST_CAPACITY_ACROSS:
        yield "chunk", f"this combine chunk would grow the buffer above {_MOST_CAPACITY_ACROSS} tokens a rank"


class HybridEPTransport(DeepEPTransport):
    name, title, buffer_title = "hybrid-ep", "Hybrid-EP", "the hybrid-ep branch's HybridEPBuffer"
    knobs = (NUM_SMS, Knob("chunk", "chunk"))
    releases, rules = ("hybrid",), {("num_sms",): _sm_rules, ("chunk",): _chunk_rules}
    compiles = fixed_bytes = default_is_formula = True  # its default goes by the domains, which a buffer finds out
    shares_sms, forgets_kernels = False, True
    reallocating = ("chunk",)
    options: ClassVar[Options] = {FUSED: False}

    def default(self, target: Target, deepep: Table | None = None) -> Pair:
        num_sms = 24 if target.num_nodes == 1 else 8
        return Pair(
            *(self.setting(op, num_sms=num_sms, chunk=_number(CHUNK_VARIABLES[op], DEFAULT_CHUNK)) for op in OPS)
        )

    def built_in_axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        ladder = _SMS_ONE_DOMAIN if target.num_nodes == 1 else _SMS_ACROSS
        chunks = _CHUNKS["combine" if self.ties_ops(target) else op]
        return {"num_sms": limits.sm_counts(target, deepep, ladder), "chunk": chunks}

    def ties_ops(self, target: Target) -> bool:
        return target.options[FUSED]

    def size(self, target: Target, settings: Iterable[Setting]) -> BufferSize:
        """`num_qps` is the most SMs of a call, each of which has a queue pair to every other domain."""
        work, tokens, slot = target.workload, capacity(target), _slot_bytes(target)
        scales = 4 * (work.hidden // FP8_BLOCK)  # allocated for BF16 too
        sent = 2 * work.hidden + 4 * work.num_experts + scales
        rdma = tokens * (sent + (target.num_nodes - 1) * (3 * slot + scales)) if target.num_nodes > 1 else 0
        most_sms = max((setting.num_sms for setting in settings), default=0)
        return BufferSize(tokens * work.num_ranks * (slot + scales), rdma, most_sms)

    def kernels(self, target: Target, op: Op) -> Kernels:
        """An op has a kernel with weights and one without. A fresh dispatch also needs the scan."""
        return Kernels(each=2 if target.workload.mode == "training" else 1, once=int(op == "dispatch"))

    def effective(self, target: Target, setting: Setting) -> Setting:
        """Leave out idle SMs. Dispatch deals out chunks; combine one chunk's groups, and the other domains' chunks."""
        shares = -(-capacity(target) // setting.chunk)
        if setting.op == "combine":
            shares = max(setting.chunk // _number(_GROUP_VARIABLE, 4), shares * (target.num_nodes - 1))
        return setting.replace(num_sms=min(setting.num_sms, shares))

    def shape_problems(self, target: Target) -> Iterator[str]:
        work, domain = target.workload, _number(DOMAIN_VARIABLE, _domain(target))
        yield from limits.needs_sm90(target, self.title)
        yield from variable_problems()
        yield from limits.group_problems(target)
        yield from limits.hidden_multiple(work, 512 if work.fp8 else HIDDEN_STEP, "FP8 on " * work.fp8 + self.title)
        if self.ties_ops(target) and len({setting.chunk for setting in target.baseline or target.default()}) > 1:
            yield f"with {FUSED} both ops need one chunk. Give {' and '.join(CHUNK_VARIABLES.values())} one value"
        if work.num_ranks % domain:
            yield f"NVLink domains of {domain} ranks do not divide a group of {work.num_ranks}. Set {DOMAIN_VARIABLE}"
        if _number(DOMAIN_VARIABLE, 0) > _LARGEST_DOMAIN:
            yield f"Hybrid-EP takes domains of at most {_LARGEST_DOMAIN} ranks. Lower {DOMAIN_VARIABLE}"
        if work.local_experts * domain % 4:
            yield (
                f"Hybrid-EP needs a multiple of 4 experts in an NVLink domain, not {work.local_experts * domain}. "
                f"Change num_experts, {OTHERWISE}"
            )
        if target.num_nodes > 1 and capacity(target) > _MOST_CAPACITY_ACROSS:
            yield (
                f"across NVLink domains Hybrid-EP holds at most {_MOST_CAPACITY_ACROSS} tokens a rank, and this job "
                f"needs {capacity(target)}. Send fewer in a call, {OTHERWISE}"
            )
        if (4 if target.num_nodes == 1 else 8) * _slot_bytes(target) > _SHARED_BYTES:
            yield f"rows of {work.hidden} do not fit Hybrid-EP's shared memory. Use narrower ones, {OTHERWISE}"

    def count_nodes(self, num_ranks: int, given: int) -> int:
        return max(num_ranks // domain, 1) if (domain := _number(DOMAIN_VARIABLE, 0)) else given

    def facts(self, target: Target, installed: Installed, visible_gpus: int) -> dict[str, int]:
        if problem := age_problem(installed):
            raise InputError(f"{problem}. Build a later commit of the branch.")
        return {}

    def variables(self) -> str:
        return " ".join(f"{name}={value}" for name, value in _users_variables().items())

    def describe_buffer(self, target: Target, size: BufferSize, default: Pair) -> tuple[list[str], dict[str, Any]]:
        lines = [
            f"{size.total_bytes:,} bytes ({size.total_bytes / MB:,.0f} MiB) for up to {capacity(target)} tokens a rank "
            "and call, allocated again whenever a chunk changes"
        ]
        if target.num_nodes > 1:
            lines.append(f"{size.num_qps} queue pairs for each op and each other NVLink domain")
        if variables := self.variables():
            lines.append(f"built with your {variables}, as is the default")
        return lines, {"token_capacity": capacity(target)}

    def export(self, form: str, pair: Pair, num_ranks: int | None) -> str:
        if form not in ("megatron", "python"):
            raise InputError(f"winners of {self.title} have no {form} form. Use --to megatron or --to python.")
        chunks = [setting.chunk for setting in pair]
        chunks += chunks[:1] * (equal := chunks[0] == chunks[1])
        line = "export {}={}" if form == "megatron" else 'os.environ["{}"] = "{}"'
        lines = [line.format(name.upper(), chunk) for name, chunk in zip(CHUNK_FIELDS, chunks, strict=False)]
        if not equal:
            lines.append(f"# Fused calls cannot use these, as they need one chunk. For them, tune with {FUSED} = true.")
        if form == "python":
            return "\n".join(["import os", "", *lines])
        if pair.dispatch.num_sms != pair.combine.num_sms:
            lines.append(f"# {pair.sms_text} won, but Megatron has one count. `epautotune run --result` gives both.")
        return "\n".join([*lines, limits.megatron_line(pair, "--moe-hybridep-num-sms")])

    def export_buffer(self, pair: Pair, options: Options) -> list[str]:
        keywords = ", ".join(f"num_sms_{setting.op}_api={setting.num_sms}" for setting in pair)
        return [f"buffer_arguments = dict({keywords})  # for deep_ep.HybridEPBuffer"]

    def read_exported(self, stated: Stated) -> Imported | None:
        built_with = Stated(stated.table("buffer_arguments").items() if "buffer_arguments" in stated else ())
        if any(f"num_sms_{op}_api" in built_with for op in OPS):
            form, counts = "python", [built_with.count(f"num_sms_{op}_api") for op in OPS]
        elif any(name in stated for name in CHUNK_VARIABLES.values()):  # Megatron's flag serves DeepEP too
            form, counts = "megatron", [stated.count(limits.MEGATRON_FLAG)] * 2
        else:
            return None
        chunks = {op: stated.count(name, DEFAULT_CHUNK) for op, name in CHUNK_VARIABLES.items()}
        return Imported(form, {op: {"num_sms": n, "chunk": chunks[op]} for op, n in zip(OPS, counts, strict=True)})


def age_problem(installed: Installed) -> str | None:
    """Say if the build has no `configurer`, which came with the fused calls."""
    kind = pristine(installed.module.HybridEPBuffer)
    if "fuse_permute_dispatch" in inspect.signature(kind.dispatch_with_permute).parameters:
        return None
    return "this Hybrid-EP is from before 31 March 2026 (a0d27f1), and cannot change its settings on a live buffer"


TRANSPORT = HybridEPTransport()
