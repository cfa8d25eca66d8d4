"""Joint SM x chunk landscapes, composed from a chunk sweep and an SM curve that were measured apart.

The curve is interpolated, and held level beyond its ends. In two thirds of the landscapes the best chunk moves, as
`num_sms` to the power 0.7 or -0.7.
"""

import bisect
import math
from collections.abc import Iterator, Mapping
from itertools import cycle

from epautotune.space.settings import Setting

Times = Mapping[Setting, float]
LEAST_POINTS, LEAST_SM_COUNTS = 500, 8
DRIFTS = {"fixed": 0.0, "rising": 0.7, "falling": -0.7}  # the best chunk goes as num_sms to this power


def composed(chunk_sweeps: Mapping[str, Times], sm_curves: Mapping[str, Times]) -> Iterator[tuple[str, Times]]:
    """Yield each chunk sweep with each drift. The SM curves take turns."""
    curves = cycle(sm_curves.items())
    for name, chunks in chunk_sweeps.items():
        for label, drift in DRIFTS.items():
            curve_name, curve = next(curves)
            yield f"{name} x {curve_name}, {label}", compose(chunks, curve, drift)


def compose(chunks: Times, curve: Times, drift: float) -> Times:
    """Multiply the SM curve by the chunk sweep, read at a chunk that shifts with the SM count.

    Both are interpolated between their measurements, and held level beyond them.
    """
    by_sms = {setting.num_sms: time_us for setting, time_us in curve.items()}
    count = max(LEAST_SM_COUNTS, math.ceil(LEAST_POINTS / len(chunks)))
    step = 2 * max(1, round((max(by_sms) - min(by_sms)) / (count - 1) / 2))
    axis = "rdma_chunk" if any(setting.axes.get("rdma_chunk") for setting in chunks) else "nvl_chunk"
    lines: dict[Setting, dict[int, float]] = {}
    for setting, time_us in chunks.items():
        lines.setdefault(setting.replace(**{axis: 0}), {})[getattr(setting, axis)] = time_us
    times_us = {}
    for num_sms in range(min(by_sms), min(by_sms) + count * step, step):
        for setting in chunks:
            chunk = getattr(setting, axis) * (setting.num_sms / num_sms) ** drift
            scale = _interpolate(by_sms, num_sms) / _interpolate(by_sms, setting.num_sms)
            times_us[setting.replace(num_sms=num_sms)] = scale * _interpolate(
                lines[setting.replace(**{axis: 0})], chunk
            )
    return times_us


def _interpolate(times_us: Mapping[int, float], at: float) -> float:
    """Interpolate along straight lines on a log-log plot."""
    sizes = sorted(times_us)
    right = bisect.bisect_left(sizes, at)
    if right in (0, len(sizes)):
        return times_us[sizes[min(right, len(sizes) - 1)]]
    low, high = sizes[right - 1 : right + 1]
    return times_us[low] * (times_us[high] / times_us[low]) ** (math.log(at / low) / math.log(high / low))
