"""Which keys are ours, which are another program's, and which are ours misspelt or misplaced."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from epautotune.config.huggingface import HF_NAMES
from epautotune.config.schema import Config, Table
from epautotune.config.torchtitan import own_keys
from epautotune.config.values import nearest, show, spelling
from epautotune.errors import InputError

_LIKELY_TYPO = 0.8
_MOVE = "to put it "
_MOST_FOREIGN_KEYS = 500  # each is compared with all of ours
# What other programs call our keys. Our default stays in force, so they never pass in silence.
_SYNONYMS = {
    "model": {name: key for key, names in HF_NAMES.items() for name in names}
    | {"hidden": "dim", "n_head": "n_heads", "experts": "num_experts", "num_topk": "top_k", "config": "hf_config"},
    "training": dict.fromkeys(("batch", "batch_size", "micro_batch_size"), "local_batch_size")
    | dict.fromkeys(("seq_length", "sequence_length", "max_seq_len"), "seq_len")
    | dict.fromkeys(("max_steps", "num_steps"), "steps"),
    "optimizer": {"learning_rate": "lr"},
    "compile": {"enabled": "enable"},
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


class Sorted(NamedTuple):
    tables: dict[str, dict[str, Any]]  # ours, by dotted name
    ignored: list[str]  # what no known program reads, and the user may expect us to
    shared: bool  # another program reads the file too


class _Guess(NamedTuple):
    meant: str
    sure: bool = False  # if not, another program may well have such a name


def sort_keys(data: Mapping[Any, Any], origin: str, strict: bool = False) -> Sorted:
    """Pick out our keys, and refuse those that are ours misspelt. `strict` refuses every unknown one.

    A name that only resembles ours is refused in a file that is all ours, and listed in one that is shared.
    """
    tables: dict[str, dict[str, Any]] = {}
    others = []
    for table, key, value in _entries(data, ""):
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
    strays = [
        (table, key, value, _guess(table, key, value, tables, strict or table.startswith("deepep")))
        for table, key, value in others
        if key not in own_keys(table)
    ]
    shared = any(guess is None for *_, guess in strays)
    similar, unknown = [], []
    for table, key, value, guess in strays:
        is_table, path = isinstance(value, Mapping), f"{table}.{key}".lstrip(".")
        name = f"[{path[:80]}]" if is_table else _label(table, key[:80])
        if strict or table.startswith("deepep") or (guess and (guess.sure or not shared)):
            if path in schema():
                raise InputError(
                    f"{origin}: {path} = {show(value)} is not a table. Put its keys under one [{path}] heading, "
                    "or in YAML indent them."
                )
            known = schema()[table] if table else schema()
            remedy = f"Did you mean {guess.meant}?" if guess else f"Use one of {', '.join(known)}."
            raise InputError(f"{origin}: {name} is not a known {'table' if is_table else 'key'}. {remedy}")
        if guess and path not in schema():
            similar.append(f"{name} (ours is {guess.meant.removeprefix(_MOVE)})")
        elif table:
            unknown.append(name)
    return Sorted(tables, similar + unknown, shared)


def _entries(data: Mapping[Any, Any], table: str) -> Iterator[tuple[str, str, Any]]:
    for written, value in data.items():
        key, dot, rest = spelling(str(written)).partition(".")
        if dot:  # "deepep.search" as one key of a mapping or of YAML
            value = {rest: value}
        inner = f"{table}.{key}".lstrip(".")
        if inner in schema() and isinstance(value, Mapping):
            yield from _entries(value, inner)
        elif inner not in schema() or value is not None:
            yield table, key, value


def _label(table: str, key: str) -> str:
    return f"[{table}] {key}" if table else key


def _guess(table: str, key: str, value: Any, tables: dict[str, dict[str, Any]], exact: bool) -> _Guess | None:
    """Look for the name that was meant. With `exact` it is refused anyway, so a looser match still helps."""
    if (path := f"{table}.{key}".lstrip(".")) in schema():  # as in `model: Qwen/Qwen3-30B-A3B`
        return _Guess(f"[{path}]", sure=path == "deepep")
    if isinstance(value, Mapping):
        return _meant_table(key, value, tables, exact)
    return _meant_key(table, key, tables, exact)


def _meant_key(table: str, key: str, tables: dict[str, dict[str, Any]], exact: bool) -> _Guess | None:
    ours = _guessable(table)
    if synonym := _SYNONYMS.get(table, {}).get(key):
        return _Guess(synonym) if exact or synonym not in tables.get(table, ()) else None
    for home in schema():
        if key in _guessable(home) and (exact or (key not in _GENERIC and key not in tables.get(home, ()))):
            return _Guess(f"{_MOVE}under [{home}]", sure=key.startswith("autotune"))
    match = nearest(key, [*ours, *own_keys(table)], 0.6 if exact else _LIKELY_TYPO)
    if match and (exact or match in ours):
        return _Guess(match, sure=_is_slip(key, match))
    # In a short name one slip is a large share of the letters.
    slips = (name for name in ours if len(key) == len(name) > 2 and _is_slip(key, name))
    if slip := next((name for name in slips if name not in tables.get(table, ())), None):
        return _Guess(slip, sure=sorted(key) == sorted(slip))
    if exact:
        everywhere = {name: home for home, keys in schema().items() for name in keys}
        if match := nearest(key, everywhere, _LIKELY_TYPO):
            return _Guess(_label(everywhere[match], match))
    return None


def _is_slip(typed: str, name: str) -> bool:
    """Tell whether two letters are swapped, or one is wrong, missing or extra."""
    start = next((at for at, (x, y) in enumerate(itertools.zip_longest(typed, name)) if x != y), 0)
    a, b = typed[start:], name[start:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[:2][::-1] and a[2:] == b[2:])


def _meant_table(
    name: str, content: Mapping[Any, Any], tables: dict[str, dict[str, Any]], exact: bool
) -> _Guess | None:
    """Recognise a table of ours: its name is close and its keys fit, or it holds only our tuning keys."""
    keys = [spelling(str(key)) for key in itertools.islice(content, 50)]
    by_last_part = {table.rpartition(".")[2]: table for table in schema()}
    if match := nearest(name, by_last_part):
        table = by_last_part[match]
        known = [*_guessable(table), *(last for last, full in by_last_part.items() if full == f"{table}.{last}")]
        # Megatron's files hold its flags, as in --num-experts.
        fits = [
            None if key[:2] == "__" else nearest(key, known, _LIKELY_TYPO) for key in keys if key not in own_keys(table)
        ]
        margin = len(fits) - 2 * fits.count(None)  # of the keys that fit over those that do not
        # The right name in the wrong place, as in [training.optimizer], is usual in other programs' files.
        slip = _is_slip(name, match) and (name != match or table.startswith("deepep"))
        if exact or (slip and margin >= 0):
            return _Guess(f"[{table}]", sure=True)
        close = nearest(name, [match], _LIKELY_TYPO) or match.startswith(name)
        telling = set(fits) - {None, *tables.get(table, ()), *(() if close else _GENERIC)}
        if (close and not keys) or (telling and (margin > 0 or slip)):
            return _Guess(f"[{table}]", sure="autotune" in fits)
    for table in ("deepep", "deepep.search"):
        if set(keys) - set(_GENERIC) and set(keys) <= set(schema()[table]):
            return _Guess(f"[{table}]", sure=any(key.startswith("autotune") for key in keys))
    return None
