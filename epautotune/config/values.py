"""Values as people write them, and plain words for the ones that cannot be used."""

import difflib
import json
import os
import re
import reprlib
import types
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

ROUTINGS = ("round-robin", "skewed")  # any other `routing` is the path of a recording

_EXPONENT = re.compile(r"\d+(\.\d*)?[eE][-+]?\d{1,3}")
_LIMITS = {
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than": "below {lt:,.12g}",
    "less_than_equal": "{le:,.12g} or less",
}


class Unusable(Exception):
    """Holds the rest of a sentence that starts with `key = value`, and the remedy."""


def tidy(annotation: Any, value: Any, folder: Path) -> Any:
    """Return `value` in the form that the schema takes. Relative paths count from `folder`."""
    kind = _bare(annotation)
    if isinstance(value, str):
        value = value.strip()
    if get_origin(kind) is tuple:
        items = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
        return [tidy(get_args(kind)[0], item, folder) for item in items]
    if get_origin(kind) is Literal:
        return None if value == "" else _choice(value, get_args(kind))
    if kind in (int, float) and isinstance(value, bool):
        raise Unusable("holds true or false where a number belongs. Write a number")
    if kind is int and isinstance(value, str) and _EXPONENT.fullmatch(value):
        return float(value)
    if kind is Path and isinstance(value, str | os.PathLike):
        return _path(value, folder) if value else None
    return value


def tidy_routing(value: Any, folder: Path) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise Unusable(f"is not text. Use {', '.join(ROUTINGS)} or the path of a recording")
    text = str(value).strip()
    if spelling(text) in map(spelling, ROUTINGS):
        return _choice(text, ROUTINGS)
    path = _path(text, folder)
    if "/" in text or "." in text or os.path.isfile(path):
        return str(path)
    raise Unusable(f"is unknown.{suggestion(text, ROUTINGS)} Use {', '.join(ROUTINGS)} or the path of a recording")


def is_list(annotation: Any) -> bool:
    return get_origin(_bare(annotation)) is tuple


def _bare(annotation: Any) -> Any:
    """Return the type without its limits and its `| None`."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = next(part for part in get_args(annotation) if part is not type(None))
    return annotation


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    names = [str(choice) for choice in choices]
    if not isinstance(value, str | int):
        raise Unusable(f"is not one word. Use one of {', '.join(names)}")
    for choice in choices:
        if spelling(str(choice)) == spelling(show(value) if isinstance(value, int) else value):
            return choice
    raise Unusable(f"is unknown.{suggestion(show(value), names)} Use one of {', '.join(names)}")


def _path(value: str | os.PathLike[str], folder: Path) -> Path:
    if re.search(r"[\x00-\x1f]", str(value)):
        raise Unusable('holds a control character, as a backslash in "double quotes" makes. Write the path with /')
    return folder / os.path.expanduser(value)


def spelling(name: str) -> str:
    """Return one form for names that differ in letter case or width, or in hyphens, spaces and underscores."""
    return unicodedata.normalize("NFKC", name).strip().lower().replace("-", "_").replace(" ", "_")


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(spelling(name[:100]), list(names), 1, cutoff)), None)


def suggestion(name: str, names: Iterable[str]) -> str:
    match = nearest(name, names)
    return f" Did you mean {match}?" if match else ""


def show(value: Any) -> str:
    """Spell a value as a config would, cut to fit a message."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        text = reprlib.repr(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"
    return text if len(text) <= 80 else f"{text[:77]}..."


def explain(error: Mapping[str, Any]) -> str:
    """Word a pydantic error as the rest of a sentence that starts with `key = value`, and the remedy."""
    kind, context = error["type"], error.get("ctx", {})
    verb = f"holds {show(error['input'])}, which is" if isinstance(error["loc"][-1], int) else "is"
    if kind in _LIMITS:
        return f"{verb} out of range. Use a number that is {_LIMITS[kind].format(**context)}"
    if kind == "int_parsing_size":
        return f"{verb} too large. Use a smaller number"
    if kind.startswith("int_"):
        return f"{verb} not a whole number. Write digits alone, as in 4096"
    if kind.startswith("float_") or kind == "finite_number":
        return f"{verb} not a finite number. Write it with no unit and a point for decimals, as in 0.5 or 30"
    if kind.startswith("bool_"):
        return f"{verb} not a switch. Write true or false"
    if kind.startswith(("string_", "path_")):
        return f'{verb} not text. Write it in "quotes"'
    if kind == "too_short":
        return "is empty. List at least one value, or remove the key"
    return f"cannot be used ({error['msg'].removeprefix('Value error, ')}). Change it"
