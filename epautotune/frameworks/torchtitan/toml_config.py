"""torchtitan 0.2.x, which reads TOML and uses DeepEP V1.

No `from __future__ import annotations` here: torchtitan merges `JobConfig` by its field types.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from epautotune.config.schema import is_disabled
from epautotune.errors import RunError
from epautotune.frameworks.process import warn
from epautotune.frameworks.torchtitan.table import DeepEP, is_asked_for, start
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import mend_imports


@dataclasses.dataclass
class JobConfig:
    deepep: DeepEP = dataclasses.field(default_factory=DeepEP)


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
