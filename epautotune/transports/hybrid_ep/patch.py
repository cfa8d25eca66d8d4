"""The patch for Hybrid-EP's `HybridEPBuffer`, whose calls take no settings: a fresh dispatch puts them in its handle.

A changed chunk reallocates the buffer on all ranks, which frees the memory that a captured CUDA graph points to. So
the chunks change rarely, and never after a capture. It grows by itself, so its constructor needs no change.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from epautotune.errors import InputError
from epautotune.space.settings import INT_MAX, OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.hybrid_ep.spec import BUILD_ARGUMENTS, CHUNK_FIELDS, FUSED, SMS_FIELDS, age_problem, steer
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, Served, is_capturing

_FUSE = {"dispatch": "fuse_permute_dispatch", "combine": "fuse_unpermute_combine"}
_CALLS = ("pad_multiple", "non_blocking", "topk_idx")
_CAPTURED = "its calls are captured in a CUDA graph, after which a buffer takes no new settings"
_HISTORY = "_epautotune_history"  # on a buffer, as it outlasts a patch
_BUILT_WITH = "_epautotune_built_with"  # on a buffer, which does not keep its arguments

Values = tuple[int, ...]


@dataclass
class _History:
    chunks: Values  # that the buffer is allocated for
    left: set[Values] = field(default_factory=set)  # chunks that it had before
    ran: set[Pair] = field(default_factory=set)  # whose kernels are compiled
    captured: bool = False
    fused: bool = False  # like the next, of the latest fresh dispatch
    calls: Values = ()  # as `_CALLS` names them
    judged: object = None  # what the patch's verdicts hold for


class PatchHybridEP(Patch):
    methods: ClassVar[dict[str, Op]] = {
        "dispatch_with_permute": "dispatch",
        "combine_with_unpermute": "combine",
        "dispatch": "dispatch",
        "combine": "combine",
    }
    rows, glue_flag = "hidden", "HAVE_HYBRIDEP"

    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return getattr(installed.module, "HybridEPBuffer", None)

    def provide(self, buffer: Any, call: Call, info: BufferInfo) -> Sequence[Pair]:
        setattr(buffer, _BUILT_WITH, {name: call[name] for name in BUILD_ARGUMENTS if call.get(name) is not None})
        return ()

    def call_on_own_settings(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if call.get("handle") is None:
            return _dispatch(buffer, call, proceed, None)
        return _follow(op, buffer, call, proceed)

    def _call(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if not hasattr(buffer, "configurer"):
            error = InputError(f"{age_problem(self.installed)}. Build a later commit of the branch")
            self.policy.passed_over(BufferInfo(self.transport, buffer.group_size, rank=buffer.rank), error, False)
            return proceed()
        make = functools.partial(self.policy.make, op, buffer, call, proceed)
        if call.get("handle") is not None:
            self.policy.before_call(self, op, buffer, call)
            return _follow(op, buffer, call, make)
        history = _history(buffer)
        history.captured = history.captured or is_capturing(call["hidden"].device)
        history.fused = bool(call.get(_FUSE["dispatch"]))
        history.calls = call.get("pad_multiple") or 0, bool(call.get("non_blocking")), call.get("routing_map") is None
        if history.judged != (judged := (history.chunks, history.captured, history.fused)):
            history.judged = judged
            self._served[buffer] = Served(by_sms=self.served(buffer).by_sms)
        self.policy.before_call(self, op, buffer, call)
        choice = self.choose(buffer, call)
        return _dispatch(buffer, call, make, choice and choice[0])

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        history, chunks = _history(buffer), _chunks(pair)
        if history.fused and chunks[0] != chunks[1]:
            raise InputError(f"its fused calls need one chunk for both ops. Tune again with [deepep] {FUSED} = true")
        if history.captured and (pair not in history.ran or chunks != history.chunks):
            raise InputError(_CAPTURED)
        if chunks in history.left and chunks not in (history.chunks, _own_chunks(buffer)):
            raise InputError("calls on one buffer want different chunks, and each change would reallocate it")

    def prepare_turns(self, buffer: Any, pairs: Sequence[Pair]) -> None:
        if _history(buffer).captured:
            raise InputError(_CAPTURED)
        if buffer.num_of_nodes > 1:  # where each SM has queue pairs, so that more of them reallocate too
            most = (max(settings, key=lambda setting: setting.num_sms) for settings in zip(*pairs, strict=True))
            steer(buffer, buffer.update_template_config, _with_chunks(Pair(*most), _chunks(pairs[0])))

    def room(self, buffer: Any) -> BufferSize:
        return BufferSize(2**63 - 1, 2**63 - 1, INT_MAX)

    def dispatch_of(self, buffer: Any, call: Call) -> Dispatch:
        rows, routing_map = call["hidden"], call.get("routing_map")
        topk_idx = call.get("topk_idx") if routing_map is None else None
        tokens, hidden = rows.shape
        slots = call.get("num_of_tokens_per_rank") or tokens  # given where the ranks send unequal counts
        return Dispatch(
            hidden=hidden,
            num_experts=call["num_of_experts"] if routing_map is None else routing_map.shape[1],
            top_k=1 if topk_idx is None else topk_idx.shape[1],
            fp8=call.get("scaling_factor") is not None,
            num_tokens=tokens,
            capacity=max(slots, buffer.configurer.buffer_config.max_num_of_tokens_per_rank),
            device=rows.device,
            topk_idx=topk_idx,
            routing_map=routing_map,
        )

    def own_settings(self, op: Op, buffer: Any, call: Call) -> dict[Op, Setting | None]:
        return {setting.op: setting for setting in _own(buffer) if op == "dispatch"}  # a combine follows its handle

    def default(self, buffer: Any, call: Dispatch) -> Pair:
        work = Workload(call.hidden, call.num_experts, call.top_k, call.num_tokens, buffer.group_size)
        return Target(self.transport, self.installed.release, Gpu("", INT_MAX), work, buffer.num_of_nodes).default()

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        history, where = _history(buffer), (buffer.group_size, buffer.num_of_nodes, hidden, buffer.rank)
        calls = {name: value for name, value in zip(_CALLS, history.calls, strict=False) if value > 0}
        return BufferInfo(self.transport, *where, {FUSED: history.fused}, getattr(buffer, _BUILT_WITH, {}) | calls)


def _read(config: Any, names: Sequence[str]) -> Values:
    return operator.attrgetter(*names)(config)


@functools.cache
def _chunks(pair: Pair) -> Values:
    return pair.dispatch.chunk, pair.combine.chunk


def _own_chunks(buffer: Any) -> Values:
    """Return what the NUM_OF_* variables say now, or else this build's default."""
    return _read(buffer.configurer.get_default_config(), CHUNK_FIELDS[:2])


