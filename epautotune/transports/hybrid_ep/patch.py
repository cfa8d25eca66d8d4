"""The patch for Hybrid-EP's `HybridEPBuffer`, whose calls take no settings: a fresh dispatch puts them in its handle.

A changed chunk reallocates the buffer on all ranks, which frees the memory that a captured CUDA graph points to. So
the chunks change rarely, and never after a capture. It grows by itself, so its constructor needs no change.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from epautotune.errors import InputError
from epautotune.space.settings import INT_MAX, OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.hybrid_ep.spec import age_problem, fit_capacity
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, is_capturing

_FUSE = {"dispatch": "fuse_permute_dispatch", "combine": "fuse_unpermute_combine"}
_SMS = ("num_of_blocks_dispatch_api", "num_of_blocks_combine_api")
_CHUNKS = ("num_of_tokens_per_chunk_dispatch_api", "num_of_tokens_per_chunk_combine_api")
_HISTORY = "_epautotune_history"  # on a buffer, as it outlasts a patch
_CHANGED = "_epautotune_changed"  # on a handle's tensor: its config is not the framework's

Values = tuple[int, ...]  # one for each op


@dataclass
class _History:
    chunks: Values  # that the buffer is allocated for
    left: set[Values] = field(default_factory=set)  # chunks that it had before
    ran: set[Pair] = field(default_factory=set)  # whose kernels are compiled
    captured: bool = False


class PatchHybridEP(Patch):
    methods: ClassVar[dict[str, Op]] = {
        "dispatch_with_permute": "dispatch",
        "combine_with_unpermute": "combine",
        "dispatch": "dispatch",
        "combine": "combine",
    }
    rows, glue_flag = "hidden", "HAVE_HYBRIDEP"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._judged: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()  # what verdicts hold for

    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return getattr(installed.module, "HybridEPBuffer", None)

    def call_on_own_settings(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if call.get("handle") is None:
            return _dispatch(buffer, call, proceed, None)
        return _follow(op, buffer, call, proceed)

    def _call(self, op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        if not hasattr(buffer, "configurer"):
            self._pass_over(buffer, call, f"{age_problem(self.installed)}. Build a later commit of the branch")
            return proceed()
        if call.get("handle") is not None:
            self.policy.before_call(self, op, buffer, call)
            return _follow(op, buffer, call, proceed)
        history, pair = _history(buffer), None
        history.captured = history.captured or is_capturing(call["hidden"].device)
        if self._judged.get(buffer) != (history.chunks, history.captured):
            self._judged[buffer] = history.chunks, history.captured
            self._verdicts.pop(buffer, None)
        if call.get(_FUSE["dispatch"]):
            self._pass_over(buffer, call, "it fuses the permutation into Hybrid-EP's kernels, which are tuned unfused")
        else:
            self.policy.before_call(self, op, buffer, call)
            pair = self.choose(buffer, call)
        return self.noting_failure(lambda: _dispatch(buffer, call, proceed, pair))

    def _pass_over(self, buffer: Any, call: Call, reason: str) -> None:
        self.policy.passed_over(self.info(buffer, self.row_width(call)), InputError(reason), prepared=False)

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        history, chunks = _history(buffer), _chunks(pair)
        if history.captured and (pair not in history.ran or chunks != history.chunks):
            raise InputError("its calls are captured in a CUDA graph, after which a buffer takes no new settings")
        if chunks in history.left and chunks not in (history.chunks, _own_chunks(buffer)):
            raise InputError("calls on one buffer want different chunks, and each change would reallocate it")

    def prepare_turns(self, buffer: Any, pairs: Sequence[Pair]) -> None:
        if buffer.num_of_nodes > 1:  # where each SM has queue pairs, so that more of them reallocate too
            most = tuple(max(setting.num_sms for setting in settings) for settings in zip(*pairs, strict=True))
            _configuring(buffer, _chunks(pairs[0]), most)()

    def room(self, buffer: Any) -> BufferSize:
        return BufferSize(2**63 - 1, 2**63 - 1, INT_MAX)

    def dispatch_of(self, buffer: Any, call: Call) -> Dispatch:
        rows, routing_map = call["hidden"], call.get("routing_map")
        topk_idx = call.get("topk_idx") if routing_map is None else None
        return Dispatch(
            hidden=rows.shape[1],
            num_experts=call["num_of_experts"] if routing_map is None else routing_map.shape[1],
            top_k=1 if topk_idx is None else topk_idx.shape[1],
            fp8=call.get("scaling_factor") is not None,
            num_tokens=len(rows),
            capacity=max(len(rows), buffer.configurer.buffer_config.max_num_of_tokens_per_rank),
            device=rows.device,
            topk_idx=topk_idx,
            routing_map=routing_map,
        )

    def own_settings(self, op: Op, buffer: Any, call: Call) -> dict[Op, Setting | None]:
        if op == "combine":  # it follows its handle
            return {}
        own = zip(OPS, _read(buffer.configurer.buffer_config, _SMS), _own_chunks(buffer), strict=True)
        return {op: self.transport.setting(op, num_sms=num_sms, chunk=chunk) for op, num_sms, chunk in own}

    def default(self, buffer: Any, call: Dispatch) -> Pair:
        work = Workload(call.hidden, call.num_experts, call.top_k, call.num_tokens, buffer.group_size)
        return Target(self.transport, self.installed.release, Gpu("", INT_MAX), work, buffer.num_of_nodes).default()

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        return BufferInfo(self.transport, buffer.group_size, buffer.num_of_nodes, hidden, buffer.rank)


def _read(config: Any, names: Sequence[str]) -> Values:
    return tuple(getattr(config, name) for name in names)


def _chunks(pair: Pair) -> Values:
    return pair.dispatch.chunk, pair.combine.chunk


def _own_chunks(buffer: Any) -> Values:
    """Return what the NUM_OF_* variables say now, or else this build's default."""
    return _read(buffer.configurer.get_default_config(), _CHUNKS)


