"""What a search is given, how its candidates lie to each other, and what it returns."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, zip_longest
from typing import TYPE_CHECKING, Protocol, TypeVar

from epautotune.space.settings import OPS, Op, Setting

if TYPE_CHECKING:
    from epautotune.config.schema import DeepEP
    from epautotune.search.candidates import Space
    from epautotune.space.target import Target


class OutOfTime(Exception):
    """Raised by a timer whose budget is spent. The search then answers with what it has."""


class Timer(Protocol):
    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        """Return `count` times in microseconds, after `warmup` untimed calls. A setting's first call is never timed.

        An empty list means that the setting must not be picked, even if it gave samples earlier.
        """


@dataclass(frozen=True)
class Problem:
    candidates: Mapping[Op, Sequence[Setting]]  # one op or both; sorted; the grid may have gaps
    default: Mapping[Op, Setting]  # among the candidates; empty where there is none
    max_sms: int | None = None
    sm_tolerance: float = 0.0
    warmup: int = 5  # the most that one request may ask for
    repeat: int = 10
    costly: bool = False  # each new candidate costs a compile, so try few
    shares_sms: bool = True  # otherwise each op gets an SM count of its own
    dear_counts: bool = False  # a new SM count costs more compiles than another new setting
    listed: bool = False  # the user chose the SM counts, so even a costly search tries each
    objective: str = "transfer"  # the search ignores it, but the others time their finalists afterwards

    @classmethod
    def of(cls, space: "Space", target: "Target", deepep: "DeepEP") -> "Problem":
        search, transport = deepep.search, target.transport
        return cls(
            space.candidates,
            dict(zip(OPS, space.baseline, strict=True)),
            space.max_sms,
            search.sm_tolerance,
            deepep.autotune_warmup,
            deepep.autotune_repeat,
            costly=transport.compiles and search.strategy != "grid",
            shares_sms=transport.shares_sms,
            dear_counts=any(transport.kernels(target, op).per_count for op in OPS),
            listed=bool(search.num_sms),
            objective=search.objective,
        )

    @property
    def tolerance(self) -> float:
        """What fewer SMs may cost against the best time measured. A costly search may have missed a better one."""
        return self.sm_tolerance * 2 / 3 if self.costly else self.sm_tolerance

    def finalist_trials(self, op: Op) -> tuple[int, int]:
        """Return how many settings of `op`, and how many SM counts, the finalists may add to a costly search."""
        if self.objective != "step":
            return (1, 1) if self.objective == "overlap" else (0, 0)  # one below the default's SMs
        counts = 1 + (not self.allows(self.candidates[op][-1].num_sms))  # and one above the cap
        # Home has other knobs than the default, and ops with their own counts may lack them at more SMs.
        knobs = len({setting.swept for setting in self.candidates[op]}) > 1
        return counts + knobs * (1 if self.shares_sms else 2), counts

    def allows(self, num_sms: int) -> bool:
        return self.max_sms is None or num_sms <= self.max_sms

    def among(self, settings: Collection[Setting]) -> "Problem":
        """Return the same problem with these candidates alone."""
        by_op = {op: sorted(setting for setting in settings if setting.op == op) for op in OPS}
        return replace(self, candidates={op: some for op, some in by_op.items() if some})

    def parts(self) -> list["Problem"]:
        """Split it into the problems that each choose one SM count."""
        if self.shares_sms:
            return [self]
        return [
            replace(self, candidates={op: settings}, default={op: self.default[op]} if op in self.default else {})
            for op, settings in self.candidates.items()
        ]


@dataclass(frozen=True)
class CurvePoint:
    """The best settings found at one SM count, and their summed time. An op with its own count may use fewer."""

    num_sms: int
    settings: Mapping[Op, Setting]
    time_us: float


@dataclass(frozen=True)
class Outcome:
    pick: CurvePoint | None  # None when no SM count within `max_sms` has a usable setting for every op
    curve: Sequence[CurvePoint]  # by SM count, also above `max_sms`
    times_us: Mapping[Setting, float]  # the estimate for every usable setting that was timed
    finished: bool  # False when time ran out


T = TypeVar("T")


def spread(items: Sequence[T]) -> list[T]:
    """Order from coarse to fine, last item first, so any prefix covers the range and a burst spares neighbours."""
    backwards = items[::-1]
    return [backwards[i] for i in sorted(range(len(items)), key=lambda i: -(i & -i) if i else -len(items))]


def sm_order(counts: set[int], allows: Callable[[int], bool]) -> list[int]:
    """Order SM counts from coarse to fine under the cap, then those above it."""
    return spread(sorted(filter(allows, counts))) + sorted(num_sms for num_sms in counts if not allows(num_sms))


def in_turns(lines: Iterable[Sequence[Setting]]) -> list[Setting]:
    """Order each op's line from coarse to fine, with the ops taking turns."""
    return [setting for turn in zip_longest(*map(spread, lines)) for setting in turn if setting]


class Lattice:
    def __init__(self, candidates: Sequence[Setting]) -> None:
        self.size = len(candidates)
        self.at: dict[int, list[Setting]] = {}  # by SM count
        for setting in candidates:
            self.at.setdefault(setting.num_sms, []).append(setting)
        # Times follow ratios of sizes, so places are logarithms. 0 means unchunked or automatic: beyond the largest.
        self._places: dict[str, dict[int, float]] = {}
        knobs = [name for name, _ in reversed(candidates[0].swept)] if candidates else []  # the most telling first
        for axis in ("num_sms", *knobs):
            values = {getattr(setting, axis) for setting in candidates}
            if len(values) > 1:
                self._places[axis] = {value: math.log(value or 2 * max(values)) for value in values}
        self.knobs = [axis for axis in knobs if axis in self._places]

    def place(self, setting: Setting) -> tuple[float, ...]:
        return tuple(places[getattr(setting, axis)] for axis, places in self._places.items())

    def middle(self, num_sms: int) -> Setting:
        """Return a start for a search that has no default."""
        settings = self.at[num_sms]
        for axis in self.knobs:
            values = sorted({getattr(setting, axis) for setting in settings})
            settings = [setting for setting in settings if getattr(setting, axis) == values[(len(values) - 1) // 2]]
        return settings[0]

    def nearest(self, origin: Setting, num_sms: int, failed: Container[Setting]) -> Setting | None:
        """Return the candidate at `num_sms` whose other knobs are most like those of `origin`."""
        usable = (setting for setting in self.at[num_sms] if setting not in failed)
        return min(usable, key=lambda setting: self._distance(origin, setting), default=None)

    def line(self, origins: Sequence[Setting], axis: str, failed: Container[Setting]) -> list[Setting]:
        """List the candidate at each value of `axis` nearest to each of `origins` in turn. It bends around gaps."""
        groups: dict[float, list[Setting]] = {}
        for setting in self.at[origins[0].num_sms]:
            if setting not in failed:
                groups.setdefault(self._places[axis][getattr(setting, axis)], []).append(setting)
        return [
            origins[0] if origins[0] in groups[place] else min(groups[place], key=partial(self._distance, origin))
            for place, origin in zip(sorted(groups), cycle(origins))
        ]

    def _distance(self, a: Setting, b: Setting) -> float:
        return sum(abs(self._places[k][getattr(a, k)] - self._places[k][getattr(b, k)]) for k in self.knobs)
