"""torchtitan with no fork.

0.2: set `custom_config_module = "epautotune.frameworks.torchtitan"` under [job], and add a [deepep] table.
0.3 and 0.4: return `with_deepep(config, autotune=True)` from the config function.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from torch import nn

from epautotune.cluster.processes import SWITCH_VARIABLE, switched_off, warn
from epautotune.config import schema
from epautotune.config.schema import Table, is_disabled
from epautotune.errors import InputError, RunError
from epautotune.frameworks.switch import load_switch, switch_on
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import mend_imports

__all__ = ["DeepEP", "JobConfig", "with_deepep"]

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


# 0.2.x reads TOML and uses DeepEP V1. It merges this by its field types, so no `from __future__ import annotations`.
@dataclasses.dataclass
class JobConfig:
    deepep: DeepEP = dataclasses.field(default_factory=DeepEP)  # type: ignore[valid-type]


def watch_train_specs() -> None:
    """Wrap `get_train_spec`, whose functions every trainer hands the model and the job's config."""
    try:
        specs: Any = importlib.import_module("torchtitan.protocols.train_spec")
    except ModuleNotFoundError as error:
        if error.name not in ("torchtitan", "torchtitan.protocols", "torchtitan.protocols.train_spec"):
            raise
        return  # a later release, or no torchtitan
    get_train_spec = specs.get_train_spec

    @functools.wraps(get_train_spec)
    def watched(name: str) -> Any:
        with contextlib.suppress(RunError):  # the job may not need DeepEP
            if not is_disabled():
                mend_imports(find_deep_ep())
        return _with_start(get_train_spec(name))

    specs.get_train_spec = watched


def _with_start(spec: Any) -> Any:
    """Make the first of a spec's functions to be called switch on. That one still sees the whole model."""
    entered = False

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(model: nn.Module, parallel_dims: Any, job_config: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal entered
            first, entered = not entered, True
            if first and is_asked_for(job_config) and _may_use_deep_ep(model, parallel_dims, job_config):
                start(job_config, ["deepep-v1"], job_config.job.dump_folder)
            return function(model, parallel_dims, job_config, *args, **kwargs)

        return wrapped

    return dataclasses.replace(
        spec, parallelize_fn=wrap(spec.parallelize_fn), pipelining_fn=spec.pipelining_fn and wrap(spec.pipelining_fn)
    )


def _may_use_deep_ep(model: nn.Module, parallel_dims: Any, job_config: Any) -> bool:
    """Tell whether the job can make a DeepEP call, and warn if it probably will not."""
    layers = (module for module in model.modules() if hasattr(getattr(module, "router", None), "top_k"))
    name, layer = job_config.model.name, next(layers, None)
    if layer is None:
        warn(f"[deepep] is ignored, as {name} has no MoE layer")
        return False
    if not parallel_dims.ep_enabled or job_config.parallelism.expert_parallel_comm_backend != "deepep":
        warn(
            "[deepep] is ignored, as the job does not use DeepEP. Under [parallelism], set "
            'expert_parallel_comm_backend = "deepep" and an expert_parallel_degree above 1'
        )
        return False
    # Only a guess: a model of the user's own may call DeepEP from a class of any name.
    if not any("DeepEP" in kind.__name__ for kind in type(layer).__mro__):
        warn(
            f"{name} builds {type(layer).__name__} layers and not DeepEPMoE, so it probably ignores "
            "expert_parallel_comm_backend. [deepep] has no effect unless it calls DeepEP"
        )
    return True


# 0.3 and 0.4 are configured in Python, and use DeepEP 2.x or Hybrid-EP.
def with_deepep(config: Any, **keys: Any) -> Any:
    """Return `config` with a `deepep` section. `keys` are those of [deepep]."""
    if not hasattr(config, "_owner") or not (hasattr(config, "model_spec") or hasattr(config, "comm")):
        raise InputError(
            "with_deepep() takes a Trainer.Config of torchtitan 0.3 or 0.4. On 0.2.x, set [job] custom_config_module = "
            '"epautotune.frameworks.torchtitan" instead.'
        )
    try:
        table = DeepEP(**{**keys, "search": Search(**keys.get("search", {}))})
    except TypeError as error:
        raise InputError(f"with_deepep(): {error}. It takes the keys of [deepep], and `search` as a dict.") from None
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.init}
    return _tuning_config(type(config))(**{**values, "deepep": table})


def _tuning_config(base: Any) -> Any:
    """Subclass the trainer along with its config, which builds the class that it is nested in."""

    class Trainer(base._owner):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(base):
            deepep: DeepEP = dataclasses.field(default_factory=DeepEP)  # type: ignore[valid-type]

        def __init__(self, config: Any) -> None:
            if asked := is_asked_for(config):
                start(config, ("deepep-v2", "hybrid-ep"), config.dump_folder)
            super().__init__(config)
            if asked:  # only now, as the trainer applies the config's overrides
                _warn_if_unused(config)

    return Trainer.Config


def _warn_if_unused(config: Any) -> None:
    if hasattr(config, "model_spec"):  # 0.3
        model, package = config.model_spec.model, "common"
        remedy = 'Build the model spec with moe_comm_backend="deepep" or "hybridep"'
    else:
        model, package = config.model, "common.moe"
        remedy = "Apply a TokenDispatcherTransform with dispatcher=DeepEPTokenDispatcher or HybridEPTokenDispatcher"
    module = importlib.import_module(f"torchtitan.models.{package}.token_dispatcher")
    dispatchers = module.DeepEPTokenDispatcher, module.HybridEPTokenDispatcher
    if not any(any(model.traverse(dispatcher.Config)) for dispatcher in dispatchers):
        warn(f"the deepep section is ignored, as no layer uses DeepEP. {remedy}")


# Importing the config module is the only thing that torchtitan 0.2 does for it.
watch_train_specs()
