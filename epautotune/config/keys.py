"""Which keys are ours, which are another program's, and which are ours misspelt or misplaced."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from epautotune.config.huggingface import HF_NAMES
from epautotune.config.schema import Config
from epautotune.config.table import Table
from epautotune.config.torchtitan import own_keys
from epautotune.config.values import nearest, show, spelling
from epautotune.errors import InputError

_LIKELY_TYPO = 0.8
_MOST_FOREIGN_KEYS = 500  # each is compared with all of ours
# What other programs call our keys. Ignoring one of these would leave our default in force unnoticed.
_SYNONYMS = {
    "model": {name: key for key, names in HF_NAMES.items() for name in names}
    | {"hidden": "dim", "d_model": "dim", "experts": "num_experts", "num_topk": "top_k", "config": "hf_config"},
    "training": dict.fromkeys(("batch", "batch_size", "micro_batch_size"), "local_batch_size")
    | dict.fromkeys(("seq_length", "sequence_length", "max_seq_len"), "seq_len")
    | dict.fromkeys(("max_steps", "num_steps"), "steps"),
    "optimizer": {"learning_rate": "lr"},
    "parallelism": {
        alias: f"{kind}_parallel_degree"
        for short, kind in (("ep", "expert"), ("tp", "tensor"), ("cp", "context"), ("pp", "pipeline"))
        for alias in (short, f"{short}_size", f"{short}_degree", f"{kind}_parallel_size")
    },
    "deepep": {"enable": "autotune", "enabled": "autotune", "warmup": "autotune_warmup", "repeat": "autotune_repeat"},
}
# Too common in other programs' tables to count as ours in the wrong place.
_GENERIC = ("name", "enable", "mode", "backend", "seed", "steps", "cache", "cache_dir", "result", "strategy", "fp8")


@functools.cache
def schema() -> dict[str, dict[str, Any]]:
    """List each table's keys and their types. Nested tables have dotted names."""
    return dict(_tables(Config, ""))


def _tables(model: type[Table], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    types = {key: field.annotation for key, field in model.model_fields.items()}
    nested = {key: kind for key, kind in types.items() if type(kind) is type(Table)}
    if name:
        yield name, {key: kind for key, kind in types.items() if key not in nested}
    for key, kind in nested.items():
        yield from _tables(kind, f"{name}.{key}".lstrip("."))


def _guessable(table: str) -> list[str]:
    """List the keys of a table that a stray key may be meant as. One that is torchtitan's to check is not."""
    return [key for key in schema().get(table, ()) if key not in own_keys(table)]


def sort_keys(data: Mapping[Any, Any], origin: str, strict: bool = False) -> tuple[dict[str, Any], list[str]]:
    """Return our tables by dotted name, and their keys that no known program reads, which `strict` refuses."""
    tables: dict[str, dict[str, Any]] = {}
    others = []
    for table, key, value in _entries(data, "", origin):
        if key not in schema().get(table, ()):
            others.append((table, key, value))
        elif key in tables.setdefault(table, {}):
            raise InputError(f"{origin}: [{table}] {key} is set twice, in different spellings. Keep one of the two.")
        else:
            tables[table][key] = value
    if len(others) > _MOST_FOREIGN_KEYS:
        raise InputError(
            f"{origin}: more than the limit of {_MOST_FOREIGN_KEYS} unknown tables and keys. "
            "Check that it is the right file."
        )
    ignored = []
    for table, key, value in others:
        if key in own_keys(table):
            continue
        is_table = isinstance(value, Mapping)
        name = f"[{f'{table}.{key}'.lstrip('.')[:80]}]" if is_table else _label(table, key[:80])
        exact = strict or table.startswith("deepep")
        meant = _meant_table(key, value, tables, exact) if is_table else _meant_key(table, key, tables, exact)
        if meant or exact:
            known = schema()[table] if table else schema()
            remedy = f"Did you mean {meant}?" if meant else f"Use one of {', '.join(known)}."
            raise InputError(f"{origin}: {name} is not a known {'table' if is_table else 'key'}. {remedy}")
        if table:
            ignored.append(name)
    return tables, ignored


def _entries(data: Mapping[Any, Any], table: str, origin: str) -> Iterator[tuple[str, str, Any]]:
    for written, value in data.items():
        key, dot, rest = spelling(str(written)).partition(".")
        if dot:  # "deepep.search" as one key of a mapping or of YAML
            value = {rest: value}
        inner = f"{table}.{key}".lstrip(".")
        if inner not in schema():
            yield table, key, value
        elif isinstance(value, Mapping):
            yield from _entries(value, inner, origin)
        elif value is not None:
            raise InputError(
                f"{origin}: {inner} = {show(value)} is not a table. Put its keys under one [{inner}] heading, "
                "or in YAML indent them."
            )


def _label(table: str, key: str) -> str:
    return f"[{table}] {key}" if table else key


def _meant_key(table: str, key: str, tables: dict[str, dict[str, Any]], exact: bool) -> str | None:
    """Look for the key that was meant. With `exact` it is refused anyway, so a looser match still helps."""
    ours = _guessable(table)
    synonym = _SYNONYMS.get(table, {}).get(key)
    if synonym and (exact or synonym not in tables.get(table, ())):
        return synonym
    for home in schema():
        if key in _guessable(home) and (exact or (key not in _GENERIC and key not in tables.get(home, ()))):
            return f"to put it under [{home}]"
    match = nearest(key, [*ours, *own_keys(table)], 0.6 if exact else _LIKELY_TYPO)
    if match in ours or (match and exact):
        return match
    # In a short name one slip is a large share of the letters.
    slips = (name for name in ours if len(key) > 2 and name not in tables.get(table, ()) and _one_slip(key, name))
    if slip := next(slips, None):
        return slip
    if exact:
        everywhere = {name: home for home, keys in schema().items() for name in keys}
        if match := nearest(key, everywhere, _LIKELY_TYPO):
            return _label(everywhere[match], match)
    return None


def _one_slip(typed: str, name: str) -> bool:
    """Tell whether two letters are swapped, or one is wrong."""
    wrong = sum(a != b for a, b in zip(typed, name, strict=False))
    return len(typed) == len(name) and (wrong == 1 or (wrong == 2 and sorted(typed) == sorted(name)))


def _meant_table(name: str, content: Mapping[Any, Any], tables: dict[str, dict[str, Any]], exact: bool) -> str | None:
    """Recognise a table of ours: its name is close and its keys fit, or it holds only our tuning keys."""
    keys = [spelling(str(key)) for key in itertools.islice(content, 50)]
    by_last_part = {table.rpartition(".")[2]: table for table in schema()}
    if match := nearest(name, by_last_part):
        table = by_last_part[match]
        known = [*_guessable(table), *(last for last, full in by_last_part.items() if full == f"{table}.{last}")]
        close = nearest(name, [match], _LIKELY_TYPO) or match.startswith(name)
        fitting = {nearest(key, known, _LIKELY_TYPO) for key in keys} - {None}
        if exact or (close and (fitting or not keys)) or fitting - {*_GENERIC, *tables.get(table, ())}:
            return f"[{table}]"
    for table in ("deepep", "deepep.search"):
        if set(keys) - set(_GENERIC) and set(keys) <= set(schema()[table]):
            return f"[{table}]"
    return None
