"""What a report says, as plain text, for the terminal and the HTML page to lay out."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_TEXT = 2000
MAX_WARNINGS = 100


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[list[str]]
    caption: str = ""
    text_columns: int = 1  # the columns after these hold figures

    def without_empty_columns(self) -> "Table":
        used = [column for column in range(len(self.header)) if any(row[column] for row in self.rows)]
        rows = [[row[column] for column in used] for row in self.rows]
        text_columns = sum(column < self.text_columns for column in used)
        return Table(self.title, [self.header[column] for column in used], rows, self.caption, text_columns)


@dataclass
class Report:
    title: str
    verdict: str
    warnings: Sequence[str] = ()  # what the reader should act on
    caveats: Sequence[str] = ()  # what the figures do not mean
    tables: Sequence[Table] = ()
    facts: dict[str, str] = field(default_factory=dict)
    paste: dict[str, str] = field(default_factory=dict)  # by where the lines go
    breakdown: str = ""  # where a step's time goes, and what to do next
    shares: dict[str, float] = field(default_factory=dict)  # of a step, for its picture
    cost: str = ""

    def __post_init__(self) -> None:
        """Leave out what is empty, and keep each warning once: a file's notes repeat some that its figures give."""
        self.tables = [table.without_empty_columns() for table in self.tables if table.rows]
        self.facts = {name: text for name, text in self.facts.items() if text}
        self.warnings = list(dict.fromkeys(self.warnings))
        if rest := self.warnings[MAX_WARNINGS:]:
            self.warnings[MAX_WARNINGS:] = [f"The file has {len(rest):,} more."]


def printable(text: str) -> str:
    """Return one line of bounded length, with the characters that could steer a terminal or reorder text spelt out."""
    text = text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def duration(time_us: float | None) -> str:
    if time_us is None:
        return ""
    value, unit = (time_us, "us") if time_us < 1e3 else (time_us / 1e3, "ms") if time_us < 1e6 else (time_us / 1e6, "s")
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def rate(gbs: float | None) -> str:
    if not gbs:
        return ""
    return f"{gbs:.1f}" if gbs >= 10 else f"{gbs:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object]) -> str:
    *first, last = [str(item) for item in items] or [""]
    return f"{', '.join(first)} and {last}" if first else last
