"""Reads CSVs of whole steps: a curve of step time against SMs, and a trace of one job's step times."""

import os
from itertools import pairwise

from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.sweeps.sweep import Columns, read_rows

_CURVE = Columns(("num_sms",), ("time_us",), "A curve has the time of a whole step at each SM count.")
_TRACE = Columns(("step",), ("step_s",), "A trace has each step's number and its time in seconds.")


def read_curve(path: str | os.PathLike[str]) -> dict[int, float]:
    """Return a step's time in microseconds by SM count, in rising order of SMs."""
    curve: dict[int, float] = {}
    for line, num_sms, time_us in _pairs(path, _CURVE):
        if curve.setdefault(num_sms, time_us) != time_us:
            raise InputError(f"{path}: line {line} has another time for {num_sms} SMs. Keep one row for each count.")
    return dict(sorted(curve.items()))


def read_trace(path: str | os.PathLike[str]) -> list[float]:
    """Return the step times in seconds, in the file's order."""
    rows = _pairs(path, _TRACE)
    if line := next((line for (_, last, _), (line, step, _) in pairwise(rows) if step <= last), None):
        logger.warning("%s: step does not rise on line %d. The rows are replayed in the file's order.", path, line)
    return [time_s for _, _, time_s in rows]


def _pairs(path: str | os.PathLike[str], columns: Columns) -> list[tuple[int, int, float]]:
    """Return each timed row's line number, count and time."""
    (count,), (time,) = columns.counts, columns.figures
    rows = read_rows(path, columns)
    timed = {line: row for line, row in rows.items() if time in row}
    if not timed:
        raise InputError(f"{path}: no row has a {time}. Add rows below the header.")
    if line := next((line for line, row in timed.items() if count not in row), None):
        raise InputError(f"{path}: line {line}: {count} is blank, but is needed. Fill it in or remove the row.")
    if untimed := [line for line in rows if line not in timed]:
        logger.warning("%s: left out %d rows with no %s, the first on line %d.", path, len(untimed), time, untimed[0])
    return [(line, int(row[count]), row[time]) for line, row in timed.items()]
