"""Recorded times as CSVs, read as spreadsheets save them: a sweep of one op's settings, and times of whole steps."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple
from unicodedata import normalize

from epautotune.errors import InputError
from epautotune.files import read_text
from epautotune.log import logger
from epautotune.space.settings import Setting

LIMIT_MB, LIMIT_ROWS = 16, 100_000
_KNOBS = ("num_sms", "nvl_chunk", "rdma_chunk")
_FIGURES = ("time_us", "nvl_gbps", "rdma_gbps")  # the most exact first
_BLANKS = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"}
_COMMENT = re.compile(r"#(?!n/a|[\w/]+[!?]$)|```")  # not a spreadsheet's error, such as #DIV/0!
_UNITS = {"time_us": r"\s*(us|\u00b5s|\u03bcs)$", "nvl_gbps": r"\s*gb/s$", "rdma_gbps": r"\s*gb/s$", "step_s": r"\s*s$"}
_NUMBER = {
    mark: re.compile(rf"\+?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group}'\u2019 ]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?")
    for mark, group in (".,", ",.")
}


class Row(NamedTuple):
    """One line of a sweep. None is a blank."""

    num_sms: int
    nvl_chunk: int | None
    rdma_chunk: int | None
    time_us: float | None
    rdma_gbps: float | None
    nvl_gbps: float | None


class Recording(NamedTuple):
    times_us: dict[Setting, float]  # the op is nominal
    timed: bool  # False where only bandwidths are given: the times are then right in proportion only


class Columns(NamedTuple):
    """The columns of one kind of CSV. Its header needs the first count and one of the figures."""

    counts: tuple[str, ...]
    figures: tuple[str, ...]
    remedy: str  # for a file with no such header


_FROM_LOG = f"The columns are {','.join(Row._fields)}; `epautotune import` makes such a file from a log."
_SWEEP = Columns(_KNOBS, _FIGURES, _FROM_LOG)
_CURVE = Columns(("num_sms",), ("time_us",), "A curve has the time of a whole step at each SM count.")
_TRACE = Columns(("step",), ("step_s",), "A trace has each step's number and its time in seconds.")


def format_sweep(rows: Iterable[Row]) -> str:
    lines = [Row._fields, *(["" if value is None else f"{value:.12g}" for value in row] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def read_rows(path: str | os.PathLike[str], columns: Columns) -> dict[int, dict[str, float]]:
    """Return the numbers of each timed row by column name, under its line number. Blank cells are left out."""
    text = read_text(path, LIMIT_MB)
    try:
        cells = dict(_cells(text, columns))
        mark = _decimal_mark(cells, columns)
        rows = {line: {name: _number(line, name, row[name], mark) for name in row} for line, row in cells.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    timed = {line: row for line, row in rows.items() if row.keys() & columns.figures}
    if not timed:
        raise InputError(f"{path}: no row has a {' or '.join(columns.figures)}. Add rows below the header.")
    counts = {name for row in timed.values() for name in columns.counts if name in row}
    needed = {columns.counts[0], *counts, _fullest(timed, columns)}
    for line, row in timed.items():
        if blank := min(needed - row.keys(), default=None):
            raise InputError(f"{path}: line {line}: {blank} is blank, but is needed. Fill it in or remove the row.")
    if untimed := [line for line in rows if line not in timed]:
        logger.warning("%s: left out %d rows with no figure, the first on line %d.", path, len(untimed), untimed[0])
    return timed


def _fullest(rows: dict[int, dict[str, float]], columns: Columns) -> str:
    """Name the figure that must serve every row, as times and bandwidths cannot be compared without the bytes moved."""
    return max(columns.figures, key=lambda name: sum(name in row for row in rows.values()))


def read_sweep(path: str | os.PathLike[str]) -> Recording:
    rows = read_rows(path, _SWEEP)
    figure = _fullest(rows, _SWEEP)
    times_us, first_lines = dict[Setting, float](), dict[Setting, int]()
    for line, row in rows.items():
        setting = Setting.of("dispatch", **{name: int(row.get(name, 0)) for name in _KNOBS})
        time_us = row[figure] if figure == "time_us" else 1e5 / row[figure]
        if times_us.setdefault(setting, time_us) != time_us:
            raise InputError(
                f"{path}: line {line} repeats the setting of line {first_lines[setting]} with another {figure}. "
                "Keep one row for each setting, and one phase in a file."
            )
        first_lines.setdefault(setting, line)
    if figure != "time_us" and any("time_us" in row for row in rows.values()):
        logger.warning("%s: some rows have no time_us, so all are compared by their bandwidth.", path)
    return Recording(times_us, figure == "time_us")


def _cells(text: str, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each data row's line number, and its cells that are not blank by column name."""
    lines = text.split("\n")
    start, delimiter, names = _header(lines, columns)
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True)
    count = 0
    try:
        for row in reader:
            row = [" ".join(normalize("NFKC", cell).lower().split()) for cell in row]
            if not any(row) or _COMMENT.match(row[0]) or [_column(cell, columns) for cell in row] == names:
                continue
            cells = {name: cell for name, cell in zip(names, row, strict=False) if name and cell not in _BLANKS}
            # A row of units may follow the header. Another unit than a column's own is left to be refused.
            if not count and all(_bare(name, cell.strip("[]()")) in _BLANKS for name, cell in cells.items()):
                continue
            line, count = start + reader.line_num, count + 1
            if count > LIMIT_ROWS:
                raise InputError(f"more than the limit of {LIMIT_ROWS:,} rows. Split the file.")
            if any(row[len(names) :]):
                raise InputError(f"line {line} has more cells than the header. Quote numbers that hold a comma.")
            yield line, cells
    except csv.Error as error:
        raise InputError(f"line {start + reader.line_num} is not CSV ({error}). Check its quotes.") from None


