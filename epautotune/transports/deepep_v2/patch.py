"""The patch for DeepEP 2.x: `ElasticBuffer` (2.1) or `EPBuffer` (2.5)."""

from collections.abc import Sequence
from typing import Any

from epautotune.errors import InputError
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting, round_up
from epautotune.space.target import Options
from epautotune.transports.deepep_v2.spec import HYBRID, MODES, allocated_qps, fallback_sms
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Dispatch, Patch


class PatchV2(Patch):
    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return installed.v2_class

    def keywords(self, setting: Setting) -> Call:
        return setting.knobs

    def provide(self, buffer: Any, call: Call, info: BufferInfo) -> Sequence[Pair]:
        modes, asked = _modes(call), call.get("num_allocated_qps", 0)
        pairs = self.policy.room_for(info._replace(options=modes))
        if (needed := allocated_qps([setting for pair in pairs for setting in pair], asked, modes[HYBRID])) != asked:
            call.update(num_allocated_qps=needed)
        return pairs

    def check_room(self, buffer: Any, hidden: int, pair: Pair) -> None:
        if buffer.num_allocated_qps < (needed := max(setting.num_qps for setting in pair)):
            raise InputError(
                f"the winners need {needed} queue pairs, and the buffer has {buffer.num_allocated_qps}. "
                "Call epautotune.apply() before the framework builds its buffer."
            )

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
        modes = _modes(vars(buffer))
        return BufferInfo(self.transport, buffer.num_ranks, buffer.num_rdma_ranks, hidden, buffer.rank_idx, modes)


def _modes(values: Call) -> Options:
    return {name: bool(values.get(name, default)) for name, default in MODES.items()}


PATCH = PatchV2
