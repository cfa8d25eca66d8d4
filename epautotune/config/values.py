"""TOML, YAML and JSON text as plain data, within limits that keep a broken file from costing time or memory."""

import difflib
import itertools
import json
import os
import re
import reprlib
import sys
import unicodedata
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from epautotune.errors import InputError
from epautotune.files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROUTINGS = ("round-robin", "skewed")  # any other `routing` is the path of a recording
MAX_CONFIG_MB = 1
MAX_DEPTH = 32
MAX_JSON_BRACKETS = 2_000_000
MAX_YAML_ALIASES = 1000
MAX_YAML_VALUES = 200_000  # with every alias written out

# The parser's cost grows with the square of a dotted key's length, so these are refused before it sees them.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:^|[\[{{,])[ \t]*(?:(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", re.MULTILINE
)
_NO_BREAK_SPACE = re.compile(r"""("[^"\n]*"|'[^'\n]*')|\xa0""")  # outside quotes, as text from a web page has them
_YAML_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "merge")}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's tables. Its suffix picks the format; without a known one, its first statement does."""
    text = _NO_BREAK_SPACE.sub(lambda found: found[1] or " ", read_text(path, MAX_CONFIG_MB))
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), "")
    guessed = parse_yaml if re.match(r"---|%|\{|[^=\[]*:", first) else parse_toml
    parsers = {".toml": parse_toml, ".yaml": parse_yaml, ".yml": parse_yaml, ".json": parse_json}
    data = parsers.get(Path(path).suffix.lower(), guessed)(text, str(path))
    if not data or not isinstance(data, dict):
        raise InputError(f"{path}: holds no tables such as [model]. `epautotune init` writes a starter.")
    return data


def parse_toml(text: str, origin: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):
        raise _too_deep(origin)
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1 if place else None
        if re.match("Cannot (overwrite|declare|redefine|mutate)|Duplicate", cause):
            raise _malformed(origin, "TOML", text, line, "this is set twice", "Keep one of the two") from None
        remedy = 'Write key = value, with text in straight "quotes", plain numbers, and true or false in lower case'
        raise _malformed(origin, "TOML", text, line, cause, remedy) from None
    return _shallow(data, origin)


def parse_json(text: str, origin: str, remedy: str = "Correct it, or fetch the file again") -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for key, value in pairs:
            if data.setdefault(key, value) is not value and data[key] != value:
                raise InputError(f"{origin}: {key[:60]} is set twice, to different values. Keep one of the two.")
        return data

    if text.count("{") + text.count("[") > MAX_JSON_BRACKETS:
        raise InputError(f"{origin}: more than the limit of {MAX_JSON_BRACKETS:,} objects and lists. {remedy}.")
    try:
        data = json.loads(text, object_pairs_hook=table)
    except RecursionError:
        raise _too_deep(origin) from None
    except InputError:
        raise
    except ValueError as error:
        line, cause = getattr(error, "lineno", None), getattr(error, "msg", str(error))
        raise _malformed(origin, "JSON", text, line, cause, remedy) from None
    return _shallow(data, origin)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML, leaving scalars to the schema: YAML 1.1 would read 1e-3 as text, `no` as false and 010 as 8."""
    import yaml  # a tenth of the start-up time, which TOML users need not pay

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    depth = aliases = 0
    try:
        # Events come without recursion, so the limits are checked before the composer can overflow its stack.
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(origin)
            if aliases > MAX_YAML_ALIASES:
                raise InputError(f"{origin}: more than the limit of {MAX_YAML_ALIASES} aliases. Write the values out.")
            if (tag := getattr(event, "tag", None)) and tag not in _YAML_TAGS:
                line = event.start_mark.line + 1 if event.start_mark else None
                raise _malformed(origin, "YAML", text, line, "tags are not read", "Write a plain value")
        roots = [root for root in yaml.compose_all(text, loader) if root.value]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "nesting depth" in cause:  # some builds of the parser look ahead and stop first
            raise _too_deep(origin) from None
        remedy = "Write key: value, indented with spaces"
        raise _malformed(origin, "YAML", text, mark.line + 1 if mark else None, cause, remedy) from None
    if len(roots) > 1:
        raise InputError(f"{origin}: line {roots[1].start_mark.line + 1} starts a second document. Keep one.")
    return _yaml_value(roots[0], origin, itertools.count(1)) if roots else None


def _yaml_value(node: Any, origin: str, count: Iterator[int], depth: int = 1) -> Any:
    """Turn a node into dicts, lists and text, counting what the aliases expand to."""
    if next(count) > MAX_YAML_VALUES:
        raise InputError(f"{origin}: its aliases expand past the limit of {MAX_YAML_VALUES:,} values. Use fewer.")
    if node.id == "scalar":
        return None if node.tag.endswith(":null") else node.value
    if depth > MAX_DEPTH:
        raise _too_deep(origin)
    if node.id == "sequence":
        return [_yaml_value(item, origin, count, depth + 1) for item in node.value]
    own, merged = dict[str, Any](), dict[str, Any]()
    for key, item in node.value:
        place, value = f"{origin}: line {key.start_mark.line + 1}", _yaml_value(item, origin, count, depth + 1)
        if key.id != "scalar":
            raise InputError(f"{place}: a key is a list or a mapping. Write a plain name.")
        if key.value in own:
            raise InputError(f"{place}: {key.value[:60]} is set twice. Keep one of the two.")
        if not key.tag.endswith(":merge"):
            own[key.value] = value
        elif all(isinstance(base, dict) for base in as_list(value)):
            merged = {**ChainMap(merged, *as_list(value))}
        else:
            raise InputError(f"{place}: << merges something that is no mapping. Name one.")
    return merged | own


def as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]


def _shallow(data: Any, origin: str) -> Any:
    """Return `data`, unless it is nested too deeply."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        holders = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        level = [item for holder in holders for item in holder if isinstance(item, dict | list)]
    if level:
        raise _too_deep(origin)
    return data


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: nested deeper than the limit of {MAX_DEPTH} levels. Check that it is the right file.")


def _malformed(origin: str, language: str, text: str, line: int | None, cause: str, remedy: str) -> InputError:
    place, lines = origin, text.split("\n")
    if line:
        content = lines[line - 1].strip()[:80] if line <= len(lines) else ""
        place += f": line {line}, {content!r}" if content else f": line {line}"
    return InputError(f"{place}: not valid {language} ({cause[:1].lower()}{cause[1:100]}). {remedy}.")


def spelling(name: str) -> str:
    """Return one form for names that differ in letter case or width, or in hyphens, spaces and underscores."""
    return unicodedata.normalize("NFKC", name).strip().lower().replace("-", "_").replace(" ", "_")


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(spelling(name[:100]), list(names), 1, cutoff)), None)


def show(value: Any) -> str:
    """Spell a value as a config would, cut to fit a message."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        text = reprlib.repr(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"
    return text if len(text) <= 80 else f"{text[:77]}..."
