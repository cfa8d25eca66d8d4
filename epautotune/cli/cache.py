"""`epautotune cache`: list, remove and prune what the cache folder holds."""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from epautotune.cli.options import add_config
from epautotune.config.load import load_config
from epautotune.config.schema import DeepEP
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.reports.cache import describe_cache, item_fields
from epautotune.reports.report import counted
from epautotune.reports.terminal import print_report
from epautotune.results.cache import cache_folder
from epautotune.results.inventory import PROTECTED, Item, find_item, list_items, remove_item, stale_items

_PIPE_WIDTH = 400  # a row stays one line for grep


def _days(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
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
    prune.add_argument("--older-than", metavar="DAYS", type=_days, help=older)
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
    items = list_items(folder)
    if not os.path.exists(folder):
        logger.warning("%s does not exist. Name the cache with --dir or a CONFIG", folder)
    if args.action == "prune":
        return _remove(stale_items(items, args.older_than), args.dry_run)
    if args.action == "remove":
        return _remove(items if args.all else _named(items, args.ids), args.dry_run)
    if args.json:
        print(json.dumps([item_fields(item) for item in items], indent=1))
    else:
        print_report(describe_cache(folder, items), Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))
    return 0


def _folder(args: argparse.Namespace) -> Path:
    if args.dir == "":  # an unset shell variable must not lead to another cache
        raise InputError("--dir is empty. Name the cache's folder.")
    if args.dir:
        return Path(os.path.expanduser(args.dir))
    if args.config is not None:
        return cache_folder(load_config(args.config, args.overrides).deepep)
    if args.overrides:
        raise InputError("--set needs a CONFIG. Name one, or the cache's folder with --dir.")
    return cache_folder(DeepEP())


def _named(items: Sequence[Item], prefixes: Sequence[str]) -> list[Item]:
    named = {item.id: item for item in (find_item(items, prefix) for prefix in prefixes)}
    for item in named.values():
        if item.state in PROTECTED:
            raise InputError(f"{item.path}: {PROTECTED[item.state]}, so nothing is removed. Leave {item.id} out.")
    return list(named.values())


def _remove(items: Sequence[Item], dry_run: bool) -> int:
    verb, removed, failed = "would remove" if dry_run else "removed", 0, False
    for item in items:
        try:
            reason = PROTECTED.get(item.state) if dry_run else remove_item(item)
        except OSError as error:
            reason, failed = f"it cannot be removed ({error.strerror})", True
        if reason:
            logger.warning("left %s, as %s", item.path, reason)
        else:
            print(f"{verb} {item.kind} {item.id}")
            removed += 1
    logger.info("%s %s", verb, counted(removed, "file"))
    return int(failed)
