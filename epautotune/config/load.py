"""From a file or a mapping to a checked `Config`: which keys are ours, and what their values mean."""

import functools
import itertools
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import ValidationError

from epautotune.config import models
from epautotune.config.schema import Config, Table, Training, conflicts
from epautotune.config.values import ROUTINGS, as_list, nearest, parse_toml, parse_yaml, read_config, show, spelling
from epautotune.errors import InputError
from epautotune.log import logger

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Tables = dict[str, dict[str, Any]]  # by dotted name

_SHAPE = ("dim", "num_experts", "top_k")
_TRAINERS_KEYS = {  # read by `train` and `verify` alone, under names that other trainers use too
    "training": ("steps", "seed", "max_norm", "dataset_path"),
    "optimizer": ("lr", "weight_decay"),
    "activation_checkpoint": ("mode",),
    "compile": ("enable", "backend"),
}
_LIMITS = {"gt": "above {:g}", "ge": "{:g} or more", "lt": "below {:,.12g}", "le": "{:,.12g} or less"}
_COMPLAINTS = {  # by the start of the type of pydantic's error
    "int_parsing_size": "too large. Use a smaller number",
    "int_": "not a whole number. Write digits alone, as in 4096",
    "float_|finite_": "not a finite number. Write it with no unit and a point for decimals, as in 0.5 or 30",
    "bool_": "not a switch. Write true or false",
    "string_|path_": 'not text. Write it in "quotes"',
    "too_short": "empty. List at least one value, or remove the key",
}


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config. `overrides` are `table.key=value` texts, as given to --set."""
    if isinstance(source, Config) and not overrides:
        return source
    data, origin, folder = _open(source)
    tables, ignored, shared = _sort_keys(data, origin)
    draft = _Draft(origin, folder, tables)
    if shared:
        ignored = [*draft.drop_others_values(), *ignored]
    if ignored and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        logger.warning("%s: ignoring what neither epautotune nor torchtitan reads: %s", origin, ", ".join(ignored[:20]))
    for override in overrides:
        draft.add(_read_override(override), "--set")
    remarks = draft.fill_model()
    draft.add(models.implied_keys(draft.tables), "torchtitan's keys")
    return draft.finish(remarks)


def _open(source: ConfigSource) -> tuple[Mapping[str, Any], str, Path]:
    """Return the data, its name in messages, and the folder that its relative paths count from."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True), source.origin, Path.cwd()
    if isinstance(source, Mapping):
        return source, "config", Path.cwd()
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A config cannot be of type {type(source).__name__}. Pass a path or a mapping of tables.")
    path = os.path.expanduser(source)
    has_folder = os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/"))
    return read_config(path), path, Path(path).absolute().parent if has_folder else Path.cwd()


def _read_override(override: str) -> Tables:
    """Parse `table.key=value`. A value needs no quotes, a list no brackets, and `null` or nothing unsets."""
    origin = f"--set {override[:80]}"
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not name:
        raise InputError(f"{origin}: is not of the form TABLE.KEY=VALUE. Write it as in deepep.autotune=true.")
    value: Any = None if text.lower() in ("", "null") else text
    if text.startswith(tuple("[{\"'")):
        try:
            value = parse_toml(f"value = {text}", origin)["value"]
        except InputError:  # a shell leaves [a, b] of ["a", "b"]
            value = parse_yaml(text, origin)
    if not (tables := _sort_keys({name: value}, origin, strict=True)[0]):
        logger.warning("%s: has no effect here", origin)
    for table, keys in tables.items():
        for key, value in keys.items():
            if isinstance(value, str) and get_origin(schema()[table][key]) is tuple:
                keys[key] = value.split(",")
    return tables


