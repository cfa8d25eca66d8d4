"""The [deepep] table as the dataclasses that torchtitan's parser wants, and switching on with it."""

import dataclasses
import json
import os
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from epautotune.cluster.processes import SWITCH_VARIABLE
from epautotune.config import schema
from epautotune.config.schema import Table
from epautotune.errors import InputError
from epautotune.frameworks.process import switched_off
from epautotune.frameworks.switch import load_switch, switch_on

_FIXING = ("result", "baseline", "num_sms", "nvl_buffer_size", "rdma_buffer_size")
_DRY_RUNS = ("fake_backend", "local_tensor", "fake", "real_pp_fake_spmd")


def _plain(kind: Any) -> Any:
    """Return the type in TOML's and JSON's terms and without bounds, which loading the config checks later."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _plain(parts[0])
    if origin in (typing.Union, types.UnionType):
        return typing.Union[tuple(map(_plain, parts))]  # noqa: UP007
    if origin is tuple:
        return types.GenericAlias(list, _plain(parts[0]))
    return str if kind is Path else kind


def _dataclass_of(table: type[Table], **nested: type) -> Any:
    fields = [
        (name, nested[name], dataclasses.field(default_factory=nested[name]))
        if name in nested
        else (name, _plain(spec.annotation), dataclasses.field(default=spec.default))
        for name, spec in table.model_fields.items()
    ]
    kind = dataclasses.make_dataclass(table.__name__, fields)
    kind.__module__, kind.__doc__ = __name__, "epautotune's settings."
    return kind


Search = _dataclass_of(schema.Search)
DeepEP = _dataclass_of(schema.DeepEP, search=Search)


def changed_keys(values: Any, kind: Any = DeepEP) -> dict[str, Any]:
    """Return what differs from the defaults, without the keys that a fork has merged into `values`."""
    defaults, changed = kind(), {}
    for field in dataclasses.fields(kind):
        value, default = getattr(values, field.name), getattr(defaults, field.name)
        if dataclasses.is_dataclass(default) and dataclasses.is_dataclass(value):
            value, default = changed_keys(value, type(default)), {}
        if value != default:
            changed[field.name] = value
    return changed


def is_asked_for(job: Any) -> bool:
    """Tell whether the job wants winners. A dry run does not, as its ranks are not real."""
    table = getattr(job, "deepep", None)
    dry_run = any(getattr(job.comm, key, None) in _DRY_RUNS for key in ("mode", "backend"))  # 0.4 renamed the key
    asked = getattr(table, "autotune", False) or any(getattr(table, key, None) is not None for key in _FIXING)
    return bool(asked) and not dry_run and not switched_off()


def start(job: Any, backends: Sequence[str], dump_folder: str) -> None:
    """Switch on with the job's table, before torchtitan builds the buffer of one of `backends`."""
    table = {"autotune": False, "save_to": str(Path(dump_folder, "epautotune.json")), **changed_keys(job.deepep)}
    given = json.loads(os.environ.get(SWITCH_VARIABLE) or "{}").get("deepep", {})  # to `run`, whose keys come first
    table |= given | {"search": table.get("search", {}) | given.get("search", {})}
    if (backend := table.get("backend", "deepep")) not in ("deepep", *backends):
        known = " or ".join(f'"{name}"' for name in backends)
        raise InputError(f'[deepep] backend = "{backend}", but this torchtitan runs on {known}. Remove the key.')
    staged = job.parallelism.pipeline_parallel_degree > 1  # and a stage may have no MoE layer
    switch_on(load_switch({"deepep": {**table, "backend": backend}}), quiet=staged, replaces=True)
