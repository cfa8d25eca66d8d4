"""One line of `doctor`'s output."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str
    remedy: str = ""


def ok(topic: str, text: str) -> Finding:
    return Finding("ok", topic, text)


def warning(topic: str, text: str, remedy: str) -> Finding:
    return Finding("warning", topic, text, remedy)


def error(topic: str, text: str, remedy: str) -> Finding:
    return Finding("error", topic, text, remedy)
