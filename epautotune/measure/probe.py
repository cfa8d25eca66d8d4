"""One rank's part in timing a setting on the device's own clock, and in checking it."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.cluster.hardware import has_nccl
from epautotune.files import MB
from epautotune.log import logger
from epautotune.measure.routing import destinations
from epautotune.results.format import Traffic
from epautotune.space.settings import Pair, Setting, round_up
from epautotune.space.target import FP8_BLOCK, Workload
from epautotune.transports.protocol import Backend, Payload, Pending, Permuted, PermutingBackend, Route, Routing

T = TypeVar("T")
Reading = Callable[[], float]  # microseconds; valid once the device has been synchronised

L2_FLUSH_BYTES = 256 * MB  # twice B200's L2
_HEAD_START_CYCLES, _LONGEST_HEAD_START_CYCLES = 2_000_000, 128_000_000  # about 1 ms and 64 ms
_WARM_UP_S = 0.3


class Clock:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self._token = torch.zeros(1, device=device)
        self._head_start_cycles, self._late, self._late_before = _HEAD_START_CYCLES, False, False
        # Under gloo the host waits for the device in every alignment, so it has no head start to lose.
        self._runs_ahead = device.type == "cuda" and (group is None or has_nccl(group))
        if device.type == "cuda":
            self._l2 = torch.empty(L2_FLUSH_BYTES, dtype=torch.uint8, device=device)
            self._leave_idle_clocks()
            self._cycle_s = _time_a_cycle(device)
        self._align()  # NCCL connects on first use

    def time(self, call: Callable[[], T], host_waits: bool = True) -> tuple[T, Reading]:
        """Time `call` on this rank, from a start that all ranks share.

        Without `host_waits` the call only queues work, and all of it must be queued before the clock starts.
        """
        if self._device.type != "cuda":
            self._align()
            began = time.perf_counter()
            value = call()
            elapsed_us = (time.perf_counter() - began) * 1e6
            return value, lambda: elapsed_us
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._l2.zero_()
        # While the GPU spins, the host queues the call, so its Python is not timed.
        torch.cuda._sleep(self._head_start_cycles)
        deadline = time.perf_counter() + self._head_start_cycles * self._cycle_s
        self._align()
        start.record()
        self._late |= time.perf_counter() > deadline
        value = call()
        self._late |= not host_waits and time.perf_counter() > deadline
        end.record()
        return value, lambda: start.elapsed_time(end) * 1e3

    def forgive(self) -> None:
        """Forget that the host fell behind, after calls whose times do not count."""
        self._late = False

    def lengthen_if_late(self) -> bool:
        """Say whether to time again, as some rank's head start ran out. Twice in a row lengthens it. Collective."""
        late, self._late = self._late, False
        if not self._runs_ahead:
            return False
        verdict = torch.tensor([float(late)], device=self._device)
        if self._group is not None:
            dist.all_reduce(verdict, group=self._group)
        twice, self._late_before = self._late_before, bool(verdict.item())
        if not (twice and self._late_before):  # one pause of a host must not slow every later call
            return self._late_before
        if self._head_start_cycles >= _LONGEST_HEAD_START_CYCLES:
            logger.warning("a host is too slow to keep its GPU busy, so the times include some of its Python")
            self._runs_ahead = False
            return False
        self._head_start_cycles, self._late_before = 4 * self._head_start_cycles, False
        return True

    def _align(self) -> None:
        """On a GPU the streams meet, not the hosts, whose skew is as long as a kernel."""
        if self._group is not None:
            dist.all_reduce(self._token, group=self._group)

    def _leave_idle_clocks(self) -> None:
        square = torch.ones(4096, 4096, dtype=torch.bfloat16, device=self._device)
        until = time.monotonic() + _WARM_UP_S
        while time.monotonic() < until:
            torch.mm(square, square)
            torch.cuda.synchronize(self._device)


def _time_a_cycle(device: torch.device) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)  # loads the kernel, and covers the next launch
    start.record()
    torch.cuda._sleep(_HEAD_START_CYCLES)
    end.record()
    torch.cuda.synchronize(device)
    return start.elapsed_time(end) / 1e3 / _HEAD_START_CYCLES


