"""The [deepep] table as the dataclasses that torchtitan's parser wants, derived from the schema."""

import dataclasses
import types
import typing
from pathlib import Path
from typing import Annotated, Any

from epautotune.config import schema
from epautotune.config.schema import Table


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
