"""`epautotune cache`: list, remove and prune what the cache folder holds."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from epautotune.cli.options import add_config
from epautotune.config.load import load_config
from epautotune.config.schema import DeepEP
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.reports.report import Report, Table, counted
from epautotune.reports.terminal import print_report
from epautotune.results import cache
from epautotune.results.cache import BAN_DAYS, PROTECTED, Item
from epautotune.results.format import Knobs, Result
from epautotune.results.summary import step_values, summarize

_PIPE_WIDTH = 400  # a row stays one line for grep
_KEY_FIELDS = ("backend", "gpu", "num_ranks", "num_tokens", "hidden", "num_experts", "top_k", "dtype", "fp8", "mode")
_VERDICT_FIELDS = ("num_sms", "kept_baseline", "gain", "step_choice", "step_gain")
_BAN_FIELDS = ("op", "knobs", "status", "cause", "expires_in_days", "suspect", "name")


def _days(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, such as 30")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="show entries, step choices and bans by shape, GPU, age and gain")
    listing.add_argument("--json", action="store_true", help="print a JSON list, with an object for each file")
    remove = actions.add_parser("remove", help="remove files by id, or all")
    remove.add_argument("ids", metavar="ID", nargs="*", help="an id that `cache list` shows, or a unique start of one")
    remove.add_argument("--all", action="store_true", help="remove every file of the cache")
    prune = actions.add_parser("prune", help="remove expired bans")
    older = "also remove all other files that were written more than DAYS ago"
    prune.add_argument("--older-than", metavar="DAYS", type=_days, default=math.inf, help=older)
    for action in (listing, remove, prune):
        add_config(action, optional=True)
        folder = "the cache's folder (default: CONFIG's cache_dir, EPAUTOTUNE_CACHE_DIR, or ~/.cache/epautotune)"
        action.add_argument("--dir", "--cache-dir", metavar="DIR", help=folder)
    for action in (remove, prune):
        action.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def run(args: argparse.Namespace) -> int:
    if args.action == "remove":  # argparse hands all of its words to the ids
        args.config = args.config or next(filter(os.path.isfile, args.ids), None)
        args.ids = [word for word in args.ids if word != args.config]
        if bool(args.ids) == args.all:
            raise InputError("give `cache remove` either ids or --all. `epautotune cache list` shows the ids.")
    folder = _folder(args)
    items = cache.list_items(folder)
    if not os.path.exists(folder):
        logger.warning("%s does not exist. Name the cache with --dir or a CONFIG", folder)
    if args.action == "prune":
        return _remove(cache.stale_items(items, args.older_than), args.dry_run)
    if args.action == "remove":
        named = {item.id: item for item in (_named(items, prefix) for prefix in args.ids)}
        return _remove(items if args.all else list(named.values()), args.dry_run)
    if args.json:
        print(json.dumps([_fields(item) for item in items], indent=1))
    else:
        print_report(_describe(folder, items), Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))
    return 0


def _folder(args: argparse.Namespace) -> Path:
    if args.dir == "":  # an unset shell variable must not lead to another cache
        raise InputError("--dir is empty. Name the cache's folder.")
    if args.dir:
        return Path(os.path.expanduser(args.dir))
    if args.config is not None:
        return cache.cache_folder(load_config(args.config, args.overrides).deepep)
    if args.overrides:
        raise InputError("--set needs a CONFIG. Name one, or the cache's folder with --dir.")
    return cache.cache_folder(DeepEP())


def _named(items: Sequence[Item], prefix: str) -> Item:
    found = [item for item in items if prefix and item.id.startswith(prefix.lower())]
    if not found:
        raise InputError(f"no id starts with {prefix!r}. `epautotune cache list` shows the ids.")
    if found[1:]:
        ids = ", ".join(item.id for item in found[:5])
        raise InputError(f"{len(found)} ids start with {prefix!r} ({ids}). Give more of the id.")
    if (item := found[0]).state in PROTECTED:
        raise InputError(f"{item.path}: {PROTECTED[item.state]}, so nothing is removed. Leave {item.id} out.")
    return item


def _remove(items: Sequence[Item], dry_run: bool) -> int:
    verb, removed, failed = "would remove" if dry_run else "removed", 0, False
    for item in items:
        try:
            reason = PROTECTED.get(item.state) if dry_run else cache.remove_item(item)
        except OSError as error:
            reason, failed = f"it cannot be removed ({error.strerror})", True
        if reason:
            logger.warning("left %s, as %s", item.path, reason)
        else:
            print(f"{verb} {item.kind} {item.id}")
            removed += 1
    logger.info("%s %s", verb, counted(removed, "file"))
    return int(failed)


def _fields(item: Item) -> dict[str, Any]:
    """Describe a file with the same keys for every kind. What it does not state is None."""
    facts = {"id": item.id, "kind": item.kind, "state": item.state, "path": str(item.path)}
    found = (item.key or {}) | (getattr(item.record, "job", None) or {}) | _content(item)
    stated = {name: found.get(name) for name in (*_KEY_FIELDS, *_VERDICT_FIELDS, *_BAN_FIELDS)}
    return {**facts, "age_days": round(item.age_days, 3), **stated}


def _content(item: Item) -> dict[str, Any]:
    record = item.record
    if isinstance(record, Result):
        return summarize(record)
    if isinstance(record, cache.StepRecord):
        points = dict(enumerate(record.steps.points if record.steps.final else ()))
        num_sms = getattr(points.get(record.winner), "num_sms", None)
        return {**step_values(record.steps), "num_sms": num_sms}
    expiry = {"expires_in_days": round(max(BAN_DAYS - item.age_days, 0), 3)}
    if isinstance(record, cache.Ban):
        knobs = {name: value for name in Knobs.model_fields if (value := getattr(record, name))}
        return {**record.model_dump(include={"num_sms", "op", "status", "cause"}), "knobs": knobs, **expiry}
    return {"suspect": record.setting, **expiry} if isinstance(record, cache.Death) else {}


def _age(days: float) -> str:
    return f"{days:.0f} d" if days >= 2 else f"{days * 24:.0f} h" if days * 24 >= 2 else f"{days * 1440:.0f} min"


def _gain(value: float | None) -> str:
    return "" if value is None else f"{value:+.1%}" if value else "none"


def _row(item: Item) -> list[str]:
    fields = _fields(item)
    shape = "{num_ranks} ranks x {num_tokens} tokens, hidden {hidden}, top-{top_k} of {num_experts}".format(**fields)
    if fields["op"]:
        knobs = " ".join(f"{name}={value}" for name, value in fields["knobs"].items())
        holds = f"{fields['op']} {knobs}: {fields['status']}"
    else:
        holds = f"{fields['num_sms']} SMs" if fields["num_sms"] else fields["suspect"] or ""
    unsettled = fields["step_choice"] if fields["step_choice"] in ("comparing", "stopped") else ""
    figures = [_age(item.age_days), _gain(fields["gain"]), _gain(fields["step_gain"]) or unsettled]
    state = "" if item.state == "ok" else item.state
    return [item.id, state, fields["name"] or "", shape if item.key else "", str(fields["gpu"] or ""), holds, *figures]


def _describe(folder: Path, items: Sequence[Item]) -> Report:
    titles = {
        "entry": ("Entries", "Token counts are rounded up to a power of two. A gain is that of the transfers."),
        "steps": ("Choices in jobs' steps", "A job's next start tries its choice first, and must prove it again."),
        "ban": ("Bans", f"A ban expires after {BAN_DAYS} days."),
        "death": ("Starts that died on a tuned setting", f"After two in {BAN_DAYS} days, a job runs its own settings."),
        "journal": ("Journals of unfinished tunes", ""),
        "latest": ("Results of the latest starts", ""),
        "config": ("Configs for tuning apart from a job", ""),
        "mark": ("Marks of unfinished checks", ""),
    }
    header = ["id", "state", "name", "shape", "GPU", "settings", "age", "gain", "step gain"]
    rows = {kind: [_row(item) for item in items if item.kind == kind] for kind in titles}
    tables = [Table(title, header, rows[kind], caption, 6) for kind, (title, caption) in titles.items()]
    entries = len(rows["entry"])
    verdict = f"{entries:,} {'entry' if entries == 1 else 'entries'} and {counted(len(rows['ban']), 'ban')}."
    return Report(f"Cache in {folder}", verdict, tables=tables)
