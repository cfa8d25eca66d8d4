"""The knobs of one call by name, and the buffer that they take."""

from typing import Literal, NamedTuple

INT_MAX = 2**31 - 1
Op = Literal["dispatch", "combine"]
OPS: tuple[Op, Op] = ("dispatch", "combine")
ALWAYS_IN_CACHE_KEY = {"nvl_buffer": 0, "rdma_buffer": 0}  # stored entries have these, whatever their back end
Values = tuple[tuple[str, int], ...]


class Setting(NamedTuple):
    """One op's knobs, each of which is also an attribute. `Transport.setting` builds one that a back end takes."""

    op: Op
    num_sms: int
    swept: Values = ()  # the other knobs that a search may change
    pinned: Values = ()

    @classmethod
    def of(cls, op: Op, num_sms: int, **swept: int) -> "Setting":
        return cls(op, num_sms, tuple(swept.items()))

    @property
    def axes(self) -> dict[str, int]:
        return dict((("num_sms", self.num_sms), *self.swept))

    @property
    def knobs(self) -> dict[str, int]:
        return self.axes | dict(self.pinned)

    def replace(self, **changes: int) -> "Setting":
        if unknown := changes.keys() - self.knobs.keys():
            raise TypeError(f"{self} has no {min(unknown)}")
        parts = (tuple((name, changes.get(name, value)) for name, value in part) for part in (self.swept, self.pinned))
        return Setting(self.op, changes.get("num_sms", self.num_sms), *parts)

    def __getattr__(self, name: str) -> int:
        for knob, value in self.swept + self.pinned:
            if knob == name:
                return value
        raise AttributeError(f"{self} has no {name}")

    def __str__(self) -> str:
        return " ".join([self.op, *(f"{name}={value}" for name, value in self.axes.items() if value)])


class Pair(NamedTuple):
    """What a layer uses in its four calls."""

    dispatch: Setting
    combine: Setting

    @property
    def num_sms(self) -> int:
        """The most SMs that a call takes. Most transports give both ops the same."""
        return max(self.dispatch.num_sms, self.combine.num_sms)

    @property
    def sms_text(self) -> str:
        if self.dispatch.num_sms == self.combine.num_sms:
            return f"{self.num_sms} SMs"
        return f"{self.dispatch.num_sms} SMs for dispatch and {self.combine.num_sms} for combine"

    def at(self, num_sms: int) -> "Pair":
        return Pair(*(setting.replace(num_sms=num_sms) for setting in self))

    def __str__(self) -> str:
        return f"{self.dispatch}, {self.combine}"


class BufferSize(NamedTuple):
    """A transport with one allocation counts it as `nvl_bytes`. `num_qps` is 0 where its own count will do."""

    nvl_bytes: int = 0
    rdma_bytes: int = 0
    num_qps: int = 0

    @property
    def total_bytes(self) -> int:
        return self.nvl_bytes + self.rdma_bytes

    def covering(self, other: "BufferSize") -> "BufferSize":
        return BufferSize(*map(max, self, other))


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
