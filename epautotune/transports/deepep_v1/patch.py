"""The patch for DeepEP V1's `Buffer`."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from epautotune.errors import InputError
from epautotune.space.settings import INT_MAX, OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import NVLINK_DOMAIN, Options
from epautotune.transports.deepep_v1.fabric import FABRIC, fabric_keyword
from epautotune.transports.deepep_v1.spec import CONFIG_KEYWORDS, config_keywords
from epautotune.transports.deepep_v1.tables import CONFIG_DEFAULTS, DEFAULT_QPS, DEFAULT_SMS
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, intercepted, replaced
from epautotune.transports.protocol import DeepEPBackend
from epautotune.transports.unpatched import unpatched

_WIDEST_ROW_BYTES = 16352  # a wider row does not pass through V1's shared memory
_MOST_BYTES = INT_MAX // 128 * 128
_OWN_SMS = "_epautotune_own_sms"  # on a Buffer: the most SMs at which DeepEP's default is known to fit
_OPTIONS = "_epautotune_options"  # on a Buffer, which does not keep them
_TOO_LATE = "Call epautotune.apply() before the framework builds its Buffer."


class PatchV1(Patch):
    negotiable = ("num_nvl_bytes", "num_rdma_bytes", "num_qps_per_rank")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._plain, self._nvl_hint = unpatched(self.kind), self.installed.module.Config.get_nvl_buffer_size_hint
        self._shown = functools.cache(self._first_reserved)
        self._hinted_row_bytes = 0
        self._knobs: dict[int, tuple[tuple[int, ...], dict[str, int]]] = {}  # by a Config's id, until it is reused
        self._table = functools.cache(self._default)
        self._granted: dict[int, BufferSize] = {}  # by rank count

    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return installed.module.Buffer if installed.has_v1 else None

    def keywords(self, setting: Setting) -> Call:
        return {"config": self.installed.module.Config(*config_keywords(setting).values())}

    def replacements(self) -> Iterator[Any]:
        yield from super().replacements()
        yield intercepted(self.kind, "__init__", self._note_options)
        # Frameworks size their Buffer from these two before every call, so they ignore the current settings.
        for op in OPS:
            yield replaced(self.kind, f"get_{op}_config", functools.partial(self._getter, op), static=True)
        construct = self.installed.module.Config.__init__

        def note(config: Any, /, *args: int, **kwargs: int) -> None:  # a Config cannot be read back
            construct(config, *args, **kwargs)
            self._knobs[id(config)] = args, kwargs

        yield replaced(self.installed.module.Config, "__init__", note)

        # The constructor is not told the row width, but whoever asks for a hint is about to size a Buffer for it.
        def hint(config: Any, hidden_bytes: int, num_ranks: int, /) -> int:
            size: int = self._nvl_hint(config, hidden_bytes, num_ranks)
            self._hinted_row_bytes = max(self._hinted_row_bytes, hidden_bytes)
            return size

        yield replaced(self.installed.module.Config, "get_nvl_buffer_size_hint", hint)

    def asked_options(self, call: Call) -> Options:
        return {FABRIC: bool(call.get(fabric_keyword(self.installed) or FABRIC))}

    def _note_options(self, buffer: Any, call: Call, proceed: Callable[[], None]) -> None:
        setattr(buffer, _OPTIONS, self.asked_options(call))
        proceed()

    def _getter(self, op: Op, num_ranks: int) -> Any:
        if self.policy.watches:  # DeepEP makes a Config for every rank count each time, and each would be noted
            return self._table(op, num_ranks, self.kind.num_sms)
        return self._shown(num_ranks).get(op) or self._default(op, num_ranks)

    def _first_reserved(self, num_ranks: int) -> dict[Op, Any]:
        hidden = self.policy.watches or not self.can_grow(num_ranks)  # a larger hint would cause a second Buffer
        pairs = () if hidden else self.policy.room_for(BufferInfo(self.transport, num_ranks))
        return dict(zip(OPS, self._configs(pairs), strict=False))

    def _configs(self, pairs: Iterable[Pair]) -> list[Any]:
        return [self.arguments(pair)[op]["config"] for pair in pairs for op in OPS]

    def _default(self, op: Op, num_ranks: int, num_sms: int = 0) -> Any:
        """Look up DeepEP's tables, which read the SM count from the class."""
        before, self.kind.num_sms = self.kind.num_sms, num_sms or self.kind.num_sms
        try:
            return getattr(self._plain, f"get_{op}_config")(num_ranks)
        finally:
            self.kind.num_sms = before

    def _size(self, configs: Iterable[Any], row_bytes: int, num_ranks: int) -> BufferSize:
        size = BufferSize()
        for config in configs:
            # A build without NVSHMEM raises from the RDMA hint even on one node.
            rdma_bytes = config.get_rdma_buffer_size_hint(row_bytes, num_ranks) if num_ranks > NVLINK_DOMAIN else 0
            size = size.covering(BufferSize(self._nvl_hint(config, row_bytes, num_ranks), rdma_bytes))
        return size

    def _default_size(self, row_bytes: int, num_ranks: int) -> BufferSize:
        try:
            return self._size([self._default(op, num_ranks) for op in OPS], row_bytes, num_ranks)
        except AssertionError:  # no table for this rank count
            return BufferSize()

    def provide(self, buffer: Any, call: Call, num_ranks: int, pairs: Sequence[Pair]) -> None:
        row_bytes = self._row_bytes(self.hidden)
        # DeepEP's default is covered too, as the Buffer outlives an undo and DeepEP never checks its RDMA bytes.
        size = self._size(self._configs(pairs), row_bytes, num_ranks).covering(self._default_size(row_bytes, num_ranks))
        if self.policy.watches:  # the handles of a Buffer that the framework replaces come back on this one
            size = self._granted[num_ranks] = size.covering(self._granted.get(num_ranks, size))
        setattr(buffer, _OWN_SMS, self.kind.num_sms)
        if num_ranks > NVLINK_DOMAIN:
            size = BufferSize(*(min(value, _MOST_BYTES) for value in size))
            num_sms = max(pair.num_sms for pair in pairs)
            if (asked := call.get("num_qps_per_rank", 0)) < num_sms:
                # Exactly half the SMs is legal too, so the framework's own settings may have twice what it asked for.
                call.update(num_qps_per_rank=max(num_sms, 2 * asked, self.kind.num_sms, DEFAULT_QPS))
        asked_bytes = call.get("num_nvl_bytes", 0) + call.get("num_rdma_bytes", 0)
        _grow(call, size)
        self.policy.reserved(
            BufferInfo(self.transport, num_ranks), call["num_nvl_bytes"] + call["num_rdma_bytes"] - asked_bytes
        )

    def width(self, info: BufferInfo) -> int:
        return self._row_bytes(self.hidden) // 2 if self.policy.watches else info.hidden

    def can_grow(self, num_ranks: int, leaving: Any = None) -> bool:
        # NVSHMEM keeps the queue pairs of an older Buffer, as it starts only once a process.
        return not (num_ranks > NVLINK_DOMAIN and _queue_pairs() and set(self._older_buffers()) - {leaving})

    def dispatch_of(self, buffer: Any, call: Call) -> Dispatch:
        return Dispatch.of(call, call["num_tokens_per_expert"].shape[0])

    def own_settings(self, op: Op, buffer: Any, call: Call) -> dict[Op, Setting | None]:
        usual: dict[Op, Setting | None] = dict.fromkeys(OPS)
        with contextlib.suppress(AssertionError):  # no table for this rank count
            usual = {one: self._read(one, getattr(buffer, f"get_{one}_config")(buffer.group_size)) for one in OPS}
        own = usual[op] if call.get("config") is None else self._read(op, call["config"])
        # A framework that takes DeepEP's default for dispatch all but surely does so for combine.
        return usual if op == "dispatch" and own == usual[op] else {op: own}

    def default(self, buffer: Any, call: Dispatch) -> Pair | None:
        try:
            dispatch, combine = (self._read(op, self._table(op, buffer.group_size, DEFAULT_SMS)) for op in OPS)
        except AssertionError:
            return None
        return dispatch and combine and Pair(dispatch, combine)

    def _read(self, op: Op, config: Any) -> Setting | None:
        if id(config) not in self._knobs:
            return None
        args, kwargs = self._knobs[id(config)]
        values = {knob: kwargs.get(keyword, CONFIG_DEFAULTS[knob]) for knob, keyword in CONFIG_KEYWORDS.items()}
        return self.transport.setting(
            op, **{k: int(v) for k, v in (values | dict(zip(values, args, strict=False))).items()}
        )

    def room(self, buffer: Any) -> BufferSize:
        num_qps = max(_queue_pairs(), DEFAULT_QPS) if buffer.group_size > NVLINK_DOMAIN else INT_MAX
        return BufferSize(buffer.num_nvl_bytes, buffer.num_rdma_bytes, num_qps)

    def adoption_problem(self, own: DeepEPBackend, asked: Call, pairs: Sequence[Pair]) -> str | None:
        # Only the constructor uses the group, so another one of the same ranks will do.
        if dist.get_process_group_ranks(asked["group"]) != dist.get_process_group_ranks(own.buffer.group):
            return "its group has other ranks"
        num_ranks, have = own.buffer.group_size, own.size
        needed = self._size(self._configs(pairs), self._row_bytes(own.target.workload.hidden), num_ranks)
        nvl_bytes = max(needed.nvl_bytes, asked["num_nvl_bytes"])
        if nvl_bytes > have.nvl_bytes:
            return f"it needs {nvl_bytes} NVL bytes and not {have.nvl_bytes}"
        if (rdma_bytes := max(needed.rdma_bytes, asked["num_rdma_bytes"])) > have.rdma_bytes:
            return f"it needs {rdma_bytes} RDMA bytes and not {have.rdma_bytes}"
        # Exactly half the SMs is legal, but no count between that and all of them.
        qps = asked["num_qps_per_rank"]
        own_qps = qps if qps == have.num_qps else max(qps, min(2 * qps, self.kind.num_sms))
        if num_ranks > NVLINK_DOMAIN and (qps := max([own_qps, *(pair.num_sms for pair in pairs)])) > have.num_qps:
            return f"it needs {qps} queue pairs and not {have.num_qps}"
        return None

    def adopted(self, buffer: Any, asked: Call, pairs: Sequence[Pair]) -> None:
        default = self._default_size(self._row_bytes(self.hidden), buffer.group_size)
        fits = default.nvl_bytes <= buffer.num_nvl_bytes and default.rdma_bytes <= buffer.num_rdma_bytes
        if pairs:
            setattr(buffer, _OWN_SMS, self.kind.num_sms if fits else min(pair.num_sms for pair in pairs))

    def _row_bytes(self, hidden: int) -> int:
        return max(self._hinted_row_bytes, 2 * hidden) or _WIDEST_ROW_BYTES

    def _older_buffers(self) -> list[Any]:
        gc.collect()
        buffers = [item for item in gc.get_objects() if issubclass(type(item), self.kind)]
        return [b for b in buffers if getattr(b, "runtime", None) and b.num_rdma_bytes and b not in self.built]

    def spare_low_latency(self, call: Call, num_ranks: int) -> None:
        """Make room for DeepEP's default, which its normal calls use, if it was sized from the getters' configs."""
        row_bytes, shown = self._hinted_row_bytes, self._shown(num_ranks).values()
        if row_bytes and shown and call.get("num_nvl_bytes") == self._size(shown, row_bytes, num_ranks).nvl_bytes:
            _grow(call, self._default_size(row_bytes, num_ranks))

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        needed = self._size(self._configs([pair]), 2 * hidden, buffer.group_size)
        if buffer.num_nvl_bytes < needed.nvl_bytes or buffer.num_rdma_bytes < needed.rdma_bytes:
            remedy = f"Size the Buffer for hidden size {hidden}." if buffer in self.built else _TOO_LATE
            raise InputError(
                f"at hidden size {hidden} the winners need {needed.nvl_bytes} NVL and {needed.rdma_bytes} RDMA bytes, "
                f"and the Buffer has {buffer.num_nvl_bytes} and {buffer.num_rdma_bytes}. {remedy}"
            )
        unreserved = pair not in self.built.get(buffer, ())
        if buffer.group_size > NVLINK_DOMAIN and unreserved and (have := _queue_pairs()) < pair.num_sms:
            raise InputError(f"the winners need {pair.num_sms} queue pairs, and the Buffer has {have}. {_TOO_LATE}")

    def _wants_default(self, buffer: Any, call: Call) -> bool:
        return call.get("config") in (None, *self._shown(buffer.group_size).values())

    def own_sms(self, buffer: Any, call: Call) -> int:
        return self.kind.num_sms if self._wants_default(buffer, call) else 0  # a Config cannot be read back

    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int) -> None:
        if self._wants_default(buffer, call):
            # The getters hide a later `set_num_sms` from the framework, so its Buffer has not grown with it.
            num_sms = handle_sms or min(self.kind.num_sms, getattr(buffer, _OWN_SMS, INT_MAX))
            call.update(config=self._default(op, buffer.group_size, num_sms))

    def handle_sms(self, handle: Any) -> int:
        return int(2 * handle[1].shape[1])  # one column a channel, on one node and across nodes

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        options = getattr(buffer, _OPTIONS, {})
        return BufferInfo(self.transport, buffer.group_size, hidden=hidden, rank=buffer.rank, options=options)


def _grow(call: Call, size: BufferSize) -> None:
    for name, needed in (("num_nvl_bytes", size.nvl_bytes), ("num_rdma_bytes", size.rdma_bytes)):
        call[name] = max(call.get(name, 0), needed)


def _queue_pairs() -> int:
    """Read the count that a Buffer's constructor leaves for NVSHMEM. The Buffer does not keep it."""
    text = os.environ.get("NVSHMEM_IBGDA_NUM_RC_PER_PE", "")
    return int(text) if text.isdecimal() else 0


PATCH = PatchV1
