"""The knobs of one call by name, the buffer that they take, and how other tools' files state them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from epautotune.errors import InputError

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


class Imported(NamedTuple):
    form: str  # as `export --to` names it
    knobs: dict[Op, dict[str, int]]
    notes: Sequence[str] = ()


class Stated:
    """A file's names and their values, for a transport to pick its own from. Case does not count."""

    def __init__(self, statements: Iterable[tuple[str, Any]]) -> None:
        self._values: dict[str, list[Any]] = {}
        for name, value in statements:
            self._values.setdefault(name.lower(), []).append(value)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._values

    def _get(self, name: str, default: Any = None) -> Any:
        first, *others = self._values.get(name.lower(), [default])
        if any(other != first for other in others):
            raise InputError(f"{name} is set twice, to different values. Keep one of the two")
        return first

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        if name not in self and default is None:
            raise InputError(f"{name} is missing. Add it")
        value = self._get(name, default)
        if type(value) is not int or not least <= value <= INT_MAX:
            raise InputError(f"{name} is {value!r:.40}, not a whole number from {least}. Write the number itself")
        return value

    def table(self, name: str) -> dict[str, Any]:
        if name not in self:
            raise InputError(f"{name} is missing, and both ops need settings. Add it")
        if not isinstance(table := self._get(name), dict):
            raise InputError(f"{name} is {table!r:.40}, not a table of settings. Write them out")
        return table

    def arguments(self, name: str, defaults: Mapping[str, int | None]) -> dict[str, int]:
        """Read a call's whole numbers, in the order of `defaults`. A default of None is required."""
        given = Stated(self.table(name).items())
        absent = [keyword for keyword in defaults if keyword not in given]
        try:
            # Where nothing is left out, an unknown key cannot be a misspelt one.
            if absent and (unknown := [key for key in given._values if key not in defaults and key[:1] not in "_#/"]):
                raise InputError(f"{unknown[0][:60]} is unknown. Remove it, or write one of {', '.join(absent)}")
            return {key: given.count(key, default, least=int(default != 0)) for key, default in defaults.items()}
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
