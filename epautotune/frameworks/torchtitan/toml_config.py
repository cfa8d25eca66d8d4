"""torchtitan 0.2.x, which reads TOML and uses DeepEP V1.

No `from __future__ import annotations` here: torchtitan merges `JobConfig` by its field types.
"""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from epautotune.config.deepep import is_disabled
from epautotune.errors import RunError
from epautotune.frameworks.torchtitan.start import is_asked_for, router_shape, start, warn
from epautotune.frameworks.torchtitan.table import DeepEP
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.patch import mend_imports


@dataclasses.dataclass
class JobConfig:
    deepep: DeepEP = dataclasses.field(default_factory=DeepEP)


def watch_train_specs() -> None:
    """Wrap `get_train_spec`, whose functions every trainer hands the job's config and meshes."""
    try:
        specs: Any = importlib.import_module("torchtitan.protocols.train_spec")
    except ModuleNotFoundError as error:
        if error.name not in ("torchtitan", "torchtitan.protocols.train_spec"):
            raise
        return  # 0.3, or no torchtitan
    get_train_spec = specs.get_train_spec

    @functools.wraps(get_train_spec)
    def watched(name: str) -> Any:
        with contextlib.suppress(RunError):  # the job may not need DeepEP
            if not is_disabled():
                mend_imports(find_deep_ep())
        return _with_start(get_train_spec(name))

    specs.get_train_spec = watched


def _with_start(spec: Any) -> Any:
    """Make a spec's functions start tuning as they return, before the weights and the Buffer are allocated."""
    entered = False

    def wrap(function: Callable[..., Any], parts_of: Callable[[Any], list[nn.Module]]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(model: nn.Module, parallel_dims: Any, job_config: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal entered
            # Pipelining calls the parallelize function once for each stage of this rank.
            first, entered = not entered, True
            shape = _shape(model, parallel_dims, job_config) if first and is_asked_for(job_config) else None
            # A buffer that the model will not adopt would only take memory.
            builds = any(map(_calls_deep_ep, _moe_layers([model]))) if shape else False
            outputs = function(model, parallel_dims, job_config, *args, **kwargs)
            if shape:
                has_moe = any(_moe_layers(parts_of(outputs)))
                group = parallel_dims.get_mesh("ep").get_group() if has_moe else None
                # Tensor-parallel ranks gather the whole batch before a DeepEP layer.
                start(job_config, "deepep-v1", shape, group, tensor_shards=1, warn_unused=True, builds=builds)
            return outputs

        return wrapped

    return dataclasses.replace(
        spec,
        parallelize_fn=wrap(spec.parallelize_fn, lambda model: [model]),
        pipelining_fn=spec.pipelining_fn and wrap(spec.pipelining_fn, lambda outputs: outputs[1]),
    )


def _moe_layers(parts: Iterable[nn.Module]) -> Iterator[Any]:
    for part in parts:
        yield from (module for module in part.modules() if hasattr(getattr(module, "router", None), "top_k"))


def _calls_deep_ep(layer: Any) -> bool:
    """Guess from its name. A model of the user's own may call DeepEP from a class of any other."""
    return any("DeepEP" in kind.__name__ for kind in type(layer).__mro__)


def _shape(model: nn.Module, parallel_dims: Any, job_config: Any) -> dict[str, int] | None:
    """Return the [model] table, or warn and return None where the job will make no DeepEP call."""
    name, layer = job_config.model.name, next(_moe_layers([model]), None)
    if layer is None:
        warn(f"[deepep] is ignored, as {name} has no MoE layer")
    elif not parallel_dims.ep_enabled or job_config.parallelism.expert_parallel_comm_backend != "deepep":
        warn(
            "[deepep] is ignored, as the job does not use DeepEP. Under [parallelism], set "
            'expert_parallel_comm_backend = "deepep" and an expert_parallel_degree above 1'
        )
    else:
        if not _calls_deep_ep(layer):
            warn(
                f"{name} builds {type(layer).__name__} layers and not DeepEPMoE, so it probably ignores "
                "expert_parallel_comm_backend. The winners have no effect unless it calls DeepEP"
            )
        gate = next(weight for weight in layer.router.parameters() if weight.dim() == 2)
        return router_shape(layer.router, gate.shape[-1])
    return None
