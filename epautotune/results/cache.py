"""The folder that remembers finished tunes, banned candidates, journals and each start's result.

Many jobs may share it. Every file is replaced whole, and a file that cannot be read or written is only a warning.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from epautotune.config.schema import Config, DeepEP
from epautotune.errors import InputError
from epautotune.files import try_lock
from epautotune.log import logger
from epautotune.results.format import (
    FORMAT,
    Environment,
    NewerFormat,
    Record,
    Result,
    Steps,
    Trial,
    Whole,
    load_result,
    parse_record,
    read_document,
    refuse_newer,
)
from epautotune.space.settings import ALWAYS_IN_CACHE_KEY, Setting
from epautotune.space.target import Target, Transport, why_illegal

BAN_DAYS = 7
_ENTRIES_COMPARED = 100  # the newest, when none has the very key
_PATIENCE_KEYS = {"budget_s", "max_restarts", "max_steps"}  # they decide whether a tune finishes, not what it finds
_SEARCH_PREFIX = "search."
_OBJECTIVE, _OTHER_OBJECTIVE = "search.objective", {"step": "transfer", "transfer": "step"}  # which search alike
_LIMIT = "search.max_buffer_mb"
_UNSEEN = {_LIMIT, "num_expert_groups", "num_limited_groups"}  # a framework's calls do not tell them


class Ban(Trial):
    """A candidate that failed twice in a row. It counts for `BAN_DAYS` after its file was written."""

    format: int
    key: dict[str, Any] | None = None  # of the calls that it failed in
    job: dict[str, Any] | None = None  # its `name`, if it has one


class StepRecord(Record):
    """A job's latest choice in steps, which its next start proves first. Finalists count as in the entry of `key`."""

    format: int
    key: dict[str, Any]
    job: dict[str, Any]  # its `name`, if it has one
    winner: Whole = 0
    steps: Steps = Steps()


class Death(Record):
    """A start that died on a setting of ours. It counts for `BAN_DAYS` after its file was written."""

    format: int
    key: dict[str, Any]
    job: dict[str, Any]
    setting: str


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_key(
    target: Target, environment: Environment, config: Config, topology: dict[str, Any], routing: str
) -> dict[str, Any]:
    """List all that changes the answer, and no host name. Keys that steer only the search have a prefix."""
    deepep, default, baseline = config.deepep, target.default(config.deepep), target.baseline
    is_default = baseline is None or (baseline == default and not target.transport.default_is_formula)
    search = deepep.search.model_dump(exclude=_PATIENCE_KEYS) | {
        "routing": routing,
        "warmup": deepep.autotune_warmup,
        "repeat": deepep.autotune_repeat,
        "expert_width": config.model.expert_width if deepep.search.objective == "overlap" else None,
        "one_sm_count": len(target.transport.axes(target, deepep, "dispatch")["num_sms"]) == 1,
        "baseline": [setting.knobs for setting in baseline] if baseline and not is_default else None,
    }
    key = {
        "backend": target.transport.name,
        **environment.model_dump(include={"gpu", "gpu_sms", "release", "build", "torch", "cuda"}),
        **topology,
        **dataclasses.asdict(target.workload),
        "num_tokens": 1 << (target.workload.num_tokens - 1).bit_length(),
        **ALWAYS_IN_CACHE_KEY,
        **({"variables": variables} if (variables := target.transport.variables()) else {}),
        **target.transport.unusual_options(target.options),
        **{name: value for name, value in default.dispatch.pinned if value},
        # Unset keys are left out, so that a later version's new ones do not turn every entry into a miss.
        **{_SEARCH_PREFIX + name: value for name, value in search.items() if value is not None},
    }
    return dict(json.loads(json.dumps(key)))


def calls_key(key: dict[str, Any]) -> dict[str, Any]:
    """Cut a key down to what bans go by: what kills a context does not depend on how it was searched for."""
    return {name: value for name, value in key.items() if not name.startswith(_SEARCH_PREFIX)}


