"""What the lead asks of the workers, what they answer, and where they meet."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from epautotune.results.format import Traffic
from epautotune.space.settings import BufferSize, Setting


@dataclass(frozen=True, kw_only=True)
class Request:
    patience_s: float = 0  # between signs of life
    limit_s: float | None = None  # in all


@dataclass(frozen=True)
class Start(Request):
    generation: int


@dataclass(frozen=True)
class Open(Request):
    size: BufferSize


@dataclass(frozen=True)
class Measure(Request):
    setting: Setting
    warmup: int
    count: int
    overlap: bool


@dataclass(frozen=True)
class Close(Request):
    """Free the buffer."""


@dataclass(frozen=True)
class Kill(Request):
    """End the child."""


@dataclass(frozen=True)
class Reply:
    """The request is done."""


@dataclass(frozen=True)
class Started(Reply):
    free_bytes: int | None  # for the buffer
    facts: dict[str, int]


@dataclass(frozen=True)
class Opened(Reply):
    num_nodes: int
    facts: dict[str, int]
    traffic: Traffic | None  # from a group's first rank


@dataclass(frozen=True)
class Measured(Reply):
    times_us: list[list[float]]  # by call, then by round


# The first five are a trial's status. The others are no candidate's fault.
Kind = Literal["wrong", "hang", "trap", "killed", "error", "input", "busy", "oom", "late", "stopped", "bug"]


@dataclass(frozen=True)
class Failure(Reply):
    kind: Kind
    cause: str
    output: str = ""  # the traceback, and the child's last output
    place: int | None = None  # in the order in which ranks reported theirs
    passed_elsewhere: bool = False  # another expert-parallel group carried out the same request

    def __str__(self) -> str:
        return f"{self.cause}. The worker's last output:\n{self.output}\n" if self.output else self.cause


class Rendezvous(NamedTuple):
    host: str
    port: int
    prefix: str  # never used twice, as its keys name dead sockets