class _Draft:
    """Values by table and key, and where those came from that the file does not hold."""

    def __init__(self, origin: str, folder: Path, tables: Tables) -> None:
        self.origin, self.folder = origin, folder
        self.tables: Tables = {"model": {}} | tables
        self.sources: dict[tuple[str, str], str] = {}

    def add(self, tables: Tables, source: str) -> None:
        for table, keys in tables.items():
            self.tables.setdefault(table, {}).update(keys)
            self.sources |= {(table, key): source for key in keys}

    def drop_others_values(self) -> Iterator[str]:
        """Drop and list the values that only another program can use, where tuning does not read their keys."""
        for table, key in ((table, key) for table, keys in _TRAINERS_KEYS.items() for key in keys):
            try:
                if (value := self._value(table, key)) is not None:
                    Config.model_validate({"model": dict.fromkeys(_SHAPE, 1), table: {key: value}})
            except (InputError, ValidationError):
                yield f"[{table}] {key} = {show(self.tables[table].pop(key))}"

    def fill_model(self) -> list[str]:
        """Add what `hf_config`, or else the flavor, says about the keys that are not set, and return its remarks."""
        model, remarks = self.tables["model"], list[str]()
        name, flavor = (str(model.get(key) or "") for key in ("name", "flavor"))
        missing = [key for key in _SHAPE if model.get(key) is None]
        given, lacking = set(model) - set(missing), ", ".join(missing)
        if isinstance(path := self._value("model", "hf_config"), Path):
            try:
                (shape, remarks), source = models.hf_shape(path, {key: model[key] for key in given}), str(path)
            except InputError as error:
                raise InputError(f"{self.origin}: [model] hf_config: {error}") from None
        elif (shape := models.flavor_shape(name, flavor) or {}) or path is not None or not missing:
            source = f"flavor {flavor}"
        elif name and (flavor or len(missing) == len(_SHAPE)):
            cause = models.why_no_shape(name[:60], flavor[:60])
            raise InputError(f"{self.origin}: [model] {cause}, or give the shape: {lacking} or hf_config.")
        else:
            raise InputError(
                f'{self.origin}: [model] lacks {lacking}. Give the shape, or hf_config = "path/config.json", or '
                "torchtitan's name and flavor. `epautotune run` needs no shape, as it reads it from the job's calls."
            )
        if "num_expert_groups" in given and model["num_expert_groups"] in (None, 1, "1"):
            given.add("num_limited_groups")
        self.add({"model": {key: value for key, value in shape.items() if key not in given}}, source)
        return remarks

    def finish(self, remarks: list[str]) -> Config:
        data: dict[str, Any] = {"origin": self.origin, "hf_remarks": remarks}
        for table, keys in self.tables.items():
            nested = functools.reduce(lambda outer, part: outer.setdefault(part, {}), table.split("."), data)
            nested |= {key: value for key in keys if (value := self._value(table, key)) is not None}
        try:
            config = Config.model_validate(data)
        except ValidationError as error:
            first = min(error.errors(), key=lambda found: found["type"] == "missing")  # a bad value explains a gap
            table, _, key = ".".join(part for part in first["loc"] if isinstance(part, str)).rpartition(".")
            raise self._refusal(table, key, _explain(first)) from None
        if config.model.flavor:  # its defaults replace ours, and still count as unset
            stated = config.training.model_dump(exclude_unset=True)
            training = Training.model_construct(set(stated), **models.DEFAULT_BATCH | stated)
            config = config.model_copy(update={"training": training})
        for conflict in conflicts(config):
            unseen = [f"{key} is from {at}" for (_, key), at in self.sources.items() if f"{key} = " in conflict]
            raise InputError(f"{self.origin}: {conflict}" + (f" ({'; '.join(unseen)})" if unseen else ""))
        return config

    def _value(self, table: str, key: str) -> Any:
        if (value := self.tables.get(table, {}).get(key)) is None:
            return None
        folder = Path.cwd() if (table, key) in self.sources else self.folder
        try:
            return _routing(value, folder) if key == "routing" else _tidy(schema()[table][key], value, folder)
        except InputError as error:
            raise self._refusal(table, key, str(error)) from None

    def _refusal(self, table: str, key: str, rest: str) -> InputError:
        """`rest` ends a sentence that starts with `key = value`, and gives the remedy."""
        source = f" (from {self.sources[table, key]})" if (table, key) in self.sources else ""
        return InputError(f"{self.origin}: [{table}] {key} = {show(self.tables[table].get(key))}{source} {rest}.")