def _header(lines: Sequence[str], columns: Columns) -> tuple[int, str, list[str | None]]:
    """Return the header's line number, delimiter and columns. Titles and comments may come before it."""
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t| ":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            names = [_column(cell, columns) for cell in cells]
            if columns.counts[0] in names and any(name in names for name in columns.figures):
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise InputError(f"line {number} has two {twice} columns. Remove one.")
                return number, delimiter, names
    figures = ("one of " if len(columns.figures) > 1 else "") + ", ".join(columns.figures)
    raise InputError(f"no header with {columns.counts[0]} and {figures}. {columns.remedy}")


def _column(cell: str, columns: Columns) -> str | None:
    """Name a column, whatever its case and punctuation: `Time (µs)` is time_us. None for the user's own."""
    letters = re.sub(r"[\W_]", "", re.sub("[\u00b5\u03bc]", "u", cell.lower()).replace("gb/s", "gbps"))
    return next((name for name in columns.counts + columns.figures if name.replace("_", "") == letters), None)


def _bare(name: str, cell: str) -> str:
    return re.sub(_UNITS[name], "", cell) if name in _UNITS else cell


def _decimal_mark(rows: dict[int, dict[str, str]], columns: Columns) -> str:
    """Choose one mark for the file, from the first number that reads only one way. 1,234 and 1.234 read both ways."""
    unclear = None
    for line, row in rows.items():
        for name, cell in row.items():
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(_bare(name, cell))]
            if len(marks) == 1:
                return marks[0]
            if marks and "," in cell:
                unclear = unclear or (line, name, cell)
    for name in columns.figures:
        # 1.250 among 980 and 875 is likelier a German 1250 than 1.25.
        column = [(line, name, row[name]) for line, row in rows.items() if name in row]
        if any(cell.isdecimal() and len(cell) == 3 for _, _, cell in column):
            unclear = unclear or next((entry for entry in column if re.fullmatch(r"\d\.\d{3}", entry[2])), None)
    if unclear:
        raise InputError(
            "line {}: {} {!r} may have a decimal mark or a thousands separator. "
            "Save the numbers with a decimal point and two decimals.".format(*unclear)
        )
    return "."


def _number(line: int, name: str, cell: str, mark: str) -> float:
    bare = _bare(name, cell)
    value = float(re.sub(rf"[^\de+{mark}-]", "", bare).replace(",", ".")) if _NUMBER[mark].fullmatch(bare) else -1.0
    if name not in _UNITS:
        if not (value.is_integer() and (name == "num_sms") <= value < 2**31):
            raise InputError(f"line {line}: {name} {cell[:40]!r} is not a count. Correct it or remove the row.")
    elif not 1e-9 <= value <= 1e15:
        raise InputError(
            f"line {line}: {name} {cell[:40]!r} is not a number above 0 with {mark!r} as its decimal mark. "
            "Correct it or leave it blank."
        )
    return value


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
