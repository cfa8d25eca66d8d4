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
    for line, row in read_rows(path, _CURVE).items():
        if curve.setdefault(num_sms := int(row["num_sms"]), row["time_us"]) != row["time_us"]:
            raise InputError(f"{path}: line {line} has another time for {num_sms} SMs. Keep one row for each count.")
    return dict(sorted(curve.items()))


def read_trace(path: str | os.PathLike[str]) -> list[float]:
    """Return the step times in seconds, in the file's order."""
    rows = read_rows(path, _TRACE)
    if line := next((line for last, line in pairwise(rows) if rows[line]["step"] <= rows[last]["step"]), None):
        logger.warning("%s: step does not rise on line %d. The rows are replayed in the file's order.", path, line)
    return [row["step_s"] for row in rows.values()]