def _tidy(kind: Any, value: Any, folder: Path) -> Any:
    """Return a value as people write it in the form that the schema takes. Relative paths count from `folder`."""
    if isinstance(value, str):
        value = value.strip()
    if get_origin(kind) is tuple:
        return [_tidy(_bare(get_args(kind)[0]), item, folder) for item in as_list(value)]
    if get_origin(kind) is Literal:
        return None if value == "" else _choice(value, get_args(kind))
    if kind in (int, float) and isinstance(value, bool):
        raise InputError("holds true or false where a number belongs. Write a number")
    if kind is int and isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d{1,3}", value):
        return float(value)
    if kind is Path and isinstance(value, str | os.PathLike):
        if re.search(r"[\x00-\x1f]", str(value)):
            raise InputError('holds a control character, as \\ makes in "double quotes". Write the path with /')
        return folder / os.path.expanduser(value) if value else None
    return value


def _routing(value: Any, folder: Path) -> str:
    path = _tidy(Path, value, folder)
    named = spelling(str(value)) in map(spelling, ROUTINGS)
    if isinstance(path, Path) and not named and (re.search("[/.]", str(value)) or os.path.isfile(path)):
        return str(path)
    return _choice(value, ROUTINGS, ", or the path of a recording")


def _choice(value: Any, choices: Sequence[str], other: str = "") -> str:
    for choice in choices:
        if isinstance(value, str) and spelling(choice) == spelling(value):
            return choice
    hint = f" Did you mean {match}?" if (match := nearest(show(value), choices)) else ""
    raise InputError(f"is unknown.{hint} Use one of {', '.join(choices)}{other}")


def _explain(error: Mapping[str, Any]) -> str:
    verb = f"holds {show(error['input'])}, which is" if isinstance(error["loc"][-1], int) else "is"
    for name, limit in error.get("ctx", {}).items():
        if name in _LIMITS:
            return f"{verb} out of range. Use a number that is {_LIMITS[name].format(limit)}"
    known = (f"{verb} {text}" for start, text in _COMPLAINTS.items() if re.match(start, error["type"]))
    return next(known, f"cannot be used ({error['msg']}). Change it")


def _bare(annotation: Any) -> Any:
    """Return the type without its limits and its `| None`."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = next(part for part in get_args(annotation) if part is not type(None))
    return annotation


_LIKELY_TYPO = 0.8
_MOVE = "to put it "
_MOST_FOREIGN_KEYS = 500  # each is compared with all of ours
# What other programs call our keys. Our default stays in force, so they never pass in silence.
_SYNONYMS = {
    "model": {name: key for key, names in models.HF_NAMES.items() for name in names}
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
def schema(model: type[Table] = Config, name: str = "") -> Tables:
    """List each table's keys and their types."""
    tables: Tables = {}
    for key, field in model.model_fields.items():
        if type(kind := _bare(field.annotation)) is type(Table):
            tables |= schema(kind, f"{name}.{key}".lstrip("."))
        elif name:
            tables.setdefault(name, {})[key] = kind
    return tables


def _guessable(table: str) -> list[str]:
    """List the keys of a table that a stray key may be meant as. One that is torchtitan's to check is not."""
    return [key for key in schema().get(table, ()) if key not in models.own_keys(table)]


class _Guess(NamedTuple):
    meant: str
    sure: bool = False  # if not, another program may well have such a name


