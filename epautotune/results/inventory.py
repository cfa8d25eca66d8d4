"""What a cache folder holds, and removing it. Only files with the names that the cache gives are ever touched."""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from epautotune.errors import InputError
from epautotune.files import try_lock
from epautotune.results.cache import BAN_DAYS, Ban, Death, StepRecord, calls_key, digest_of, has_expired
from epautotune.results.format import FORMAT, NewerFormat, Result, load_result, parse_record, read_document

_DIGEST = "[0-9a-f]{16}"
# kind: (where to look, the name there)
_KINDS = {
    "entry": ("entries/*", rf"entries/{_DIGEST}\.json"),
    "steps": ("steps/*", rf"steps/{_DIGEST}(-{_DIGEST})+\.json"),
    "ban": ("fatal/*/*", rf"fatal/{_DIGEST}/{_DIGEST}\.json"),
    "death": ("starts/*/*", rf"starts/{_DIGEST}/{_DIGEST}\.json"),
    "journal": ("journals/*", rf"journals/{_DIGEST}-\d+\.jsonl"),
    "latest": ("latest/*", rf"latest/{_DIGEST}\.json"),
    "config": ("configs/*", rf"configs/{_DIGEST}\.(toml|json)"),
    "mark": ("checks/*", rf"checks/{_DIGEST}-[0-9a-f]{{32}}"),
}
_Content = Result | StepRecord | Ban | Death | None
_EXPIRING: dict[str, type[Ban | Death]] = {"ban": Ban, "death": Death}
_LOCKED = ("journal", "mark")
PROTECTED = {
    "held": "a running job holds it",
    "newer": "a newer version wrote it",
    "denied": "this user has no access to it",
}


@dataclasses.dataclass(frozen=True)
class Item:
    kind: str
    id: str
    path: Path
    age_days: float
    state: str  # "ok", "expired", "corrupt", or one of PROTECTED
    record: _Content = None
    key: dict[str, Any] | None = None


def list_items(folder: Path) -> list[Item]:
    """List the cache's files by kind, the newest first."""
    if os.path.exists(folder) and not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
        raise InputError(f"{folder}: is not a folder that can be read. Name the cache's folder with --dir.")
    items: list[Item] = []
    for kind, (place, pattern) in _KINDS.items():
        found = []
        for path in folder.glob(place):
            name = path.relative_to(folder).as_posix()
            if re.fullmatch(pattern, name) and os.path.isfile(path) and not path.is_symlink():
                with contextlib.suppress(FileNotFoundError), _inspect(kind, path) as (state, record):
                    age_days = max(time.time() - path.stat().st_mtime, 0) / 86400
                    identity = path.stem if kind == "entry" else digest_of(name)
                    found.append(Item(kind, identity, path, age_days, state, record, record.key if record else None))
        items += sorted(found, key=lambda item: (item.age_days, item.id))
    # A file that states no key is named after one that another file may state.
    keys = {digest_of(key): key for item in items if item.key for key in (item.key, calls_key(item.key))}
    return [dataclasses.replace(item, key=item.key or keys.get(_named_after(item))) for item in items]


def _named_after(item: Item) -> str:
    return item.path.parent.name if item.kind == "ban" else item.path.name[:16]


@contextlib.contextmanager
def _inspect(kind: str, path: Path) -> Iterator[tuple[str, _Content]]:
    """Yield a file's state and content. No job takes up a free journal or mark during the block."""
    with contextlib.ExitStack() as stack:
        try:
            # NFS gives the lock only to a file that is open for writing.
            file = stack.enter_context(path.open("r+" if kind in _LOCKED else "r", errors="replace"))
        except FileNotFoundError:
            raise
        except OSError:
            yield "denied", None
        else:
            yield (_state_of_locked(kind, file), None) if kind in _LOCKED else _read(kind, path)


def _state_of_locked(kind: str, file: IO[str]) -> str:
    if not try_lock(file):
        return "held"
    try:
        return "newer" if kind == "journal" and json.loads(file.readline(2**20))["format"] > FORMAT else "ok"
    except (ValueError, KeyError, TypeError, RecursionError):
        return "corrupt"


def _read(kind: str, path: Path) -> tuple[str, _Content]:
    if kind == "config":  # offered to the user, who may have edited it
        return "ok", None
    try:
        if kind == "steps":
            return "ok", parse_record(StepRecord, read_document(path), path)
        if kind in _EXPIRING:
            record: Any = parse_record(_EXPIRING[kind], read_document(path), path)
            return "expired" if has_expired(path) else "ok", record
        # The figures of every trial and rank would add up over a large cache.
        return "ok", load_result(path).model_copy(update={"trials": [], "ranks": []})
    except NewerFormat:
        return "newer", None
    except InputError:
        return "corrupt", None


def stale_items(items: Sequence[Item], older_than_days: float) -> list[Item]:
    """Pick the expired bans, and the other files above an age."""

    def is_stale(item: Item) -> bool:
        return item.age_days > (BAN_DAYS if item.kind in _EXPIRING else older_than_days)

    # A mark keeps the next start off winners that killed a job, so it stays as long as their entry does.
    kept = {item.id for item in items if item.kind == "entry" and (item.state in PROTECTED or not is_stale(item))}
    return [item for item in items if is_stale(item) and not (item.kind == "mark" and _named_after(item) in kept)]


def remove_item(item: Item) -> str | None:
    """Remove a file, or say why it stays. Looks again first, as a job may have taken it up since it was listed."""
    with contextlib.suppress(FileNotFoundError), _inspect(item.kind, item.path) as (state, _):
        if state in PROTECTED:
            return PROTECTED[state]
        item.path.unlink()
    return None
