"""Which planted delays and faults apply to a log record."""

import collections
import functools
import json
import os
from pathlib import Path

from ._machine import option

KINDS = {"hang", "trap", "kill", "abort", "raise", "corrupt", "stale", "late_trap", "oom", "busy"}
_matches_so_far = collections.Counter()


@functools.cache
def _read(path):
    plan = {"delays": [], "faults": [], **(json.loads(Path(path).read_text()) if path else {})}
    if unknown := (set(plan) - {"delays", "faults"}) | ({fault["kind"] for fault in plan["faults"]} - KINDS):
        raise ValueError(f"{path}: unknown section or fault kind {sorted(unknown)}")
    return plan


def planted(section):
    return _read(option("SCENARIO"))[section]


def _accepts(wanted, value):
    if isinstance(wanted, dict):
        return value is not None and wanted.get("min", value) <= value <= wanted.get("max", value)
    return value in wanted if isinstance(wanted, list) else value == wanted


def _applies(entry, record):
    return all(key in record and _accepts(wanted, record[key]) for key, wanted in entry.get("when", {}).items())


def _claim(path):
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def delay_s(record, key):
    return sum(delay.get(key, 0) for delay in planted("delays") if _applies(delay, record)) / 1000


def faults_for(record):
    for number, fault in enumerate(planted("faults")):
        if _applies(fault, record):
            counter = os.getpid(), option("SCENARIO"), number
            _matches_so_far[counter] += 1
            if _matches_so_far[counter] > fault.get("after", 0) and ("once" not in fault or _claim(fault["once"])):
                yield fault["kind"]
