"""torchtitan 0.3 and 0.4, which are configured in Python and use DeepEP 2.x or Hybrid-EP."""

import dataclasses
import importlib
from typing import Any

from epautotune.errors import InputError
from epautotune.frameworks.process import warn
from epautotune.frameworks.torchtitan.table import DeepEP, Search, is_asked_for, start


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
            deepep: DeepEP = dataclasses.field(default_factory=DeepEP)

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