def _sort_keys(data: Mapping[Any, Any], origin: str, strict: bool = False) -> tuple[Tables, list[str], bool]:
    """Return our keys, those that the user may wrongly expect us to read, and whether another program reads the file.

    Ours misspelt are refused, and with `strict` every unknown one. A name that only resembles ours is refused in a
    file that is all ours, and listed in one that is shared.
    """
    tables: Tables = {}
    others = []
    for table, key, value in _entries(data, ""):
        if key not in schema().get(table, ()):
            others.append((table, key, value))
        elif key in tables.setdefault(table, {}):
            raise InputError(f"{origin}: [{table}] {key} is set twice, in different spellings. Keep one of the two.")
        else:
            tables[table][key] = value
    if len(others) > _MOST_FOREIGN_KEYS:
        raise InputError(f"{origin}: more than the limit of {_MOST_FOREIGN_KEYS} unknown names. Is it the right file?")
    strays = [
        (table, key, value, _guess(table, key, value, tables, strict or table.startswith("deepep")))
        for table, key, value in others
        if key not in models.own_keys(table)
    ]
    shared = any(guess is None for *_, guess in strays)
    similar, unknown = [], []
    for table, key, value, guess in strays:
        is_table, path = isinstance(value, Mapping), f"{table}.{key}".lstrip(".")
        name = f"[{path[:80]}]" if is_table else f"[{table}] {key[:80]}".removeprefix("[] ")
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
    return tables, similar + unknown, shared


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


def _guess(table: str, key: str, value: Any, tables: Tables, exact: bool) -> _Guess | None:
    """Look for the name that was meant. With `exact` it is refused anyway, so a looser match still helps."""
    if (path := f"{table}.{key}".lstrip(".")) in schema():  # as in `model: Qwen/Qwen3-30B-A3B`
        return _Guess(f"[{path}]", sure=path == "deepep")
    if isinstance(value, Mapping):
        return _meant_table(key, value, tables, exact)
    ours = _guessable(table)
    if synonym := _SYNONYMS.get(table, {}).get(key):
        return _Guess(synonym) if exact or synonym not in tables.get(table, ()) else None
    for home in schema():
        if key in _guessable(home) and (exact or (key not in _GENERIC and key not in tables.get(home, ()))):
            return _Guess(f"{_MOVE}under [{home}]", sure=key.startswith("autotune"))
    match = nearest(key, [*ours, *models.own_keys(table)], 0.6 if exact else _LIKELY_TYPO)
    if match and (exact or match in ours):
        return _Guess(match, sure=_is_slip(key, match))
    # In a short name one slip is a large share of the letters.
    slips = (name for name in ours if len(key) == len(name) > 2 and _is_slip(key, name))
    if slip := next((name for name in slips if name not in tables.get(table, ())), None):
        return _Guess(slip, sure=sorted(key) == sorted(slip))
    homes = {name: home for home, keys in schema().items() for name in keys}
    return _Guess(f"[{homes[match]}] {match}") if exact and (match := nearest(key, homes, _LIKELY_TYPO)) else None


def _is_slip(typed: str, name: str) -> bool:
    """Tell whether two letters are swapped, or one is wrong, missing or extra."""
    start = next((at for at, (x, y) in enumerate(itertools.zip_longest(typed, name)) if x != y), 0)
    a, b = typed[start:], name[start:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[:2][::-1] and a[2:] == b[2:])


def _meant_table(name: str, content: Mapping[Any, Any], tables: Tables, exact: bool) -> _Guess | None:
    """Recognise a table of ours: its name is close and its keys fit, or it holds only our tuning keys."""
    keys = [spelling(str(key)) for key in itertools.islice(content, 50)]
    by_last_part = {table.rpartition(".")[2]: table for table in schema()}
    if match := nearest(name, by_last_part):
        table = by_last_part[match]
        known = [*_guessable(table), *(last for last, full in by_last_part.items() if full == f"{table}.{last}")]
        stated = [key for key in keys if key not in models.own_keys(table)]
        # Megatron's files hold its flags, as in --num-experts.
        fits = [None if key[:2] == "__" else nearest(key, known, _LIKELY_TYPO) for key in stated]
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