def _own(buffer: Any) -> Pair:
    own = zip(OPS, _read(buffer.configurer.buffer_config, SMS_FIELDS), _own_chunks(buffer), strict=True)
    return Pair(*(Setting.of(op, num_sms, chunk=chunk) for op, num_sms, chunk in own))


def _with_chunks(pair: Pair, chunks: Values) -> Pair:
    return Pair(*(setting.replace(chunk=chunk) for setting, chunk in zip(pair, chunks, strict=True)))


def _history(buffer: Any) -> _History:
    if not hasattr(buffer, _HISTORY):
        setattr(buffer, _HISTORY, _History(_own_chunks(buffer)))
    return getattr(buffer, _HISTORY)


def _dispatch(buffer: Any, call: Call, proceed: Callable[[], Any], pair: Pair | None) -> Any:
    """Make a fresh dispatch on a pair, or on the framework's own settings as far as a captured graph allows."""
    history = _history(buffer)
    chunks = _chunks(pair) if pair else _own_chunks(buffer)
    if chunks != history.chunks and history.captured and history.ran:
        pair = _with_chunks(pair or _own(buffer), history.chunks)
        _unfuse("dispatch", call, history.chunks)
    elif chunks != history.chunks:
        history.left.add(history.chunks)
        history.chunks = chunks
    if pair is None:
        return proceed()
    history.ran.add(pair)
    buffer.update_template_config = functools.partial(steer, buffer, buffer.update_template_config, pair)
    try:
        return proceed()
    finally:
        del buffer.update_template_config


def _follow(op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
    """Make a call on a handle, whose kernels need the buffer's flags as they were laid out for its chunks."""
    if (history := _history(buffer)).ran:
        config = next(part for part in reversed(call["handle"]) if hasattr(part, CHUNK_FIELDS[0]))
        _unfuse(op, call, chunks := _read(config, CHUNK_FIELDS))
        if chunks[:2] != history.chunks and not history.captured:
            history.chunks = chunks[:2]
            steer(buffer, buffer.update_template_config, _with_chunks(_own(buffer), history.chunks))
    return proceed()


def _unfuse(op: Op, call: Call, chunks: Values) -> None:
    """Keep a call legal on unequal chunks. Its outputs are the same."""
    if call.get(_FUSE[op]) and len(set(chunks)) > 1:
        call[_FUSE[op]] = False


PATCH = PatchHybridEP
