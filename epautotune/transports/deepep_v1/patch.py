"""The patch for DeepEP V1's `Buffer`."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from epautotune.errors import InputError
from epautotune.space.rules import INT_MAX
from epautotune.space.settings import OPS, Op, Pair
from epautotune.space.sizes import BufferSize
from epautotune.space.target import NVLINK_DOMAIN
from epautotune.transports.deepep_v1.tables import DEFAULT_QPS
from epautotune.transports.installed import Installed
from epautotune.transports.patch import Call, Owner, Patch, Site, group_size, replaced
from epautotune.transports.unpatched import unpatched

_WIDEST_ROW_BYTES = 16352  # a wider row does not pass through V1's shared memory
_MOST_BYTES = INT_MAX // 128 * 128
_TOO_LATE = "Call epautotune.apply() before the framework builds its Buffer."


class PatchV1(Patch):
    """`tuned_hidden` sizes a Buffer whose builder never asks for a size hint."""

    def __init__(self, installed: Installed, winners: Pair, owner: Owner, tuned_hidden: int | None) -> None:
        super().__init__(installed, installed.module.Buffer, winners, owner)
        self._plain, config = unpatched(self.kind), installed.module.Config
        self._nvl_hint = config.get_nvl_buffer_size_hint
        self._configs = {
            s.op: config(s.num_sms, s.nvl_chunk, s.nvl_buffer, s.rdma_chunk, s.rdma_buffer) for s in winners
        }
        self.arguments = {op: {"config": config} for op, config in self._configs.items()}
        self._tuned_row_bytes = 2 * (tuned_hidden or 0)
        self._hinted_row_bytes = 0

    def replacements(self) -> Iterator[Any]:
        yield from super().replacements()
        # Frameworks size their Buffer from these two before every call, so it never has to grow.
        for op in OPS:
            yield replaced(self.kind, f"get_{op}_config", self._getter(op), static=True)

        # The constructor is not told the row width, but whoever asks for a hint is about to size a Buffer for it.
        def hint(config: Any, hidden_bytes: int, num_ranks: int, /) -> int:
            size: int = self._nvl_hint(config, hidden_bytes, num_ranks)
            self._hinted_row_bytes = max(self._hinted_row_bytes, hidden_bytes)
            return size

        yield replaced(self.installed.module.Config, "get_nvl_buffer_size_hint", hint)

    def _getter(self, op: Op) -> Callable[[int], Any]:
        return lambda num_ranks: self._configs[op]

    def _default(self, op: Op, num_ranks: int, num_sms: int | None = None) -> Any:
        """DeepEP's tables read the SM count from the class."""
        before = self.kind.num_sms  # type: ignore[attr-defined]
        self.kind.num_sms = num_sms or before  # type: ignore[attr-defined]
        try:
            return getattr(self._plain, f"get_{op}_config")(num_ranks)
        finally:
            self.kind.num_sms = before  # type: ignore[attr-defined]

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

    def provide(self, call: Call) -> None:
        num_ranks = group_size(call)
        row_bytes = max(self._hinted_row_bytes, self._tuned_row_bytes) or _WIDEST_ROW_BYTES
        # DeepEP's default is covered too, as the Buffer outlives an undo and DeepEP never checks its RDMA bytes.
        size = self._size(self._configs.values(), row_bytes, num_ranks)
        size = size.covering(self._default_size(row_bytes, num_ranks))
        if num_ranks > NVLINK_DOMAIN:
            size = BufferSize(*(min(value, _MOST_BYTES) for value in size))
            self._refuse_a_second_buffer(call.get("group"))
            if call.get("num_qps_per_rank", 0) < self.winners.num_sms:
                default_sms = self._plain.num_sms
                call.set(num_qps_per_rank=max(self.winners.num_sms, default_sms, DEFAULT_QPS))
        _grow(call, size)

    def _refuse_a_second_buffer(self, group: Any) -> None:
        """NVSHMEM starts once a process: a later Buffer inherits its queue pairs, and replacing one is unsafe."""
        if not _queue_pairs() or not self._older_buffers():
            return
        gc.collect()
        for older in self._older_buffers():
            if _queue_pairs() < self.winners.num_sms or (older.group == group and not older.low_latency_mode):
                raise InputError(
                    "the winners need a new Buffer, and an older one that spans nodes is still alive. "
                    f"A process can hold only one. {_TOO_LATE}"
                )

    def _older_buffers(self) -> list[Any]:
        buffers = [item for item in gc.get_objects() if issubclass(type(item), self.kind)]
        return [b for b in buffers if getattr(b, "runtime", None) and b.num_rdma_bytes and b not in self.built]

    def spare_low_latency(self, call: Call) -> None:
        """One that also serves normal calls runs them on DeepEP's default, but was sized from the winners' hints."""
        row_bytes, num_ranks = self._hinted_row_bytes, group_size(call)
        if row_bytes and call.get("num_nvl_bytes") == self._size(self._configs.values(), row_bytes, num_ranks)[0]:
            _grow(call, self._default_size(row_bytes, num_ranks))

    def check_room(self, buffer: Any, hidden: int) -> None:
        needed = self._size(self._configs.values(), 2 * hidden, buffer.group_size)
        if buffer.num_nvl_bytes < needed.nvl_bytes or buffer.num_rdma_bytes < needed.rdma_bytes:
            remedy = f"Size the Buffer for hidden size {hidden}." if buffer in self.built else _TOO_LATE
            raise InputError(
                f"at hidden size {hidden} the winners need {needed.nvl_bytes} NVL and {needed.rdma_bytes} RDMA bytes, "
                f"and the Buffer has {buffer.num_nvl_bytes} and {buffer.num_rdma_bytes}. {remedy}"
            )
        if buffer.group_size > NVLINK_DOMAIN and buffer not in self.built and _queue_pairs() < self.winners.num_sms:
            raise InputError(
                f"the winners need {self.winners.num_sms} queue pairs, and the Buffer has {_queue_pairs()}. {_TOO_LATE}"
            )

    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int | None) -> None:
        if call.get("config") in (None, *self._configs.values()):
            call.set(config=self._default(op, buffer.group_size, handle_sms))

    def handle_sms(self, handle: Any) -> int:
        return int(2 * handle[1].shape[1])  # one column a channel, on one node and across nodes

    def site(self, buffer: Any, hidden: int) -> Site:
        return Site("deepep-v1", buffer.group_size, hidden=hidden)

    def rank(self, buffer: Any) -> int:
        return int(buffer.rank)


def _grow(call: Call, size: BufferSize) -> None:
    call.set(
        num_nvl_bytes=max(call.get("num_nvl_bytes", 0), size.nvl_bytes),
        num_rdma_bytes=max(call.get("num_rdma_bytes", 0), size.rdma_bytes),
    )


def _queue_pairs() -> int:
    """A Buffer does not keep its count. Its constructor leaves it in this variable, for NVSHMEM."""
    text = os.environ.get("NVSHMEM_IBGDA_NUM_RC_PER_PE", "")
    return int(text) if text.isdecimal() else 0


PATCH = PatchV1
