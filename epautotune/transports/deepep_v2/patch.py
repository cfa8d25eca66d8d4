"""The patch for DeepEP 2.x: `ElasticBuffer` (2.1) or `EPBuffer` (2.5)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from epautotune.errors import InputError
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting, round_up
from epautotune.space.target import Options
from epautotune.transports.deepep_v2.spec import HYBRID, MODES, REDUCTION, allocated_qps, fallback_sms
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch, intercepted
from epautotune.transports.protocol import DeepEPBackend

_SHAPE = ("num_max_tokens_per_rank", "hidden", "num_topk", "use_fp8_dispatch")  # these only decide the bytes


class PatchV2(Patch):
    negotiable = ("num_bytes", "num_allocated_qps", "deterministic", *_SHAPE)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._answers: set[int] = set()  # given in the formula's place

    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return installed.v2_class

    def keywords(self, setting: Setting) -> Call:
        return setting.knobs

    def replacements(self) -> Iterator[Any]:
        yield from super().replacements()
        # Frameworks leave the other SMs to their GEMMs, and the formula can divide by zero.
        if not self.policy.watches:
            yield intercepted(self.kind, "get_theoretical_num_sms", self._formula)

    def _formula(self, buffer: Any, call: Call, proceed: Callable[[], int]) -> int:
        if (pair := self.current(buffer, self.info(buffer, 0))) is None:
            return proceed()
        self._answers.add(pair.num_sms)
        return pair.num_sms

    def asked_options(self, call: Call) -> Options:
        return {name: bool(call.get(name, default)) for name, default in MODES.items()}

    def provide(self, buffer: Any, call: Call, num_ranks: int, pairs: Sequence[Pair]) -> None:
        asked, settings = call.get("num_allocated_qps", 0), [setting for pair in pairs for setting in pair]
        if (needed := allocated_qps(settings, asked, self.asked_options(call)[HYBRID])) != asked:
            call.update(num_allocated_qps=needed)

    def adoption_problem(self, own: DeepEPBackend, asked: Call, pairs: Sequence[Pair]) -> str | None:
        if asked["group"] is not own.group:  # the buffer runs on its group's communicator
            return "its group is not the one that setup() was given"
        shape = {name: asked[name] for name in (*_SHAPE, HYBRID, REDUCTION)}
        num_bytes = asked["num_bytes"] or self.kind.get_buffer_size_hint(own.group, **shape)
        if num_bytes > own.buffer.num_bytes:
            return f"it needs {num_bytes} bytes and not {own.buffer.num_bytes}"
        # More will not do either, as DeepEP's choice for a call grows with the allocation.
        qps = allocated_qps([setting for pair in pairs for setting in pair], asked["num_allocated_qps"], asked[HYBRID])
        if qps not in (own.size.num_qps, own.buffer.num_allocated_qps):
            return "it needs another count of queue pairs"
        return None

    def adopted(self, buffer: Any, asked: Call, pairs: Sequence[Pair]) -> None:
        for name in ("num_max_tokens_per_rank", "deterministic"):  # only its Python code reads these
            setattr(buffer, name, asked[name])

    def own_sms(self, buffer: Any, call: Call) -> int:
        return 0 if call.get("num_sms") in self._answers else call.get("num_sms") or 0

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        if buffer.num_allocated_qps < (needed := max(setting.num_qps for setting in pair)):
            raise InputError(
                f"the winners need {needed} queue pairs, and the buffer has {buffer.num_allocated_qps}. "
                "Call epautotune.apply() before the framework builds its buffer."
            )

    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int) -> None:
        # A framework may have kept an earlier answer. With 0, DeepEP asks its formula again.
        if handle_sms or call.get("num_sms") in self._answers:
            call.update(num_sms=handle_sms)

    def dispatch_of(self, buffer: Any, call: Call) -> Dispatch:
        return Dispatch.of(
            call, call["num_experts"], call.get("num_max_tokens_per_rank") or buffer.num_max_tokens_per_rank
        )

    def own_settings(self, op: Op, buffer: Any, call: Call) -> dict[Op, Setting | None]:
        if op == "combine":  # it follows its handle
            return {}
        num_sms = call.get("num_sms") or self.default(buffer, self.dispatch_of(buffer, call)).num_sms
        return dict(zip(OPS, self._pair(num_sms, call.get("num_qps") or 0), strict=True))

    def default(self, buffer: Any, call: Dispatch) -> Pair:
        try:
            return self._pair(buffer.get_theoretical_num_sms(call.num_experts, call.top_k), 0)
        except (ZeroDivisionError, AssertionError):  # maybe on this host alone, whose peers must not be left waiting
            return self._pair(fallback_sms(buffer.prefer_overlap_with_compute), 0)

    def _pair(self, num_sms: int, num_qps: int) -> Pair:
        num_sms = round_up(num_sms, 2) if self.installed.release == "2.5" else num_sms
        return Pair(*(self.transport.setting(op, num_sms=num_sms, num_qps=num_qps) for op in OPS))

    def room(self, buffer: Any) -> BufferSize:
        # Its bytes serve any setting. Up to DeepEP's least allocation, settings ask for no queue pairs.
        return BufferSize(2**63 - 1, 0, buffer.num_allocated_qps)

    def handle_sms(self, handle: Any) -> int:
        return int(handle.num_sms)

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        modes = self.asked_options(vars(buffer))
        return BufferInfo(self.transport, buffer.num_ranks, buffer.num_rdma_ranks, hidden, buffer.rank_idx, modes)


PATCH = PatchV2