Tick = Callable[[], object]  # a sign of life


_DISTINCT_ROWS = 1021
_ID_BITS = 27
_FIRST_WEIGHT = 0x30000000  # as float32 bits; all eight generations above it are normal numbers
_ROWS_PER_COMPARISON = 16384  # bounds the memory that a check takes


class Payloads:
    """Rows whose right answer is known: a token has a number in the group, and its content follows from that.

    Content changes with `renew`, because DeepEP never clears its buffers: a dropped row could show old bytes.
    """

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator("cpu").manual_seed(0)

        def table(columns: int) -> Tensor:
            # Small whole numbers, so that sums over 32 ranks are exact in BF16.
            return torch.randint(-7, 8, (_DISTINCT_ROWS, columns), generator=generator, device="cpu").float()

        self._rows = table(workload.hidden).to(device, dtype)
        if workload.fp8:
            self._fp8 = table(workload.hidden).to(torch.float8_e4m3fn).view(torch.uint8).to(device)
            self._scales = table(workload.hidden // FP8_BLOCK).to(device)
        self._generation = 0

    def renew(self) -> None:
        self._generation += 1

    def rows(self, ids: Tensor) -> Tensor:
        return self._rows.index_select(0, self._index(ids))

    def fp8_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        index = self._index(ids)
        return self._fp8.index_select(0, index).view(torch.float8_e4m3fn), self._scales.index_select(0, index)

    def weights(self, ids: Tensor, topk_idx: Tensor) -> Tensor:
        """The token's number, in the bits of every used slot. It identifies rows that arrive in any order."""
        return ((ids + self._first_weight).int()[:, None] * (topk_idx >= 0)).view(torch.float32)

    def ids_of(self, weights: Tensor) -> Tensor:
        return weights.view(torch.int32).amax(1).long() - self._first_weight

    def differs(self, got: Payload, ids: Tensor, copies: Tensor | None = None) -> Tensor | bool:
        """Whether `got` is anything but the rows of `ids`, each summed `copies` times. Does not wait for the device."""
        if isinstance(got, tuple):
            data, scales = self.fp8_rows(ids)
            return differs(got[0].view(torch.uint8), data.view(torch.uint8)) | differs(got[1], scales)
        wrong: Tensor | bool = len(got) != len(ids)
        for start in range(0, len(ids), _ROWS_PER_COMPARISON):
            part = slice(start, start + _ROWS_PER_COMPARISON)
            rows = self.rows(ids[part])
            wrong = wrong | differs(got[part], rows if copies is None else rows.mul_(copies[part, None]))
        return wrong

    def _index(self, ids: Tensor) -> Tensor:
        # A long stride, so that a stale row never passes for its neighbour.
        return (ids + 389 * self._generation) % _DISTINCT_ROWS

    @property
    def _first_weight(self) -> int:
        return _FIRST_WEIGHT + (self._generation % 8 << _ID_BITS)


def differs(got: Tensor | None, expected: Tensor) -> Tensor | bool:
    return got is None or got.shape != expected.shape or (got != expected).any()


class Measurement(NamedTuple):
    """This rank's own times for the calls of one op's kernel in the forward and in the backward pass."""

    forward_us: list[float]
    backward_us: list[float]  # empty in inference mode
    wrong: str | None  # what came out wrong, if anything did


class _Call(NamedTuple):
    reading: Reading
    faults: dict[str, Tensor | bool]


def working_bytes(workload: Workload, backend: type[Backend] = Backend) -> int:
    """Device memory that a `Probe` needs beside the Buffer, with room for uneven routing."""
    places = workload.num_experts if issubclass(backend, PermutingBackend) else workload.num_ranks
    rows = workload.num_tokens * (3 * min(workload.top_k, places) + 3)
    return rows * workload.hidden * getattr(torch, workload.dtype).itemsize + L2_FLUSH_BYTES


class Probe:
    """Building one and every `run` are collective over the back end's group."""

    def __init__(self, backend: Backend, routing: np.ndarray, expert_width: int = 0, timed: bool = True) -> None:
        """`routing` is this rank's topk_idx, with as many tokens as every other rank's."""
        self._backend, self._work, device = backend, backend.target.workload, backend.device
        self._rank = backend.group.rank() if backend.group else 0
        self._dtype = backend.wire_dtype(getattr(torch, self._work.dtype))
        self._clock = Clock(backend.group, device) if timed else Clock(None, torch.device("cpu"))
        self._payloads = Payloads(self._work, self._dtype, device)
        self._expert_width = expert_width
        self.pair = backend.target.baseline or backend.target.default()  # for the op that a run does not name
        self._gemm: tuple[Tensor, Tensor] | None = None
        self._arrivals: dict[int, tuple[Route, Tensor]] = {}  # by num_sms, with the token in each received row

        self._topk_idx = torch.from_numpy(routing).to(device)
        self._own_ids = self._rank * len(routing) + torch.arange(len(routing), device=device)
        self._copies = torch.from_numpy(destinations(routing, self._work.local_experts)).to(device, self._dtype)
        self._everyone = self._gather(self._topk_idx.int())
        local = self._local_idx(slice(None))
        self._expected_ids = (local >= 0).any(1).nonzero()[:, 0]
        self._expected_counts = local[local >= 0].bincount(minlength=self._work.local_experts).tolist()

    def _gather(self, topk_idx: Tensor) -> Tensor:
        if self._backend.group is None:
            return topk_idx
        parts = [torch.empty_like(topk_idx) for _ in range(self._backend.group.size())]
        dist.all_gather(parts, topk_idx, self._backend.group)
        return torch.cat(parts)

    def _local_idx(self, ids: Tensor | slice) -> Tensor:
        local = self._everyone[ids] - self._rank * self._work.local_experts
        return local.masked_fill_((local < 0) | (local >= self._work.local_experts), -1).long()

    def traffic(self) -> Traffic:
        everyone, nodes = self._everyone.cpu().numpy(), self._backend.target.num_nodes

        def mean_bytes(places: int) -> int:
            rows = int(destinations(everyone, self._work.num_experts // places).sum())
            return rows * 2 * self._work.hidden // self._work.num_ranks

        return Traffic(nvl_bytes=mean_bytes(self._work.num_ranks), rdma_bytes=mean_bytes(nodes) if nodes > 1 else 0)

    def run(
        self, setting: Setting, warmup: int, count: int, overlap: bool = False, tick: Tick = lambda: None
    ) -> Measurement:
        """Time `count` rounds of the two calls that take `setting`, after `warmup` untimed rounds.

        For dispatch those are the fresh and the cached call; for combine, the plain call and the one with weights.
        Every call has a payload of its own and is checked. A combine follows the last dispatch at its `num_sms`.
        With `overlap`, the model's expert GEMMs run beside each call, and the time is that of both.
        """
        wrong = self._prepare(setting, tick)
        measured = self._rounds(setting, warmup, count, overlap, tick)
        while self._clock.lengthen_if_late():
            wrong, measured = wrong or measured.wrong, self._rounds(setting, 0, count, overlap, tick)
        return measured._replace(wrong=wrong or measured.wrong)

    def _prepare(self, setting: Setting, tick: Tick) -> str | None:
        return None

    def _rounds(self, setting: Setting, warmup: int, count: int, overlap: bool, tick: Tick) -> Measurement:
        recombine = functools.partial(self._combine, with_weights=True)
        both = (self._dispatch, self._redispatch) if setting.op == "dispatch" else (self._combine, recombine)
        calls = both[: 1 if self._work.mode == "inference" else 2]
        made: list[list[_Call]] = [[], []]
        for turn in range(warmup + count):
            for index, call in enumerate(calls):
                self._payloads.renew()
                # A backward pass has twice the GEMMs of a forward pass.
                made[index].append(call(setting, (index + 1) * overlap))
                tick()
            if turn < warmup:
                self._clock.forgive()
        self._backend.settle()
        wrong = _first_fault(made[0] + made[1])
        forward, backward = ([call.reading() for call in kind[warmup:]] for kind in made)
        return Measurement(forward, backward, wrong)

    def _time(self, start: Callable[[bool], Pending[T]], gemm_passes: int, fresh: bool = False) -> tuple[T, Reading]:
        """A `fresh` dispatch makes the host wait for the counts."""
        if not gemm_passes:
            return self._clock.time(lambda: start(False).wait(), host_waits=fresh)
        rows, weight = self._gemm_operands()

        def both() -> T:
            pending = start(True)
            for _ in range(3 * gemm_passes):  # a gated expert has three matrices
                torch.mm(rows, weight)
            return pending.wait()

        return self._clock.time(both, host_waits=fresh)

    def _gemm_operands(self) -> tuple[Tensor, Tensor]:
        if self._gemm is None:
            # Half of a rank's expert rows, as dispatch and combine each hide behind half of the layer.
            shape = max(self._topk_idx.numel() // 2, 1), self._expert_width or self._work.hidden
            rows, weight = (self._payloads.rows(torch.arange(size, device=self._backend.device)) for size in shape)
            self._gemm = rows, weight.T
        return self._gemm

    def _sent(self) -> Payload:
        return (self._payloads.fp8_rows if self._work.fp8 else self._payloads.rows)(self._own_ids)

    def _dispatch(self, setting: Setting, gemm_passes: int) -> _Call:
        payloads, expected = self._payloads, self._expected_ids
        x, weights = self._sent(), payloads.weights(self._own_ids, self._topk_idx)
        send = functools.partial(self._backend.dispatch, x, self._topk_idx, weights, setting)
        got, reading = self._time(send, gemm_passes, fresh=True)
        ids = payloads.ids_of(got.topk_weights)
        ordered = ids.sort().values  # not every transport keeps their order
        ids = ids.clamp(0, len(self._everyone) - 1)  # wrong ids must not take the context with them
        self._arrivals[setting.num_sms] = got.route, ids
        local = self._local_idx(ids)
        faults = {
            "the set of tokens that dispatch delivered": differs(ordered, expected),
            "dispatch's rows": payloads.differs(got.x, ids),
            "dispatch's expert ids": differs(got.topk_idx, local),
            "dispatch's weights": differs(got.topk_weights, payloads.weights(ids, local)),
            "dispatch's counts": got.route.counts != self._expected_counts,
        }
        return _Call(reading, faults)

    def _redispatch(self, setting: Setting, gemm_passes: int) -> _Call:
        route, ids = self._arrivals[setting.num_sms]
        x = self._payloads.rows(self._own_ids)
        got, reading = self._time(lambda overlap: self._backend.redispatch(x, route, setting, overlap), gemm_passes)
        return _Call(reading, {"the cached dispatch's rows": self._payloads.differs(got, ids)})

    def _combine(self, setting: Setting, gemm_passes: int, with_weights: bool = False) -> _Call:
        payloads, (route, ids) = self._payloads, self._arrivals[setting.num_sms]
        x = payloads.rows(ids)
        weights = payloads.weights(ids, self._local_idx(ids)) if with_weights else None
        combine = functools.partial(self._backend.combine, x, route, setting, weights)
        (got, got_weights), reading = self._time(combine, gemm_passes)
        faults = {"combine's sums": payloads.differs(got, self._own_ids, self._copies)}
        if with_weights:
            faults["combine's weights"] = differs(got_weights, payloads.weights(self._own_ids, self._topk_idx))
        return _Call(reading, faults)


class PermutingProbe(Probe):
    """Times the permuting calls, whose inputs are all made before the clock starts."""

    _backend: PermutingBackend

    def __init__(
        self, backend: PermutingBackend, routing: np.ndarray, expert_width: int = 0, timed: bool = True
    ) -> None:
        shape = round_up(len(routing), backend.token_step), routing.shape[1]
        super().__init__(backend, np.resize(routing, shape), expert_width, timed)
        self._map = _chosen(self._topk_idx, self._work.num_experts)
        self._copies = self._map.sum(1).to(self._dtype)
        by_expert = _chosen(self._local_idx(slice(None)), self._work.local_experts).T
        counts, (experts, self._expected_ids) = by_expert.sum(1), by_expert.nonzero().T
        padding = -counts % backend.target.calls.get("pad_multiple", 1)
        self._expected_counts = (counts + padding).tolist()
        self._places = torch.arange(len(experts), device=backend.device) + (padding.cumsum(0) - padding)[experts]
        # By permuted row. One that is padding has the first token's content, which no call may pass on.
        self._row_ids = experts.new_zeros(sum(self._expected_counts)).index_copy_(0, self._places, self._expected_ids)
        self._handle: Any = None

    def _prepare(self, setting: Setting, tick: Tick) -> str | None:
        """Start with an untimed dispatch: it fixes combine's setting, and a new chunk makes it allocate.

        The other op keeps its last setting, which is compiled and allocated for.
        """
        self.pair = self.pair._replace(**{setting.op: setting})
        if self._backend.target.transport.ties_ops(self._backend.target):
            self.pair = Pair(*(one._replace(swept=setting.swept) for one in self.pair))
        self._backend.expect(*self.pair)
        self._payloads.renew()
        first = self._dispatch(self.pair.dispatch, 0)
        self._clock.forgive()
        tick()
        return _first_fault([first])

    def _dense_probs(self) -> Tensor:
        return self._payloads.weights(self._own_ids, self._map.int() - 1)

    def _row_probs(self, ids: Tensor) -> Tensor:
        return self._payloads.weights(ids, ids[:, None])[:, 0]

    def _unpadded(self, got: Any) -> Any:
        if isinstance(got, tuple):
            return tuple(map(self._unpadded, got))
        return got[self._places] if len(self._places) < len(got) == len(self._row_ids) else got

    def _send(self, handle: Any, gemm_passes: int) -> tuple[Permuted, Reading]:
        x, weights = self._sent(), self._payloads.weights(self._own_ids, self._topk_idx)  # a handle fixes the dtype
        routing = Routing(self._topk_idx, weights, self._map, self._dense_probs(), len(self._row_ids))
        send = functools.partial(self._backend.dispatch_permuted, x, routing, handle)
        return self._time(send, gemm_passes, fresh=not handle)

    def _dispatch(self, setting: Setting, gemm_passes: int) -> _Call:
        got, reading = self._send(None, gemm_passes)
        self._handle = got.handle
        faults = {
            "dispatch's rows": self._payloads.differs(self._unpadded(got.x), self._expected_ids),
            "dispatch's weights": differs(self._unpadded(got.probs), self._row_probs(self._expected_ids)),
            "dispatch's counts": got.counts.tolist() != self._expected_counts,
        }
        return _Call(reading, faults)

    def _redispatch(self, setting: Setting, gemm_passes: int) -> _Call:
        got, reading = self._send(self._handle, gemm_passes)
        wrong = self._payloads.differs(self._unpadded(got.x), self._expected_ids)
        return _Call(reading, {"the cached dispatch's rows": wrong})

    def _combine(self, setting: Setting, gemm_passes: int, with_weights: bool = False) -> _Call:
        x, probs = self._payloads.rows(self._row_ids), self._row_probs(self._row_ids) if with_weights else None
        combine = functools.partial(self._backend.combine_permuted, x, probs, self._handle)
        (got, got_probs), reading = self._time(combine, gemm_passes)
        faults = {"combine's sums": self._payloads.differs(got, self._own_ids, self._copies)}
        if with_weights:
            faults["combine's weights"] = differs(got_probs, self._dense_probs())
        return _Call(reading, faults)


def probe_for(backend: Backend, routing: np.ndarray, expert_width: int = 0, timed: bool = True) -> Probe:
    """Build the probe of the calls that frameworks make on this back end."""
    kind: Callable[..., Probe] = PermutingProbe if isinstance(backend, PermutingBackend) else Probe
    return kind(backend, routing, expert_width, timed)


def _chosen(topk_idx: Tensor, num_experts: int) -> Tensor:
    """Return [tokens, experts]: whether a token chose an expert."""
    none = torch.zeros(len(topk_idx), num_experts + 1, dtype=torch.bool, device=topk_idx.device)
    return none.scatter_(1, topk_idx.long() + 1, True)[:, 1:].contiguous()


def _first_fault(calls: list[_Call]) -> str | None:
    return next((name for call in calls for name, fault in call.faults.items() if bool(fault)), None)
