"""From a file or a mapping to a checked `Config`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from epautotune.config.consistency import conflicts
from epautotune.config.huggingface import hf_shape
from epautotune.config.keys import schema, sort_keys
from epautotune.config.schema import Config, Training
from epautotune.config.syntax import parse_toml, parse_yaml, read_config
from epautotune.config.torchtitan import DEFAULT_BATCH, flavor_shape, implied_keys, why_no_shape
from epautotune.config.values import Unusable, explain, is_list, show, tidy, tidy_routing
from epautotune.errors import InputError
from epautotune.log import logger

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_SHAPE = ("dim", "num_experts", "top_k")
_TRAINERS_KEYS = {  # read by `train` and `verify` alone, under names that other trainers use too
    "training": ("steps", "seed", "max_norm", "dataset_path"),
    "optimizer": ("lr", "weight_decay"),
    "activation_checkpoint": ("mode",),
    "compile": ("enable", "backend"),
}


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config. `overrides` are `table.key=value` texts, as given to --set."""
    if isinstance(source, Config) and not overrides:
        return source
    data, origin, folder = _open(source)
    tables, ignored, shared = sort_keys(data, origin)
    draft = _Draft(origin)
    draft.add(tables, folder)
    if shared:
        ignored = draft.drop_others_values() + ignored
    if ignored and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        logger.warning("%s: ignoring what neither epautotune nor torchtitan reads: %s", origin, ", ".join(ignored[:20]))
    for override in overrides:
        draft.add(_read_override(override), Path.cwd(), "--set")
    draft.fill_model()
    draft.add(implied_keys(draft.tables), folder, "torchtitan's keys")
    return draft.finish()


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


def _read_override(override: str) -> dict[str, dict[str, Any]]:
    """Parse `table.key=value`. A value needs no quotes, a list no brackets, and `null` or nothing unsets."""
    origin = f"--set {override[:80]}"
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not name:
        raise InputError(f"{origin}: is not of the form TABLE.KEY=VALUE. Write it as in deepep.autotune=true.")
    tables = sort_keys({name: _override_value(text, origin)}, origin, strict=True).tables
    if not tables:
        logger.warning("%s: has no effect here", origin)
    for table, keys in tables.items():
        for key, value in keys.items():
            if isinstance(value, str) and is_list(schema()[table][key]):
                keys[key] = value.split(",")
    return tables


def _override_value(text: str, origin: str) -> Any:
    if text.lower() in ("", "null"):
        return None
    if text[0] not in "[{\"'":
        return text
    try:
        return parse_toml(f"value = {text}", origin)["value"]
    except InputError:  # a shell leaves [a, b] of ["a", "b"]
        return parse_yaml(text, origin)


class _Draft:
    """Values by table and key, and where those came from that the file does not hold."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.tables: dict[str, dict[str, Any]] = {"model": {}}
        self.sources: dict[tuple[str, str], str] = {}
        self.folders: dict[tuple[str, str], Path] = {}
        self.remarks: list[str] = []

    def add(self, tables: Mapping[str, Mapping[str, Any]], folder: Path, source: str = "") -> None:
        for table, keys in tables.items():
            for key, value in keys.items():
                self.tables.setdefault(table, {})[key] = value
                self.sources[table, key], self.folders[table, key] = source, folder

    def drop_others_values(self) -> list[str]:
        """Drop and list the values that only another program can use, where tuning does not read their keys."""
        dropped = []
        for table, key in [(table, key) for table, key in self.sources if key in _TRAINERS_KEYS.get(table, ())]:
            try:
                Config.model_validate({"model": dict.fromkeys(_SHAPE, 1), table: {key: self._tidy(table, key)}})
            except (InputError, ValidationError):
                if (value := self.tables[table].pop(key)) is not None:
                    dropped.append(f"[{table}] {key} = {show(value)}")
        return dropped

    def fill_model(self) -> None:
        """Add what `hf_config`, or else the flavor, says about the keys that are not set."""
        model = self.tables["model"]
        name, flavor = (str(model.get(key) or "") for key in ("name", "flavor"))
        missing = [key for key in _SHAPE if model.get(key) is None]
        given = set(model) - set(missing)
        if isinstance(path := self._tidy("model", "hf_config"), Path):
            try:
                (shape, self.remarks), source = hf_shape(path, {key: model[key] for key in given}), str(path)
            except InputError as error:
                raise InputError(f"{self.origin}: [model] hf_config: {error}") from None
        else:
            shape, source = flavor_shape(name, flavor) or {}, f"flavor {flavor}"
            if missing and not shape and path is None:
                raise self._no_shape(name, flavor, missing)
        if "num_expert_groups" in given and model["num_expert_groups"] in (None, 1, "1"):
            given.add("num_limited_groups")
        self.add({"model": {key: value for key, value in shape.items() if key not in given}}, Path(), source)

    def _no_shape(self, name: str, flavor: str, missing: list[str]) -> InputError:
        keys = ", ".join(missing)
        if name and (flavor or len(missing) == len(_SHAPE)):
            cause = why_no_shape(name[:60], flavor[:60])
            return InputError(f"{self.origin}: [model] {cause}, or give the shape: {keys} or hf_config.")
        return InputError(
            f'{self.origin}: [model] lacks {keys}. Give the shape, or hf_config = "path/config.json", or '
            "torchtitan's name and flavor. `epautotune run` needs no shape, as it reads it from the job's calls."
        )

    def finish(self) -> Config:
        data: dict[str, Any] = {"origin": self.origin, "hf_remarks": self.remarks}
        for table, keys in self.tables.items():
            nested = data
            for part in table.split("."):
                nested = nested.setdefault(part, {})
            nested |= {key: value for key in keys if (value := self._tidy(table, key)) is not None}
        try:
            config = Config.model_validate(data)
        except ValidationError as error:
            raise self._invalid(error) from None
        if config.model.flavor:  # its defaults replace ours, and still count as unset
            stated = config.training.model_dump(exclude_unset=True)
            training = Training.model_construct(set(stated), **DEFAULT_BATCH | stated)
            config = config.model_copy(update={"training": training})
        for conflict in conflicts(config):
            unseen = [f"{key} is from {at}" for (_, key), at in self.sources.items() if at and f"{key} = " in conflict]
            raise InputError(f"{self.origin}: {conflict}" + (f" ({'; '.join(unseen)})" if unseen else ""))
        return config

    def _tidy(self, table: str, key: str) -> Any:
        value, folder = self.tables[table].get(key), self.folders.get((table, key), Path())
        try:
            if value is None:
                return None
            return tidy_routing(value, folder) if key == "routing" else tidy(schema()[table][key], value, folder)
        except Unusable as error:
            raise self._refusal(table, key, str(error)) from None

    def _invalid(self, error: ValidationError) -> InputError:
        first = min(error.errors(), key=lambda found: found["type"] == "missing")  # a bad value explains a gap
        place = ".".join(part for part in first["loc"] if isinstance(part, str))
        table, _, key = place.rpartition(".")
        if key not in self.tables.get(table, ()):  # a whole table's own check
            return InputError(f"{self.origin}: [{place}] {explain(first)}.")
        return self._refusal(table, key, explain(first))

    def _refusal(self, table: str, key: str, rest: str) -> InputError:
        source = self.sources.get((table, key))
        said = f"[{table}] {key} = {show(self.tables[table][key])}" + (f" (from {source})" if source else "")
        return InputError(f"{self.origin}: {said} {rest}.")
