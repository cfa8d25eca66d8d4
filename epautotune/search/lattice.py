"""The geometry of one op's candidates: which are near each other, in a grid that may have gaps."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import cycle, zip_longest
from typing import TypeVar

from epautotune.space.settings import Setting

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
