"""Plain all-to-all's knobs. They borrow DeepEP V1's names, so that one [deepep.search] table serves both."""

from epautotune.space.settings import OPS, Op, Pair
from epautotune.space.target import NUM_SMS, Axes, Knob, Table, Target, Transport


class AllToAllTransport(Transport):
    name, title, plain = "torch", "the torch back end", True
    knobs = (
        NUM_SMS,
        Knob("nvl_chunk", "chunk", zero="whole"),
        *(Knob(name, zero="unused") for name in ("nvl_buffer", "rdma_chunk", "rdma_buffer")),
    )

    def default(self, target: Target, deepep: Table | None = None) -> Pair:
        return Pair(*(self.setting(op, num_sms=2) for op in OPS))

    def built_in_axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        tokens = target.workload.num_tokens
        return {"num_sms": (2, 4, 8), "nvl_chunk": tuple(max(tokens // parts, 1) for parts in (2, 4, 8))}


TRANSPORT = AllToAllTransport()
