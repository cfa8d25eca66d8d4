"""What several commands share: arguments, and the folders that are installed with the package."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_config(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("config", metavar="CONFIG", nargs="?" if optional else None, help="the training TOML or YAML")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    meaning = "override a key of CONFIG (repeatable)"
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="TABLE.KEY=VALUE", help=meaning)


def add_nproc(parser: argparse.ArgumentParser) -> None:
    meaning = "local ranks to start when not under torchrun or srun (default: expert_parallel_degree)"
    parser.add_argument("--nproc", type=positive, help=meaning)


_PACKAGE = Path(__file__).parents[1]


def shipped(name: str) -> Path:
    """Return a folder of the repository, which a wheel keeps inside the package and a checkout beside it."""
    inside = _PACKAGE / name
    return inside if inside.is_dir() else _PACKAGE.parent / name
