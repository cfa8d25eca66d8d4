"""Reading back what `export` writes, and SGLang's JSON. No other script is read, as only running it would tell."""

import re
from collections.abc import Iterable
from typing import Any

from epautotune.space.settings import Stated
from epautotune.transports.registry import TRANSPORTS

FORM_TITLES = {"sglang": "SGLang's settings", "megatron": "Megatron's settings", "python": "Python lines"}
_CALL = re.compile(r"^(\w+) = (?:deep_ep\.Config|dict)\(([^()]*)\)", re.MULTILINE)
_KEYWORD = re.compile(r"\b(\w+)=(\d{1,10}|True|False)\b")
_VARIABLE = re.compile(r'(?:^export |^os\.environ\["|"(?=--))([\w-]+)(?:=| |"\] = ")(\d{1,10})', re.MULTILINE)


def code_lines(text: str) -> list[str]:
    """List a script's lines without comments, blank lines and the blanks at their ends."""
    return [code for line in text.split("\n") if (code := f" {line}".partition(" #")[0].strip())]


def exported_values(lines: list[str]) -> list[tuple[str, Any]]:
    """List the names and values in lines as `export` writes them. The caller must check that they are such lines."""
    text, switches = "\n".join(lines), {"True": True, "False": False}
    calls = [
        (name, {key: switches[value] if value in switches else int(value) for key, value in _KEYWORD.findall(inside)})
        for name, inside in _CALL.findall(text)
    ]
    return [*calls, *((name, int(value)) for name, value in _VARIABLE.findall(text))]


def foreign_document(values: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """Return a result's keys, less its format, or None if no transport finds settings of its own."""
    stated = Stated(values)
    for transport in TRANSPORTS.values():
        if imported := transport.read_exported(stated):
            built_with = stated.table("buffer_arguments") if "buffer_arguments" in stated else {}
            options = {name: built_with[name] for name in transport.options if name in built_with}
            facts = {"backend": transport.name, "imported_from": imported.form, "notes": list(imported.notes)}
            return dict(imported.knobs.items(), **facts, options=options or None)
    return None
