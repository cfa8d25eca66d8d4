"""A Gaussian process over one op's close contenders, so that a setting's neighbours count as evidence about it.

Contenders differ by about the noise, whatever its size, so every variance here is in units of one sample's variance.
"""

from collections.abc import Mapping

import numpy as np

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
        self._quirks: dict[Setting, float] = {}  # the variance granted to each surprising setting, from fit to fit

    def fit(self, readings: Mapping[Setting, Reading], noise: float) -> dict[Setting, float]:
        """Model exactly these readings, and return their smoothed log times."""
        self._rows = {setting: row for row, setting in enumerate(readings)}
        self._quirks = {setting: self._quirks.get(setting, 0.0) for setting in readings}
        if not readings:
            return {}
        log_times, counts = np.array(list(readings.values())).T
        values, errors = (log_times - log_times.min()) / noise, 1 / counts
        places = np.array([self._lattice.place(setting) for setting in readings])
        alike = np.exp(-abs(places[:, None] - places) / _REACH)  # of each pair, along each axis
        kernel = _LEVEL + _AXIS * alike.sum(axis=2) + _JOINT * alike.prod(axis=2) ** _REACH
        inverse = np.linalg.inv(kernel + np.diag(_OWN + errors + list(self._quirks.values())))
        # One at a time, since a peak makes its neighbours look surprising until it is admitted.
        for row, (setting, quirk) in enumerate(self._quirks.items()):
            precision = inverse[row, row]
            miss = inverse[row] @ values / precision  # against what the others predict
            change = max(0.0, miss**2 - _SURPRISE * (1 / precision - quirk)) - quirk
            if abs(change) > 0.3 * quirk + _OWN:
                self._quirks[setting] += change
                inverse -= np.outer(inverse[row], inverse[row]) * change / (1 + change * precision)  # Sherman-Morrison
        self._covariance = np.diag(errors) - inverse * np.outer(errors, errors)
        return dict(zip(readings, (log_times - noise * errors * (inverse @ values)).tolist(), strict=True))

    def covariance(self, a: Setting, b: Setting) -> float:
        """Return the covariance of two smoothed log times of the last fit."""
        return self._covariance.item(self._rows[a], self._rows[b])
