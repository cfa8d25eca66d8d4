"""The patch for DeepEP 2.x: `ElasticBuffer` (2.1) or `EPBuffer` (2.5)."""

from collections.abc import Callable, Iterator
from typing import Any

from epautotune.errors import InputError
from epautotune.space.settings import Op, Pair
from epautotune.transports.deepep_v2.spec import allocated_qps
from epautotune.transports.installed import Installed
from epautotune.transports.patch import Call, Owner, Patch, Site, intercepted


class PatchV2(Patch):
    def __init__(self, installed: Installed, winners: Pair, owner: Owner, tuned_hidden: int | None) -> None:
        assert installed.v2_class is not None
        super().__init__(installed, installed.v2_class, winners, owner)
        self.arguments = {s.op: {"num_sms": s.num_sms, "num_qps": s.num_qps} for s in winners}
        self._num_qps = max(setting.num_qps for setting in winners)

    def replacements(self) -> Iterator[Any]:
        yield from super().replacements()
        # Frameworks leave the other SMs to their GEMMs, and the formula can divide by zero.
        yield intercepted(self.kind, "get_theoretical_num_sms", self._formula)

    def _formula(self, buffer: Any, call: Call, proceed: Callable[[], int]) -> int:
        return self.winners.num_sms if self.fits(buffer, 0) else proceed()

    def provide(self, call: Call) -> None:
        asked = call.get("num_allocated_qps", 0)
        if (needed := allocated_qps(self.winners, asked, bool(call.get("allow_hybrid_mode", True)))) != asked:
            call.set(num_allocated_qps=needed)

    def check_room(self, buffer: Any, hidden: int) -> None:
        if buffer.num_allocated_qps < self._num_qps:
            raise InputError(
                f"the winners need {self._num_qps} queue pairs, and the buffer has {buffer.num_allocated_qps}. "
                "Call epautotune.apply() before the framework builds its buffer."
            )

    def leave(self, op: Op, buffer: Any, call: Call, handle_sms: int | None) -> None:
        if handle_sms:
            call.set(num_sms=handle_sms)

    def handle_sms(self, handle: Any) -> int:
        return int(handle.num_sms)

    def site(self, buffer: Any, hidden: int) -> Site:
        return Site("deepep-v2", buffer.num_ranks, buffer.num_scaleout_ranks, hidden)

    def rank(self, buffer: Any) -> int:
        return int(buffer.rank_idx)


PATCH = PatchV2