def _history(buffer: Any) -> _History:
    if not hasattr(buffer, _HISTORY):
        setattr(buffer, _HISTORY, _History(_own_chunks(buffer)))
    return getattr(buffer, _HISTORY)


def _configuring(buffer: Any, chunks: Values, sms: Values = ()) -> Callable[..., Any]:
    """Return the buffer's way to a config, with these values. Setting the variables would race with other threads."""
    update, values = buffer.update_template_config, dict(zip(_CHUNKS + _SMS, chunks + sms, strict=False))

    def configure(**asked: Any) -> Any:
        fit_capacity(buffer, chunks[1], asked.get("num_of_tokens_per_rank"))
        return update(**asked, **values)

    return configure


def _dispatch(buffer: Any, call: Call, proceed: Callable[[], Any], pair: Pair | None) -> Any:
    """Make a fresh dispatch on a pair, or on the framework's own settings as far as a captured graph allows."""
    history = _history(buffer)
    chunks = _chunks(pair) if pair else _own_chunks(buffer)
    pinned = history.captured and bool(history.ran) and chunks != history.chunks
    if pinned:
        chunks = history.chunks
    elif chunks != history.chunks:
        history.left.add(history.chunks)
        history.chunks = chunks
    if not (pair or pinned):
        return proceed()
    if pair:
        history.ran.add(pair)
    _unfuse("dispatch", call)
    buffer.update_template_config = _configuring(buffer, chunks, tuple(setting.num_sms for setting in pair or ()))
    try:
        outputs = proceed()
    finally:
        del buffer.update_template_config
    setattr(outputs[-1][0], _CHANGED, True)
    return outputs


def _follow(op: Op, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
    """Make a call on a handle, whose kernels need the buffer's flags as they were laid out for its chunks."""
    handle, history = call["handle"], _history(buffer)
    if hasattr(handle[0], _CHANGED):
        _unfuse(op, call)
    if history.left and not history.captured:
        chunks = _read(next(part for part in reversed(handle) if hasattr(part, _CHUNKS[0])), _CHUNKS)
        if chunks != history.chunks:
            _configuring(buffer, chunks)()
            history.chunks = chunks
    return proceed()


def _unfuse(op: Op, call: Call) -> None:
    """Keep a call legal on chunks that may be unequal. Its outputs are the same."""
    if call.get(_FUSE[op]):
        call[_FUSE[op]] = False


PATCH = PatchHybridEP