def cache_folder(deepep: DeepEP) -> Path:
    if chosen := deepep.cache_dir or os.environ.get("EPAUTOTUNE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "epautotune")


def withdraw(deepep: DeepEP, result: Result, reason: str) -> None:
    """Remove the entry that holds this result's winners, once they are proved wrong or slower."""
    if not result.key:
        return
    path = Cache(deepep, result.key).entry_path
    try:
        entry = load_result(path)
        if result.pair in (entry.pair, *entry.untried[1:]):
            path.unlink()
            logger.warning("withdrew the cache entry %s: %s. The next start tunes again", path, reason)
    except InputError:
        pass  # there is none that a start would use
    except OSError as error:
        logger.warning("%s cannot be withdrawn (%s), though %s. Remove it", path, error.strerror, reason)


class Cache:
    """The files of one key."""

    def __init__(self, deepep: DeepEP, key: dict[str, Any], forced: bool = False) -> None:
        self.key, self.forced = key, forced
        self._folder, self._enabled = cache_folder(deepep), deepep.cache and not deepep.share_gpu
        self._journaled = not deepep.share_gpu
        self._job = {"name": deepep.name} if deepep.name else {}
        self._name = digest_of(key)
        self._ban_folder = self._folder / "fatal" / digest_of(calls_key(key) | self._job)
        # A job's first batch, by which it is tuned, may have another size at each start.
        self.starts = self._folder / "starts" / digest_of(calls_key(key) | self._job | {"num_tokens": 0})

    @property
    def entry_path(self) -> Path:
        return self._folder / "entries" / f"{self._name}.json"

    def journal_path(self, num_tokens: int) -> Path | None:
        """Name the journal. Winners carry over within a bucket of token counts, but times do not."""
        other = self.key | {_OBJECTIVE: _OTHER_OBJECTIVE.get(self.key.get(_OBJECTIVE, ""))}
        own, theirs = (self._folder / "journals" / f"{digest_of(key)}-{num_tokens}.jsonl" for key in (self.key, other))
        return None if not self._journaled else theirs if os.path.exists(theirs) and not os.path.exists(own) else own

    def _differences(self, key: dict[str, Any], target: Target) -> list[str]:
        """Name what keeps an entry of another key from serving this one."""
        free = _UNSEEN if target.room else set()
        if key.get(_LIMIT, math.inf) < self.key.get(_LIMIT, math.inf):  # its search was narrower
            free = free - {_LIMIT}
        if _OTHER_OBJECTIVE.get(str(key.get(_OBJECTIVE))) == self.key.get(_OBJECTIVE):
            free = free | {_OBJECTIVE}
        return [name for name in self.key | key if key.get(name) != self.key.get(name) and name not in free]

    def serves(self, result: Result, target: Target) -> bool:
        """Tell whether a result was tuned for this key's calls, and fits the framework's buffer if there is one."""
        settings = [setting for pair in (result.pair, *result.untried) for setting in pair]
        if not result.key or self._differences(result.key, target):
            return False
        return not target.room or target.room.covering(target.size(settings)) == target.room

    def load(self, target: Target) -> Result | None:
        """Return the entry, or log the reason for a miss."""
        if not self._enabled or self.forced:
            logger.info("tuning, as %s", "--force is given" if self.forced else "the cache is off")
            return None
        if not os.path.exists(self.entry_path) and (absent := self._take_alike(target)):
            logger.info("cache miss in %s: %s", self._folder, absent)
            return None
        try:
            result = load_result(self.entry_path)
            settings = [setting for pair in (result.pair, *result.untried) for setting in pair]
            if digest_of(result.key) != self._name or any(why_illegal(target, setting) for setting in settings):
                raise InputError(f"{self.entry_path}: its content does not fit its name")
        except NewerFormat as error:
            logger.warning("cache miss, as a newer version wrote the entry, which is left as it is: %s", error)
            return None
        except InputError as error:
            logger.warning("cache miss, as the entry is corrupt and will be replaced: %s", error)
            return None
        if banned := self.bans(target.transport).keys() & set(settings):
            logger.warning("cache miss, as the entry's winner has since failed in another tune: %s", min(banned))
            return None
        return result

    def store(self, result: Result) -> None:
        """Store an entry, without the per-rank figures, which would accuse the hosts of another job."""
        if self._enabled:
            self._name = digest_of(self.key)
            _save(result.model_copy(update={"ranks": []}), self.entry_path)

    def head_start(self, result: Result) -> int | None:
        """Return the finalist that the latest start of a job of this name chose."""
        for path in _files(self._folder / "steps", f"{self._name}-") if self._enabled else []:
            try:
                record = parse_record(StepRecord, read_document(path), path)
            except InputError as error:
                logger.warning("ignoring a comparison of steps: %s", error)
                continue
            if record.job.get("name") == self._job.get("name"):
                return record.winner if record.winner < len(result.finalists) else None
        return None

    def store_head_start(self, finalist: int, steps: Steps) -> None:
        record = StepRecord(format=FORMAT, key=self.key, job=self._job, winner=finalist, steps=steps)
        path = self._folder / "steps" / f"{self._name}-{digest_of(self._job)}.json"
        self._enabled = self._enabled and _save(record, path)  # one warning is enough

    def save_latest(self, result: Result, path: Path | None = None) -> Path | None:
        """Keep the result of a start in the first place that takes it."""
        name = Path("latest", f"{self._name}.json")
        spare = Path(tempfile.gettempdir(), f"epautotune-{os.getuid()}-{self._name}.json")
        return next((place for place in filter(None, (path, self._folder / name, spare)) if _save(result, place)), None)

    def bans(self, transport: Transport) -> dict[Setting, Trial]:
        """Read the bans that have not expired. `forced` lifts them."""
        trials = {}
        for path in _files(self._ban_folder) if self._enabled else []:
            try:
                ban = parse_record(Ban, read_document(path), path)
                if self.forced:
                    path.unlink(missing_ok=True)
                elif not has_expired(path):
                    setting, cause = ban.setting(ban.op, transport), f"in an earlier tune: {ban.cause}"
                    trials[setting] = Trial.of(setting, transport, status=ban.status, cause=cause)
            except (InputError, OSError) as error:
                logger.warning("ignoring a record of a banned candidate: %s", error)
        return trials

    def ban(self, setting: Setting, trial: Trial) -> None:
        """Store a failed candidate in a file of its own, so that jobs need no lock."""
        if self._enabled:
            ban = Ban(**trial.model_dump(), format=FORMAT, key=calls_key(self.key), job=self._job or None)
            _save(ban, self._ban_folder / f"{digest_of(setting)}.json")

    def deaths(self) -> list[str]:
        """List the settings that starts have died on and that are still suspected, the latest first."""
        settings = []
        for path in _files(self.starts):
            with contextlib.suppress(InputError, OSError):
                settings += [] if has_expired(path) else [parse_record(Death, read_document(path), path).setting]
        return settings

    def store_death(self, start: str, setting: str) -> None:
        """Store a death. One on the job's own settings, with `setting` empty, clears ours of the earlier ones."""
        if setting:
            _save(Death(format=FORMAT, key=self.key, job=self._job, setting=setting), self.starts / f"{start}.json")
        for path in () if setting else _files(self.starts):
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Leave a mark if the job dies or fails in the block. Its lock tells other jobs that this one still lives."""
        mark = self._folder / "checks" / f"{self._name}-{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a cache that is only read still serves
                mark.parent.mkdir(exist_ok=True)
                draft = mark.with_name(f".{mark.name}")
                try_lock(stack.enter_context(draft.open("w")))
                draft.rename(mark)
            yield
            with contextlib.suppress(OSError):
                mark.unlink()

    def take_marks(self) -> bool:
        """Remove the marks of jobs that died while they checked this key's entry, and say whether there were any."""
        found = False
        for mark in (self._folder / "checks").glob(f"{self._name}-*"):
            with contextlib.suppress(OSError), mark.open("r+") as file:
                if try_lock(file):
                    mark.unlink()  # fails if its job has just finished the check
                    found = True
        return found

    def _take_alike(self, target: Target) -> str:
        """Go by an entry whose key differs in nothing that matters, or else say how the nearest one differs."""
        nearest: list[str] | None = None
        for path in _files(self.entry_path.parent)[:_ENTRIES_COMPARED]:
            with contextlib.suppress(InputError, AttributeError, KeyError, TypeError):
                theirs = dict(read_document(path)["key"].items())
                if not (names := self._differences(theirs, target)) and self.serves(load_result(path), target):
                    self._name = path.stem
                    return ""
                if names and (nearest is None or len(names) < len(nearest)):
                    nearest = [f"{name} is {theirs.get(name)!r} there, {self.key.get(name)!r} here" for name in names]
        return f"the nearest entry differs: {'; '.join(nearest[:4])}" if nearest else "it has no entries yet"


def has_expired(ban: Path) -> bool:
    return time.time() - ban.stat().st_mtime > BAN_DAYS * 86400


def _files(folder: Path, prefix: str = "") -> list[Path]:
    """List a folder's records, the newest first."""
    try:
        return sorted(folder.glob(f"{prefix}*.json"), key=os.path.getmtime, reverse=True)
    except OSError:
        return []


def _save(record: Record, path: Path) -> bool:
    try:
        refuse_newer(path)
        record.save(path)
    except NewerFormat as error:
        logger.warning("not overwritten: %s", error)
    except OSError as error:
        logger.warning("%s cannot be written (%s). Set [deepep] cache_dir to a writable folder", path, error.strerror)
    else:
        return True
    return False


# Listing and removing. Only files with the names that the cache gives are ever touched.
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
