"""The patch for DeepEP V1's `Buffer`."""

import contextlib
import gc
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from epautotune.errors import InputError
from epautotune.space.settings import INT_MAX, OPS, BufferSize, Op, Pair, Setting
from epautotune.space.target import NVLINK_DOMAIN
from epautotune.transports.deepep_v1.spec import (
    CONFIG_DEFAULTS,
    CONFIG_KEYWORDS,
    DEFAULT_QPS,
    DEFAULT_SMS,
    FABRIC,
    config_keywords,
    fabric_keyword,
)
from epautotune.transports.installed import Function, Installed, pristine
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, untraced

_WIDEST_ROW_BYTES = 16352  # a wider row does not pass through V1's shared memory
_MOST_BYTES = INT_MAX // 128 * 128
_OPTIONS = "_epautotune_options"  # on a Buffer, which does not keep them
_TOO_LATE = "Call epautotune.apply() before the framework builds its Buffer."


class PatchV1(Patch):
    glue_flag = "HAVE_DEEP_EP"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._hinted_row_bytes = 0
        self._knobs: dict[int, tuple[tuple[int, ...], dict[str, int]]] = {}  # by a Config's id, until it is reused
        self._defaults: dict[tuple[Any, ...], Any] = {}  # the answers of the getters
        self._granted: dict[int, BufferSize] = {}  # by rank count

    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return installed.module.Buffer if installed.has_v1 else None

    def keywords(self, setting: Setting) -> Call:
        return {"config": self.installed.module.Config(*config_keywords(setting).values())}

    def wrappers(self) -> Iterator[contextlib.AbstractContextManager[Function]]:
        yield from super().wrappers()
        yield untraced(self.installed.module.Config, "__init__", self._note_knobs)
        yield untraced(self.installed.module.Config, "get_nvl_buffer_size_hint", self._note_width)
        for op in OPS:
            yield untraced(self.kind, f"get_{op}_config", self._remembered)

    def _note_knobs(self, construct: Function, config: Any, /, *args: int, **kwargs: int) -> None:
        """Keep a Config's values, which cannot be read back."""
        construct(config, *args, **kwargs)
        self._knobs[id(config)] = args, kwargs

    def _note_width(self, hint: Function, config: Any, hidden_bytes: int, num_ranks: int, /) -> Any:
        """Keep the row width. The constructor is not told it, but whoever asks for a hint is about to build."""
        size = hint(config, hidden_bytes, num_ranks)
        self._hinted_row_bytes = max(self._hinted_row_bytes, hidden_bytes)
        return size

    def _remembered(self, getter: Function, /, *args: int, **kwargs: int) -> Any:
        """Ask a getter once. Frameworks ask before every call, and it makes a Config for every rank count."""
        if (key := (getter, self.kind.num_sms, *args, *kwargs.values())) not in self._defaults:
            self._defaults[key] = getter(*args, **kwargs)
        return self._defaults[key]

    def _size(self, pairs: Iterable[Pair], row_bytes: int, num_ranks: int) -> BufferSize:
        size, nvl_hint = BufferSize(), inspect.unwrap(self.installed.module.Config.get_nvl_buffer_size_hint)
        for config in (self.arguments(pair)[op]["config"] for pair in pairs for op in OPS):
            # A build without NVSHMEM raises from the RDMA hint even on one node.
            rdma_bytes = config.get_rdma_buffer_size_hint(row_bytes, num_ranks) if num_ranks > NVLINK_DOMAIN else 0
            size = size.covering(BufferSize(nvl_hint(config, row_bytes, num_ranks), rdma_bytes))
        return size

    def provide(self, buffer: Any, call: Call, info: BufferInfo) -> Sequence[Pair]:
        options, num_ranks = {FABRIC: bool(call.get(fabric_keyword(self.installed) or FABRIC))}, info.num_ranks
        setattr(buffer, _OPTIONS, options)
        if num_ranks > NVLINK_DOMAIN and _queue_pairs() and self._has_older_buffer():
            return ()  # NVSHMEM keeps that one's queue pairs, as it starts only once a process
        row_bytes = max(self._hinted_row_bytes, 2 * self.hidden) or _WIDEST_ROW_BYTES
        if not (pairs := self.policy.room_for(info._replace(hidden=row_bytes // 2, options=options))):
            return ()
        size = self._size(pairs, row_bytes, num_ranks)
        # The handles of a Buffer that the framework replaces come back on this one.
        size = self._granted[num_ranks] = size.covering(self._granted.get(num_ranks, size))
        if num_ranks > NVLINK_DOMAIN:
            size = BufferSize(*(min(value, _MOST_BYTES) for value in size))
            num_sms = max(pair.num_sms for pair in pairs)
            if (asked := call.get("num_qps_per_rank", 0)) < num_sms:
                # Exactly half the SMs is legal too, so the framework's own settings may have twice what it asked for.
                call.update(num_qps_per_rank=max(num_sms, 2 * asked, self.kind.num_sms, DEFAULT_QPS))
        nvl_bytes, rdma_bytes = call.get("num_nvl_bytes", 0), call.get("num_rdma_bytes", 0)
        size = size.covering(BufferSize(nvl_bytes, rdma_bytes))
        call.update(num_nvl_bytes=size.nvl_bytes, num_rdma_bytes=size.rdma_bytes)
        self.policy.reserved(info, size.total_bytes - nvl_bytes - rdma_bytes)
        return pairs

    def _has_older_buffer(self) -> bool:
        """Tell whether a Buffer that we did not size is using NVSHMEM."""
        gc.collect()
        buffers = [item for item in gc.get_objects() if issubclass(type(item), self.kind)]
        return any(getattr(b, "runtime", None) and b.num_rdma_bytes and b not in self.built for b in buffers)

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
        kind = pristine(self.kind)
        try:
            dispatch, combine = (self._read(op, getattr(kind, f"get_{op}_config")(buffer.group_size)) for op in OPS)
        except AssertionError:
            return None
        return dispatch and combine and Pair(dispatch, combine).at(DEFAULT_SMS)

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

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        needed = self._size([pair], 2 * hidden, buffer.group_size)
        if buffer.num_nvl_bytes < needed.nvl_bytes or buffer.num_rdma_bytes < needed.rdma_bytes:
            remedy = f"Size the Buffer for hidden size {hidden}." if buffer in self.built else _TOO_LATE
            raise InputError(
                f"at hidden size {hidden} the winners need {needed.nvl_bytes} NVL and {needed.rdma_bytes} RDMA bytes, "
                f"and the Buffer has {buffer.num_nvl_bytes} and {buffer.num_rdma_bytes}. {remedy}"
            )
        unreserved = pair not in self.built.get(buffer, ())
        if buffer.group_size > NVLINK_DOMAIN and unreserved and (have := _queue_pairs()) < pair.num_sms:
            raise InputError(f"the winners need {pair.num_sms} queue pairs, and the Buffer has {have}. {_TOO_LATE}")

    def handle_sms(self, handle: Any) -> int:
        return int(2 * handle[1].shape[1])  # one column a channel, on one node and across nodes

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        options = getattr(buffer, _OPTIONS, {})
        return BufferInfo(self.transport, buffer.group_size, hidden=hidden, rank=buffer.rank, options=options)


def _queue_pairs() -> int:
    """Read the count that a Buffer's constructor leaves for NVSHMEM. The Buffer does not keep it."""
    text = os.environ.get("NVSHMEM_IBGDA_NUM_RC_PER_PE", "")
    return int(text) if text.isdecimal() else 0


PATCH = PatchV1
