"""The patch for DeepEP 2.x: `ElasticBuffer` (2.1) or `EPBuffer` (2.5)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from epautotune.errors import InputError
from epautotune.space.settings import Op, Pair, Setting
from epautotune.transports.deepep_v2.spec import allocated_qps
from epautotune.transports.installed import Installed
from epautotune.transports.patch import BufferInfo, Call, Patch, intercepted


class PatchV2(Patch):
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
        yield intercepted(self.kind, "get_theoretical_num_sms", self._formula)

    def _formula(self, buffer: Any, call: Call, proceed: Callable[[], int]) -> int:
        if (pair := self.current(buffer, self.info(buffer, 0))) is None:
            return proceed()
        self._answers.add(pair.num_sms)
        return pair.num_sms

    def provide(self, buffer: Any, call: Call, num_ranks: int, pairs: Sequence[Pair]) -> None:
        asked, settings = call.get("num_allocated_qps", 0), [setting for pair in pairs for setting in pair]
        if (needed := allocated_qps(settings, asked, bool(call.get("allow_hybrid_mode", True)))) != asked:
            call.update(num_allocated_qps=needed)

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

    def handle_sms(self, handle: Any) -> int:
        return int(handle.num_sms)

    def info(self, buffer: Any, hidden: int) -> BufferInfo:
        return BufferInfo(self.transport, buffer.num_ranks, buffer.num_scaleout_ranks, hidden, buffer.rank_idx)


PATCH = PatchV2
