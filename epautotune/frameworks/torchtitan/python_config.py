"""torchtitan 0.3, which is configured in Python and uses DeepEP 2.x."""

import dataclasses
import functools
from typing import Any

from epautotune.errors import InputError
from epautotune.frameworks.apply import give_up_backend
from epautotune.frameworks.torchtitan.start import is_asked_for, router_shape, start, warn
from epautotune.frameworks.torchtitan.table import DeepEP, Search


def with_deepep(config: Any, **keys: Any) -> Any:
    """Return `config` with a `deepep` section, which flags can override. `keys` are those of [deepep]."""
    if not hasattr(config, "model_spec"):
        raise InputError(
            "with_deepep() takes a Trainer.Config of torchtitan 0.3. On 0.2.x, set [job] custom_config_module = "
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
            deepep: DeepEP = dataclasses.field(default_factory=DeepEP)

        def __init__(self, config: Any) -> None:
            if asked := is_asked_for(config):
                _start_before_parallelizing(config)
            super().__init__(config)
            if asked and (unused := give_up_backend()):  # on a pipeline stage with no MoE layer
                unused.close()

    return Trainer.Config


def _start_before_parallelizing(config: Any) -> None:
    """Start when the ranks are up and the overrides applied, just before parallelizing builds the buffer."""
    parallelize, entered = config.model_spec.parallelize_fn, False

    @functools.wraps(parallelize)
    def wrapped(model: Any, *, parallel_dims: Any, **kwargs: Any) -> Any:
        nonlocal entered
        if not entered:  # pipelining calls this once for each stage of this rank
            entered = True
            _start(config, parallel_dims)
        return parallelize(model, parallel_dims=parallel_dims, **kwargs)

    config.model_spec = dataclasses.replace(config.model_spec, parallelize_fn=wrapped)


def _start(config: Any, parallel_dims: Any) -> None:
    from torchtitan.models.common.moe import MoE
    from torchtitan.models.common.token_dispatcher import DeepEPTokenDispatcher

    for _, layer, _, _ in config.model_spec.model.traverse(MoE.Config):
        if isinstance(dispatcher := layer.routed_experts.token_dispatcher, DeepEPTokenDispatcher.Config):
            # This rank's later stages are not known yet, so a stage with no MoE layer measures like the others.
            start(
                config,
                "deepep-v2",
                router_shape(layer.router, dispatcher.hidden_dim),
                parallel_dims.get_mesh("ep").get_group(),
                tensor_shards=config.parallelism.tensor_parallel_degree,
                warn_unused=not parallel_dims.pp_enabled,
            )
            return
    warn('the deepep section is ignored, as no layer uses DeepEP. Build the model spec with moe_comm_backend="deepep"')
