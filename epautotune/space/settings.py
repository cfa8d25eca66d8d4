"""The knobs of one call."""

from typing import Literal, NamedTuple

Op = Literal["dispatch", "combine"]
OPS: tuple[Op, Op] = ("dispatch", "combine")


class Setting(NamedTuple):
    """A knob that the back end lacks is 0."""

    op: Op
    num_sms: int
    nvl_chunk: int = 0
    nvl_buffer: int = 0
    rdma_chunk: int = 0
    rdma_buffer: int = 0
    num_qps: int = 0

    def __str__(self) -> str:
        knobs = [f"{name}={getattr(self, name)}" for name in AXES if getattr(self, name)]
        return " ".join([self.op, *knobs])


AXES = ("num_sms", "nvl_chunk", "rdma_chunk", "num_qps")  # the knobs that are swept


class Pair(NamedTuple):
    """What a layer uses. A handle ties its four calls to one `num_sms`."""

    dispatch: Setting
    combine: Setting

    @property
    def num_sms(self) -> int:
        return self.dispatch.num_sms

    def __str__(self) -> str:
        return f"{self.dispatch}, {self.combine}"
