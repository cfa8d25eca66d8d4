"""`epautotune init`: a starter config, or the shipped examples."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from epautotune.cli.shipped import shipped
from epautotune.errors import InputError
from epautotune.files import check_writable, write_atomically
from epautotune.log import logger

_DEFAULT_NAME = "train.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("path", metavar="PATH", nargs="?", help=f"the file or folder to write (default: {_DEFAULT_NAME})")
    what.add_argument("--examples", metavar="DIR", help="copy the shipped configs/ and slurm/ folders into DIR")
    parser.add_argument("--force", action="store_true", help="overwrite files that exist")


def run(args: argparse.Namespace) -> int:
    if args.examples is not None:
        folder = Path(os.path.expanduser(args.examples))
        files = {folder / kind / name: data for kind in ("configs", "slurm") for name, data in _shipped(kind)}
        first = folder / "configs" / "cpu_demo.toml"
    else:
        first = _starter_path(args.path or _DEFAULT_NAME)
        files = {first: dict(_shipped("configs"))["starter.toml"]}
    for path in files:  # all are checked first, so that a refusal leaves nothing half copied
        check_writable(path)
        if os.path.isfile(path) and not args.force:
            raise InputError(f"{path}: exists already. Choose another path, or overwrite it with --force.")
    for path, data in files.items():
        try:
            write_atomically(path, data)
            if data.startswith(b"#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from None
        logger.info("wrote %s", path)
    logger.info("next: epautotune plan %s", first)
    return 0


def _starter_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if text.endswith("/") or os.path.isdir(path):
        return path / _DEFAULT_NAME
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise InputError(f"{path}: the starter is TOML. Give a name that ends in .toml.")
    return path


def _shipped(kind: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(shipped(kind).iterdir()):
        if entry.name.endswith((".toml", ".sbatch", ".sh")):
            yield entry.name, entry.read_bytes()
