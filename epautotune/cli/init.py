"""`epautotune init`: a starter config, or the shipped examples."""

import argparse
import os
from pathlib import Path

from epautotune.cli.options import shipped
from epautotune.errors import InputError
from epautotune.files import check_writable, write_atomically, writing
from epautotune.log import logger

_DEFAULT_NAME = "train.toml"
_EXAMPLES = (".toml", ".sbatch", ".sh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("path", metavar="PATH", nargs="?", default=".", help=f"a file, or a folder for {_DEFAULT_NAME}")
    what.add_argument("--examples", metavar="DIR", help="copy the shipped configs/ and slurm/ folders into DIR")
    parser.add_argument("--force", action="store_true", help="overwrite files that exist")


def run(args: argparse.Namespace) -> int:
    if args.examples is not None:
        folder = Path(os.path.expanduser(args.examples))
        sources = [path for kind in ("configs", "slurm") for path in sorted(shipped(kind).iterdir())]
        files = {folder / path.parent.name / path.name: path for path in sources if path.suffix in _EXAMPLES}
        first = folder / "configs" / "cpu_demo.toml"
    else:
        first = Path(os.path.expanduser(args.path))
        if args.path.endswith("/") or os.path.isdir(first):
            first /= _DEFAULT_NAME
        if first.suffix.lower() in (".yaml", ".yml", ".json"):
            raise InputError(f"{first}: the starter is TOML. Give a name that ends in .toml.")
        files = {first: shipped("configs") / "starter.toml"}
    for path in files:  # all are checked first, so that a refusal leaves nothing half copied
        check_writable(path)
        if os.path.isfile(path) and not args.force:
            raise InputError(f"{path}: exists already. Choose another path, or overwrite it with --force.")
    for path, source in files.items():
        with writing(path):
            write_atomically(path, data := source.read_bytes())
            if data.startswith(b"#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
        logger.info("wrote %s", path)
    logger.info("next: epautotune plan %s", first)
    return 0
