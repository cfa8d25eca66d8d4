"""A Gaussian process over one op's close contenders, so that a setting's neighbours count as evidence about it.

Contenders differ by about the noise, whatever its size, so every variance here is in units of one sample's variance.
Each change of a reading is a rank-one update of one inverse matrix, which is quick enough without numpy.
"""

import math
from collections.abc import Mapping
from operator import mul

from epautotune.search.lattice import Lattice
from epautotune.search.samples import Reading
from epautotune.space.settings import Setting

_LEVEL = 25.0  # the contenders' common level is unknown
_AXIS = 3.0  # each axis has an effect of its own,
_JOINT = 0.05  # the axes interact a little,
_OWN = 0.02  # and each setting has its quirk
_REACH = 3.0  # in log size: how far along an axis effects stay alike
_SURPRISE = 4.0  # a squared error of this many variances marks a peak or a dip that the neighbours know nothing of


class Surface:
    def __init__(self, lattice: Lattice) -> None:
        self._lattice = lattice
        self._rows: dict[Setting, int] = {}
        self._places: list[tuple[float, ...]] = []
        self._errors: list[float] = []  # the variance of each reading
        self._quirks: list[float] = []  # the variance granted to each surprising setting
        self._inverse: list[list[float]] = []  # of the readings' covariance

    def fit(self, readings: Mapping[Setting, Reading], noise: float) -> dict[Setting, float]:
        """Model exactly these readings, and return their smoothed log times."""
        for setting in [setting for setting in self._rows if setting not in readings]:
            self._remove(setting)
        for setting, reading in readings.items():
            if setting not in self._rows:
                self._add(setting, 1 / reading.samples)
            elif change := 1 / reading.samples - self._errors[row := self._rows[setting]]:
                self._errors[row] = 1 / reading.samples
                self._widen(row, change)
        level = min((reading.log_time for reading in readings.values()), default=0.0)
        values = [(readings[setting].log_time - level) / noise for setting in self._rows]
        self._admit_surprises(values)
        return {
            setting: readings[setting].log_time - noise * self._errors[row] * _dot(self._inverse[row], values)
            for setting, row in self._rows.items()
        }

    def covariance(self, a: Setting, b: Setting) -> float:
        """Of the smoothed log times of two modelled settings."""
        i, j = self._rows[a], self._rows[b]
        return self._errors[i] * ((i == j) - self._inverse[i][j] * self._errors[j])

    def _admit_surprises(self, values: list[float]) -> None:
        for row, quirk in enumerate(self._quirks):
            precision = self._inverse[row][row]
            miss = _dot(self._inverse[row], values) / precision  # against what the others predict
            wanted = max(0.0, miss**2 - _SURPRISE * (1 / precision - quirk))
            if abs(wanted - quirk) > 0.3 * quirk + _OWN:
                self._quirks[row] = wanted
                self._widen(row, wanted - quirk)

    def _add(self, setting: Setting, error: float) -> None:
        place = self._lattice.place(setting)
        shared = [_kernel(place, other) for other in self._places]
        weights = [_dot(row, shared) for row in self._inverse]
        unexplained = _kernel(place, place) + _OWN + error - _dot(shared, weights)
        self._inverse = [[*row, 0.0] for row in self._inverse] + [[0.0] * (len(shared) + 1)]
        self._update([*weights, -1.0], 1 / unexplained)
        self._rows[setting] = len(shared)
        self._places.append(place)
        self._errors.append(error)
        self._quirks.append(0.0)

    def _remove(self, setting: Setting) -> None:
        gone = self._rows.pop(setting)
        self._update(self._inverse[gone], -1 / self._inverse[gone][gone])
        for row in self._inverse:
            del row[gone]
        del self._inverse[gone], self._places[gone], self._errors[gone], self._quirks[gone]
        self._rows = {setting: row for row, setting in enumerate(self._rows)}

    def _widen(self, row: int, variance: float) -> None:
        """Add to one diagonal entry of the covariance (Sherman-Morrison)."""
        self._update(self._inverse[row], -variance / (1 + variance * self._inverse[row][row]))

    def _update(self, vector: list[float], scale: float) -> None:
        factors = [scale * entry for entry in vector]
        self._inverse = [
            [entry + factor * other for entry, other in zip(row, vector, strict=True)]
            for row, factor in zip(self._inverse, factors, strict=True)
        ]


def _kernel(a: tuple[float, ...], b: tuple[float, ...]) -> float:
    alike = [math.exp(-abs(x - y) / _REACH) for x, y in zip(a, b, strict=True)]
    return _LEVEL + _AXIS * sum(alike) + _JOINT * math.prod(alike) ** _REACH


def _dot(a: list[float], b: list[float]) -> float:
    return sum(map(mul, a, b))
